package compile_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/compile"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// Such an input is the only one that a capture does not copy to an aligned address.
func TestAWrittenInputWithGapsMayHaveAnyAlignment(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		q := s.Scope()
		mix := must(conv.NewConv2d(q, 8, 8, 1, conv.DType(tensor.Float16)))
		depthwise := must(conv.NewConv2d(q, 8, 8, 3, conv.DType(tensor.Float16), conv.Groups(8), conv.Padding(1)))
		body := func(q cudnn.Queue, x T) T {
			require.NoError(t, tensor.Fill(q, x.Slice(0, 1, 2), 1))
			return depthwise.Forward(q, nn.SiLU(q, mix.Forward(q, x.Slice(0, 0, 1))))
		}
		f := must(compile.New(s.Device(), "f", body))
		for offset := range 2 {
			x := tensor.Randn(q, tensor.Float16, 1, 2, 8*6*6+8).Slice(1, offset, offset+8*6*6).Reshape(2, 6, 6, 8).Permute(0, 3, 1, 2)
			var y T
			g := must(s.Capture("outer", func(sc *cudnn.Scope) error { y = f.Call(sc, x); return y.Err() }))
			require.NoError(t, g.Launch())
			requireClose(t, q, body(q, x), y, "the result")
			require.NoError(t, g.Close())
		}
		require.NoError(t, f.Close())
	})
}

// A convolution with two outputs needs one alignment for both.
func TestWrappedMemoryMayHaveAnyAlignmentAndChangeIt(t *testing.T) {
	s := testdev.Open(t, "cpu")
	linear, x := must(nn.NewLinear(s, 8, 8)), tensor.Randn(s, tensor.Float32, 1, 2, 4, 8)
	for first := range 4 {
		memory := make([]float32, x.Len()+4)
		wrapped := tensor.WrapSlice(s, memory[first:][:x.Len()], x.Shape()...)
		f := must(compile.New(s.Device(), "f", func(q cudnn.Queue, x T) T {
			h := linear.Forward(q, x)
			require.NoError(t, nn.ForwardTo(q, wrapped, nn.TanhLayer(), h))
			return nn.Softmax(q, h, 1)
		}))
		for i := range 4 {
			require.NoError(t, tensor.RepointSlice(wrapped, memory[(first+i)%4:]))
			g := must(s.Capture("outer", func(sc *cudnn.Scope) error { return f.Call(sc, x).Err() }))
			require.NoError(t, errors.Join(g.Launch(), g.Close()))
			requireClose(t, s, nn.Tanh(s, linear.Forward(s, x)), wrapped, "the wrapped tensor")
		}
		require.NoError(t, f.Close())
	}
}
