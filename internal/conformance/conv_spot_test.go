package conformance

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gonum.org/v1/gonum/floats"

	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// These checks suit tensors of any size: they recompute parts of a result on the host, in float64.
// The convolutions are plain ones with one group, no dilation, and one stride and one padding for all axes.

// shareOn is the tolerance of a convolution's result, on a device that may allow TF32.
func shareOn(t testing.TB, q cudnn.Queue, dtype tensor.DType) float64 {
	t.Helper()
	scope, err := core.Resolve(q)
	require.NoError(t, err)
	if dtype == tensor.Float32 && scope.Device().Config.TF32 {
		return tolerance(tensor.Float16)
	}
	return tolerance(dtype)
}

// assertFinite scans all of x on its device.
func assertFinite(t testing.TB, q cudnn.Queue, x *tensor.Tensor) {
	t.Helper()
	c := core.Begin(q, op.Scan, "scan", "")
	c.Use(op.X, (*core.Tensor)(x))
	first := (*tensor.Tensor)(c.Result(c.New(op.Index, op.Dense(op.Int64, op.ChannelsFirst, 1))))
	assert.Equal(t, []float64{-1}, fetch(t, q, first).data, "the position of a value that is not finite")
}

func firstOr(list []int, absent int) int { return append(slices.Clone(list), absent)[0] }

func checkConvForward(t testing.TB, q cudnn.Queue, l *conv.Layer, x, y *tensor.Tensor) {
	t.Helper()
	checkConvPositions(t, q, l.Config(), x, l.Weight.Value(), y, 24)
}

// checkConvPositions recomputes all the channels of y at its first position, at its last, and at random ones.
func checkConvPositions(t testing.TB, q cudnn.Queue, cfg conv.Config, x, w, y *tensor.Tensor, count int) {
	t.Helper()
	assertFinite(t, q, y)
	r, stride, pad := rand.New(rand.NewPCG(5, 6)), firstOr(cfg.Stride, 1), firstOr(cfg.Padding, 0)
	var want, got array
	for i := range count {
		patch, taps, column := x, w, y
		for axis, size := range y.Shape() {
			switch at := []int{0, size - 1, r.IntN(size)}[min(i, 2)]; axis {
			case 0:
				patch, column = patch.Slice(0, at, at+1), column.Slice(0, at, at+1)
			case 1:
			default:
				origin := at*stride - pad
				start, end := max(origin, 0), min(origin+w.Dim(axis), x.Dim(axis))
				patch, taps, column = patch.Slice(axis, start, end), taps.Slice(axis, start-origin, end-origin), column.Slice(axis, at, at+1)
			}
		}
		sums, values := make([]float64, y.Dim(1)), fetch(t, q, patch).data
		if cfg.Bias != nil {
			sums = fetch(t, q, cfg.Bias).data
		}
		weights := fetch(t, q, taps).data
		for k := range sums {
			sums[k] += floats.Dot(values, weights[k*len(values):][:len(values)])
		}
		want.data, got.data = append(want.data, sums...), append(got.data, fetch(t, q, column).data...)
	}
	assert.Empty(t, mismatch(&want, &got, shareOn(t, q, y.DType()), 0), "of %v by weight %v", y.Shape(), w.Shape())
}

// checkConvBackward checks the gradients of one backward pass on one sample, by a new layer with stride 1 and a cubic kernel.
func checkConvBackward(t testing.TB, q cudnn.Queue, l *conv.Layer, x, dy, dx *tensor.Tensor) {
	t.Helper()
	require.NoError(t, dx.Err())
	w, pad := l.Weight.Value(), firstOr(l.Config().Padding, 0)
	taps := volumeOf(w.Shape()[2:])

	// dx is the convolution of dy with the weight, its channel axes swapped and its taps reversed.
	mirror := fetch(t, q, w.Permute([]int{1, 0, 2, 3, 4}[:w.Rank()]...))
	for kernel := range slices.Chunk(mirror.data, taps) {
		slices.Reverse(kernel)
	}
	checkConvPositions(t, q, conv.Config{Padding: []int{w.Dim(2) - 1 - pad}}, dy, mirror.on(q, w.DType(), tensor.ChannelsFirst), dx, 24)

	// The last input channel and the last output channel give one kernel of dweight.
	last := func(v *tensor.Tensor, axis int) *tensor.Tensor { return v.Slice(axis, v.Dim(axis)-1, v.Dim(axis)) }
	plane, slope := fetch(t, q, last(x, 1)), fetch(t, q, last(dy, 1))
	got := fetch(t, q, last(last(l.Weight.Grad(), 0), 1))
	want := &array{got.shape, make([]float64, taps)}
	for tap := range want.data {
		shift := make([]int, w.Rank()-2)
		for axis, rest := len(shift)-1, tap; axis >= 0; axis, rest = axis-1, rest/w.Dim(2) {
			shift[axis] = rest%w.Dim(2) - pad
		}
		want.data[tap] = shiftedDot(slope.data, plane.data, slope.shape[2:], plane.shape[2:], shift)
	}
	// A float32 sum of n terms may lose sqrt(n) roundings.
	share := shareOn(t, q, w.DType()) + math.Sqrt(float64(len(slope.data)))*0x1p-23
	assertFinite(t, q, l.Weight.Grad())
	assert.Empty(t, mismatch(want, got, share, 0), "dweight")
	assert.InDelta(t, floats.Sum(slope.data), fetch(t, q, last(l.Bias.Grad(), 0)).data[0],
		share*max(floats.Norm(slope.data, 2), math.Abs(floats.Sum(slope.data))), "dbias")
}

