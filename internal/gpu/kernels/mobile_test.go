package kernels

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/gpu/kernels/conv"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

func thenFunction(t op.DType, fn op.Fn) op.Epilogue {
	return op.NewEpilogue(t, op.Step{Fn: fn, In: [3]op.Source{op.Head}, DType: t})
}

func exciteKey(t op.DType, x op.Desc, hidden, outputs int, fn op.Fn) op.Key {
	k := keyOf(op.Excite, fn, 0, operands{op.X: x, op.W: nchw(t, hidden, x.Shape[1], 1, 1), op.Bias: nchw(t, hidden),
		op.SecondW: nchw(t, outputs, hidden, 1, 1), op.SecondBias: nchw(t, outputs), op.Y: nchw(t, x.Shape[0], outputs, 1, 1)})
	k.Epilogue = thenFunction(t, op.Sigmoid)
	return k
}

func expandKey(x op.Desc, channels, taps, stride, pad int, fn op.Fn, means bool) op.Key {
	t, out := x.DType, func(in int) int { return (in+pad+taps/2-taps)/stride + 1 }
	k := keyOf(op.Expand, fn, 0, operands{op.X: x, op.W: nchw(t, channels, x.Shape[1], 1, 1), op.Bias: nchw(t, channels),
		op.SecondW: nchw(t, channels, 1, taps, taps), op.SecondBias: nchw(t, channels), op.Y: nhwc(t, x.Shape[0], channels, out(x.Shape[2]), out(x.Shape[3]))})
	k.Stride, k.Pad, k.PadEnd = [3]int{1, stride, stride}, [3]int{0, pad, pad}, [3]int{0, taps / 2, taps / 2}
	k.Epilogue = thenFunction(t, fn)
	if means {
		k.Operands[op.Mean] = k.MeanShares()
	}
	return k
}

// twoLayers is the case of an Excite or an Expand, whose weights keep each layer's results near 1. The values between the
// layers reach 8, and the CPU rounds them once more, so an output may differ by a step of a value of that size.
func twoLayers(k op.Key) testCase {
	prepare := func(f *fixture) {
		for _, s := range []op.Slot{op.W, op.SecondW} {
			if !k.Operands[s].Present() {
				continue
			}
			w := f.values(s)
			scale := math.Sqrt(float64(k.Operands[s].Shape[0]) / float64(len(w)))
			f.set(s, func(i int) float64 { return w[i] * scale })
		}
		x, plane := f.values(op.X), k.Operands[op.X].Len()/k.Operands[op.X].Shape[0]/k.Operands[op.X].Shape[1]
		f.set(op.X, func(i int) float64 { return x[i] + x[i/plane*plane] }) // so that the means differ
	}
	return testCase{key: k, prepare: prepare, verify: func(t *testing.T, got *fixture) {
		want := newFixture(t, got.testCase)
		want.onCPU(&k)
		y, wanted, step := got.values(op.Y), want.values(op.Y), 2*op.Roundoff(k.Operands[op.Y].DType)
		for i, w := range wanted {
			if bothNaN := math.IsNaN(w) && math.IsNaN(y[i]); !bothNaN && !(math.Abs(y[i]-w) <= step*(8+math.Abs(w))) {
				t.Fatalf("element %d of %v: got %v, want %v", i, k.Operands[op.Y].Dims(), y[i], w)
			}
		}
		want.set(op.Y, func(i int) float64 { return y[i] })
		if d := k.Operands[op.Mean]; d.Present() {
			shares, planes := got.values(op.Mean), d.Shape[0]*d.Shape[1]
			for i, mean := range planeMeans(y, planes) {
				require.InDelta(t, mean, planeMeans(shares[i*len(shares)/planes:(i+1)*len(shares)/planes], 1)[0], 1e-5+2*op.Roundoff(d.DType)*math.Abs(mean))
			}
			want.set(op.Mean, func(i int) float64 { return shares[i] })
		}
		got.requireNear(want) // for the bytes around the outputs
	}}
}

func planeMeans(values []float64, planes int) []float64 {
	means, size := make([]float64, planes), len(values)/planes
	for i, v := range values {
		means[i/size] += v / float64(size)
	}
	return means
}

func withoutSomeBiases(r *rand.Rand, k op.Key) op.Key {
	for _, s := range []op.Slot{op.Bias, op.SecondBias} {
		if r.IntN(4) == 0 {
			k.Operands[s] = op.Desc{}
		}
	}
	return k
}

