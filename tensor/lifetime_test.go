package tensor_test

import (
	"errors"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/tensor"
)

func one(q cudnn.Queue) *tensor.Tensor { return tensor.Full(q, tensor.Float32, 1, 2) }

func TestScopesFreeWhatWasMadeThroughThem(t *testing.T) {
	t.Parallel()
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		outer := s.Scope()
		inner, forgotten := outer.Scope(), outer.Scope()
		dropped, once, twice, nested := one(inner), tensor.Keep(inner, one(inner)), tensor.Keep(inner, one(inner).Slice(0, 0, 1)), one(forgotten)
		parameter := tensor.NewParameter(one(inner))
		grad := parameter.EnsureGrad(inner)
		tensor.Keep(inner, nested) // not inner's
		require.NoError(t, inner.Close())
		assert.ErrorContains(t, dropped.Err(), "call tensor.Keep on it first")
		assert.NoError(t, errors.Join(once.Err(), twice.Err(), nested.Err()))
		assert.ErrorIs(t, one(inner).Err(), cudnn.ErrClosed)
		assert.ErrorIs(t, one(inner.Scope()).Err(), cudnn.ErrClosed)

		tensor.Keep(outer, twice)
		require.NoError(t, outer.Close())
		require.NoError(t, outer.Close())
		assert.ErrorIs(t, once.Err(), cudnn.ErrClosed)
		assert.ErrorIs(t, nested.Err(), cudnn.ErrClosed)
		assert.Equal(t, []int{1}, read[int](t, s, twice))
		assert.Equal(t, []int{0, 0}, read[int](t, s, grad))

		twice.Free()
		parameter.Free()
		assert.Zero(t, s.Device().Stats().Tensors)
		assert.Zero(t, s.Device().Stats().InUse)
	})
}

func TestUseAfterFreeIsAnError(t *testing.T) {
	t.Parallel()
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		x := one(s)
		view, copied := x.Reshape(2, 1), tensor.Clone(s, x)
		view.Free()
		x.Free()
		successor := tensor.Full(s, tensor.Float32, 5, 2)
		_, download := tensor.ToSlice[float32](ctx, s, x)
		_, _, lend := tensor.Lend(ctx, s, x)
		for _, err := range []error{
			x.Err(), x.Slice(0, 0, 1).Err(), download, lend, tensor.Fill(s, view, 0), tensor.Copy(s, successor, x),
			tensor.Cast(s, x, tensor.Float32).Err(), tensor.To(ctx, testdev.Open(t, "cpu"), x).Err(),
			tensor.Launch(s, tensor.Kernel{Reads: []*tensor.Tensor{x}}, func(tensor.Raw) error { return nil }),
		} {
			assert.ErrorIs(t, err, cudnn.ErrClosed)
		}
		assert.Zero(t, x.Address())
		assert.Equal(t, []int{5, 5}, read[int](t, s, successor))
		assert.Equal(t, []int{1, 1}, read[int](t, s, copied))
	})
}

func TestForgottenTensorsAreReclaimedAndCounted(t *testing.T) {
	t.Parallel()
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		view := one(s).Slice(0, 1, 2)
		for range 5 {
			one(s)
			one(s.Scope())
			one(s).Free()
		}
		require.Eventually(t, func() bool { runtime.GC(); return s.Device().Stats().Reclaimed == 10 }, time.Minute, time.Millisecond)
		assert.EqualValues(t, 1, s.Device().Stats().Tensors)
		assert.Equal(t, []int{1}, read[int](t, s, view))
	})
}

func TestAChainReturnsItsFirstError(t *testing.T) {
	s := testdev.Open(t, "cpu")
	sc := s.Scope()
	first := one(sc).Reshape(3)
	last := tensor.Cast(sc, tensor.Clone(sc, first.Permute(7)), 99)
	assert.Same(t, first.Err(), tensor.CopyTo(ctx, sc, make([]int, 9), last))
	assert.NoError(t, sc.Close(), "the error has been read")
}