// shiftedDot sums a[i] * b[i+shift] over the positions that two row-major arrays share.
func shiftedDot(a, b []float64, aShape, bShape, shift []int) (sum float64) {
	start, end := max(0, -shift[0]), min(aShape[0], bShape[0]-shift[0])
	if len(shift) == 1 {
		return floats.Dot(a[start:end], b[start+shift[0]:end+shift[0]])
	}
	for i := start; i < end; i++ {
		sum += shiftedDot(a[i*volumeOf(aShape[1:]):], b[(i+shift[0])*volumeOf(bShape[1:]):], aShape[1:], bShape[1:], shift[1:])
	}
	return sum
}

// trainLongBatch runs both passes of a batch norm, and checks the last channel. The halves of the batch have different
// means, so statistics from a part of it are far off.
func trainLongBatch(t *testing.T, s cudnn.Queue, dtype tensor.DType, shape ...int) {
	t.Helper()
	q, channel := s.Scope(), shape[1]-1
	l, err := batchnorm.New(q, shape[1], batchnorm.DType(dtype), batchnorm.Momentum(1))
	require.NoError(t, err)
	input, slope := tensor.Randn(q, dtype, 1, shape...), tensor.Randn(q, dtype, 2, shape...)
	require.NoError(t, tensor.FillNormal(q, input.Slice(0, shape[0]/2, shape[0]), 3, 2, 3))
	output, saved := l.Train(q, input)
	gradient := l.Backward(q, saved, slope)
	assertFinite(t, q, output)
	assertFinite(t, q, gradient)

	ofChannel := func(v *tensor.Tensor) []float32 {
		values, err := tensor.ToSlice[float32](t.Context(), q, v.Slice(1, channel, channel+1))
		require.NoError(t, err)
		return values
	}
	x, dy := ofChannel(input), ofChannel(slope)
	var mean, variance, dBias, dWeight float64
	n := float64(len(x))
	for _, v := range x {
		mean += float64(v)
	}
	mean /= n
	for i, v := range x {
		centred := float64(v) - mean
		variance, dBias, dWeight = variance+centred*centred, dBias+float64(dy[i]), dWeight+float64(dy[i])*centred
	}
	invStd := 1 / math.Sqrt(variance/n+1e-5)
	dWeight *= invStd
	at := func(v *tensor.Tensor) float64 { return fetch(t, q, v).data[channel] }
	assert.InEpsilon(t, mean, at(l.RunningMean.Value()), 1e-5)
	assert.InEpsilon(t, variance/(n-1), at(l.RunningVar.Value()), 1e-5)
	assert.InDelta(t, dBias, at(l.Bias.Grad()), 1e-4*math.Sqrt(n))
	assert.InDelta(t, dWeight, at(l.Weight.Grad()), 1e-4*math.Sqrt(n))

	// The batch's end lies furthest into memory.
	tail := func(v *tensor.Tensor) *tensor.Tensor {
		return v.Slice(0, shape[0]-(shape[0]+99)/100, shape[0]).Slice(1, channel, channel+1)
	}
	y, dx := fetch(t, q, tail(input)), fetch(t, q, tail(slope))
	for i, v := range y.data {
		y.data[i] = (v - mean) * invStd
		dx.data[i] = (dx.data[i] - (dBias+y.data[i]*dWeight)/n) * invStd
	}
	assertClose(t, q, y, tail(output), "y")
	assertClose(t, q, dx, tail(gradient), "dx")
	require.NoError(t, q.Close())
}
