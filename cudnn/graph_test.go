package cudnn_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/tensor"
)

func TestAGraphReplaysWithNewInputsAndWeights(t *testing.T) {
	everywhere(t, func(t *testing.T, s *cudnn.Stream) {
		for _, markers := range []bool{false, true} {
			sc := s.Scope()
			x, w, total := tensor.New(sc, tensor.Float32, 1, 1, 2), tensor.New(sc, tensor.Float32, 1, 1, 1), tensor.Full(sc, tensor.Float32, 100, 1, 1, 2)
			var result *tensor.Tensor
			g, err := s.Capture("step", func(sc *cudnn.Scope) error {
				temporary := tensor.Clone(sc, x)
				err := conv.Forward(sc, total, temporary, w, conv.Config{Residual: total})
				temporary.Free()
				result = tensor.Cast(sc, total, tensor.Float16)
				return err
			}, cudnn.Markers(markers))
			require.NoError(t, err)
			assert.Equal(t, []float32{100, 100}, valuesOf(t, s, total), "nothing runs in a capture")

			for i, want := range [][]float32{{102, 104}, {108, 110}} {
				require.NoError(t, tensor.CopyFrom(s, x, []int{1 + i, 2}))
				require.NoError(t, tensor.Fill(s, w, float64(2+i)))
				require.NoError(t, s.Device().Trim())
				require.NoError(t, g.Launch())
				assert.Equal(t, want, valuesOf(t, s, result))
			}
			require.NoError(t, errors.Join(sc.Close(), g.Launch(), g.Close(), g.Close()))
			assert.ErrorIs(t, g.Launch(), cudnn.ErrClosed)
			assert.ErrorIs(t, result.Err(), cudnn.ErrClosed)
			assert.Zero(t, s.Device().Stats().InUse)
		}
	})
}

func TestAFailedCaptureLeavesNothingBehind(t *testing.T) {
	everywhere(t, func(t *testing.T, s *cudnn.Stream) {
		x := tensor.Full(s, tensor.Float32, 1, 1)
		before := s.Device().Stats().InUse
		for want, f := range map[string]func(*cudnn.Scope) error{
			"mine":                       func(*cudnn.Scope) error { return errors.New("mine") },
			"waiting cannot be captured": func(sc *cudnn.Scope) error { return sc.Wait(t.Context()) },
			"a copy to Go memory":        func(sc *cudnn.Scope) error { return tensor.CopyTo(t.Context(), sc, []float32{0}, x) },
			"a copy from Go memory":      func(sc *cudnn.Scope) error { tensor.FromSlice(sc, []int{1}); return nil },
			"negative size":              func(sc *cudnn.Scope) error { tensor.New(sc.Scope(), tensor.Float32, -1); return nil },
		} {
			_, err := s.Capture("step", func(sc *cudnn.Scope) error {
				require.NoError(t, tensor.Copy(sc, x, tensor.New(sc, tensor.Float32, 1)))
				return f(sc)
			})
			assert.ErrorContains(t, err, want)
		}
		assert.Panics(t, func() { _, _ = s.Capture("step", func(sc *cudnn.Scope) error { tensor.Clone(sc, x); panic("mine") }) })
		assert.Equal(t, before, s.Device().Stats().InUse)
		assert.Equal(t, []float32{1}, valuesOf(t, s, x))
	})
}

func TestACapturesScopeEndsWithIt(t *testing.T) {
	everywhere(t, func(t *testing.T, s *cudnn.Stream) {
		var escaped *cudnn.Scope
		var kept, outside *tensor.Tensor
		g, err := s.Capture("step", func(sc *cudnn.Scope) error {
			escaped, outside = sc, tensor.Full(s, tensor.Float32, 2, 1)
			assert.Equal(t, []float32{2}, valuesOf(t, s, outside), "the stream stays usable")
			kept = tensor.Keep(sc, tensor.Clone(sc, outside))
			return nil
		})
		require.NoError(t, err)
		assert.ErrorContains(t, tensor.Fill(escaped, outside, 0), `the capture of graph "step" has ended`)
		require.NoError(t, errors.Join(g.Launch(), g.Close()))
		assert.Equal(t, []float32{2}, valuesOf(t, s, kept))
	})
}

func TestAnInputMadeInsideACaptureIsRefused(t *testing.T) {
	everywhere(t, func(t *testing.T, s *cudnn.Stream) {
		_, err := s.Capture("step", func(sc *cudnn.Scope) error {
			return tensor.Clone(sc, tensor.Empty(sc, tensor.Float32, tensor.ChannelsFirst, 4)).Err()
		})
		require.ErrorIs(t, err, cudnn.ErrArgument)
		assert.ErrorContains(t, err, "make inputs before the capture")
	})
}

func TestACaptureOfNothingIsRefused(t *testing.T) {
	everywhere(t, func(t *testing.T, s *cudnn.Stream) {
		_, err := s.Capture("step", func(*cudnn.Scope) error { return tensor.New(s, tensor.Float32, 4).Err() })
		require.ErrorIs(t, err, cudnn.ErrArgument)
		assert.ErrorContains(t, err, "pass its scope, and not the stream")
	})
}