func TestAnErrorThatNobodyReadIsReported(t *testing.T) {
	s, mine := testdev.Open(t, "cpu"), errors.New("mine")
	sc := s.Scope()
	tensor.Clone(sc, tensor.Failed(sc.Scope(), mine))
	assert.Same(t, mine, sc.Close())

	sc = s.Scope()
	tensor.Keep(sc, tensor.Failed(sc, mine))
	assert.NoError(t, sc.Close())
	assert.Same(t, mine, s.Wait(ctx))
	assert.NoError(t, s.Wait(ctx))

	sc = s.Scope()
	one(sc).Reshape(3)
	assert.ErrorIs(t, sc.Wait(ctx), cudnn.ErrShape)
}

func TestParameters(t *testing.T) {
	s := testdev.Open(t, "cpu")
	old := tensor.Empty(s, tensor.Float16, tensor.ChannelsLast, 2, 3, 4)
	p, buffer := tensor.NewParameter(old), tensor.NewBuffer(one(s))
	assert.Nil(t, p.Grad())
	grad := p.EnsureGrad(s)
	assert.Same(t, grad, p.EnsureGrad(s))
	assert.Equal(t, old.Strides(), grad.Strides())
	assert.Nil(t, buffer.EnsureGrad(s))

	require.Error(t, p.Replace(old.Reshape(5)))
	require.NoError(t, p.Replace(old.Permute(0, 2, 1)))
	assert.NoError(t, old.Err())
	assert.ErrorIs(t, grad.Err(), cudnn.ErrClosed)
	require.NoError(t, p.Replace(one(s)))
	assert.ErrorIs(t, old.Err(), cudnn.ErrClosed)
	p.Frozen = true
	assert.Nil(t, p.EnsureGrad(s))
}

func TestAFreedParameterGetsNoGradient(t *testing.T) {
	s := testdev.Open(t, "cpu")
	p := tensor.NewParameter(one(s))
	p.Free()
	assert.ErrorIs(t, p.EnsureGrad(s).Err(), cudnn.ErrClosed)
	assert.Zero(t, s.Device().Stats().Tensors)
}

func TestAWrappedSliceIsShared(t *testing.T) {
	s, first, second := testdev.Open(t, "cpu"), []float32{1, 2}, []float32{3, 4}
	x := tensor.WrapSlice(s, first)
	tail := x.Slice(0, 1, 2)
	require.NoError(t, tensor.Fill(s, tail, 8))
	require.NoError(t, tensor.RepointSlice(x, second))
	require.NoError(t, tensor.Fill(s, tail, 9))
	assert.Equal(t, [][]float32{{1, 8}, {3, 9}}, [][]float32{first, second})
	assert.Zero(t, testing.AllocsPerRun(10, func() { _ = tensor.RepointSlice(x, first) }))

	assert.ErrorIs(t, tensor.RepointSlice(tail, first[:1]), cudnn.ErrShape)
	assert.ErrorIs(t, tensor.RepointSlice(x, []int32{1, 2}), cudnn.ErrDType)
	assert.ErrorIs(t, tensor.RepointSlice(one(s), first), cudnn.ErrArgument)
	assert.ErrorIs(t, tensor.Repoint(x, 4096), cudnn.ErrPlacement)
	_, giveBack, err := tensor.Lend(ctx, s, x)
	require.NoError(t, err)
	assert.ErrorContains(t, tensor.RepointSlice(x, second), "holds the address")
	giveBack()
	giveBack()
	assert.NoError(t, tensor.RepointSlice(x, second))
}

func TestALaunchCannotWedgeItsStream(t *testing.T) {
	t.Parallel()
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		x, mine := one(s), errors.New("mine")
		k := tensor.Kernel{Name: "scale", Writes: []*tensor.Tensor{x}}
		err := tensor.Launch(s, k, func(tensor.Raw) error { return mine })
		assert.ErrorIs(t, err, mine)
		assert.EqualError(t, err, `kernel "scale": mine`)
		assert.ErrorContains(t, tensor.Launch(s, k, func(tensor.Raw) error { return tensor.Fill(s, x, 0) }), "the stream is lent")
		assert.Panics(t, func() { _ = tensor.Launch(s, k, func(tensor.Raw) error { panic(mine) }) })
		assert.Equal(t, []int{1, 1}, read[int](t, s, x))
		x.Free()
		assert.Zero(t, s.Device().Stats().InUse)
	})
}