func TestExcite(t *testing.T) {
	r := seeded(8, 1)
	for done := 0; done < 16; {
		dtype, channels, hidden := oneOf(r, halfTypes...), oneOf(r, 8, 32, 72, 144, 264, 672, 1024), oneOf(r, 1, 6, 7, 20, 48, 64)
		x := nhwc(oneOf(r, dtype, op.Float32), oneOf(r, 1, 2, 19), channels, oneOf(r, 1, 3, 7, 40), oneOf(r, 1, 7))
		k := withoutSomeBiases(r, exciteKey(dtype, x, hidden, oneOf(r, channels, channels, hidden+3), oneOf(r, op.SiLU, op.ReLU)))
		if k.Verify() == nil {
			check(t, fmt.Sprint(done), twoLayers(k))
			done++
		}
	}
}

// onMultiprocessors lowers an Expand for a GPU of some size. A small one gives small problems large tiles, and blocks
// several groups. The graph makes no Expand before sm_80.
func onMultiprocessors(n int) func(*Library, *op.Key) (jit.Lowered, error) {
	return func(l *Library, k *op.Key) (jit.Lowered, error) {
		if l.Info.Capability < 80 {
			return jit.Lowered{}, nil
		}
		b := l.NewBuilder("direct kernel")
		conv.Expand(b, k, n)
		return b.Finish()
	}
}

func TestExpand(t *testing.T) {
	if gpu != nil && gpu.Info.Capability < 80 {
		t.Skip("needs sm_80")
	}
	r := seeded(8, 2)
	for i := 0; i < 20; {
		taps := oneOf(r, 3, 5)
		x := nhwc(oneOf(r, halfTypes...), oneOf(r, 1, 3), oneOf(r, 8, 16, 24, 40, 80, 192), oneOf(r, 3, 7, 14, 17, 30), oneOf(r, 4, 7, 14, 16, 33))
		k := expandKey(x, oneOf(r, 8, 32, 72, 144), taps, 1+r.IntN(2), oneOf(r, taps/2, taps/2, 0, taps-1), oneOf(r, op.SiLU, op.ReLU, op.Hardswish), i%3 > 0)
		k = withoutSomeBiases(r, k)
		if i%5 == 4 { // no first layer
			k.Fn, k.Operands[op.W], k.Operands[op.Bias] = op.Identity, op.Desc{}, op.Desc{}
			k.Operands[op.X] = nhwc(x.DType, resized(x.Dims(), 1, k.Operands[op.Y].Shape[1])...)
		}
		if k.Verify() == nil {
			c := twoLayers(k)
			c.lower = onMultiprocessors(oneOf(r, 1, 1, 4, 132))
			check(t, fmt.Sprint(i), c)
			i++
		}
	}
}

// A NaN must not reach the gradients of the channels that share a product with its own.
func TestConvDepthwiseWeightOfConvNeXt(t *testing.T) {
	for _, x := range [][]int{{3, 40, 28, 17}, {5, 24, 7, 7}} {
		k := convShape{op.BFloat16, op.ChannelsLast, x, []int{x[1], 1, 7, 7}, 1, 3}.key(op.ConvWeight)
		checkOffered(t, testCase{key: k, prepare: func(f *fixture) {
			values := f.values(op.X)
			values[(2*x[2]+x[2]/2)*x[3]+x[3]/2] = math.NaN() // which every tap of channel 2 meets
			f.set(op.X, func(i int) float64 { return values[i] })
		}}, 1, (*conv.Fixed).DepthwiseWeight)
	}
}

func TestConvMMAPrologue(t *testing.T) {
	r := seeded(12, 1)
	for i, channels := range []int{8, 24, 72, 224, 256, 1152} {
		taps, batch := 1+i%3/2*2, oneOf(r, 1, 3)
		k := withBias(imageConv(batch, channels, 7, oneOf(r, 24, 64), taps, 1).key(op.ConvForward), false)
		x := part(nhwc(op.Float16, batch, channels+16, 7, 7), 1, 8, channels)
		factors := perChannel(x)
		if i%2 == 1 {
			factors.Strides[0] = channels
		} else {
			factors.DType = op.Float32
			k.Operands[op.Shift] = factors
			k.Set(op.Rectified, true)
		}
		k.Operands[op.X], k.Operands[op.Scale] = x, factors
		require.Nil(t, k.Verify())
		checkOffered(t, exactly(testCase{key: k}), 132, (*conv.Fixed).MMA)
	}
}
