package kernels

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// checkPasses checks the forward pass of a Pool or a Resample from in to out, and its gradient.
func checkPasses(t *testing.T, name string, c testCase, in, out func() op.Desc) {
	forward, backward := c, c
	forward.key.Operands[op.X], forward.key.Operands[op.Y] = in(), out()
	check(t, name, forward)
	backward.key.Flags |= op.Gradient
	backward.key.Operands[op.DX], backward.key.Operands[op.DY] = in(), out()
	if c.key.Fn == op.Max {
		backward.key.Operands[op.X] = in()
	} else {
		backward.prepare = nil
	}
	check(t, name+" gradient", backward)
}

// anyVolumes calls grow for each of one to three spatial axes, which returns the output's size. It gives operands
// that are all channels-last with packs of channels, or else of any strides.
func anyVolumes(r *rand.Rand, dtype op.DType, packs bool, grow func(axis, in int) int) (in, out func() op.Desc) {
	from := []int{oneOf(r, 1, 2, 2, 2, 2, 2, 2, 0), oneOf(r, 1, 3, 5)}
	if packs {
		from[1] = oneOf(r, 8, 24)
	}
	to := append([]int{}, from...)
	for axis := r.IntN(3); axis < 3; axis++ {
		n := 1 + r.IntN(4+4*axis)
		from, to = append(from, n), append(to, grow(axis, n))
	}
	of := func(shape []int) func() op.Desc {
		return func() op.Desc {
			if packs {
				return nhwc(dtype, shape...)
			}
			return anyView(r, dtype, shape...)
		}
	}
	return of(from), of(to)
}

func TestPoolAnyWindow(t *testing.T) {
	t.Parallel()
	r := seeded(7, 1)
	for i := range 120 {
		c := testCase{key: keyOf(op.Pool, op.Max+op.Fn(i%2), oneOf(r, 0, op.CountPadding, op.Adaptive), nil)}
		k, packs := &c.key, i%4 < 2
		if k.Fn == op.Max {
			c.prepare = oneOf(r, plant(op.X, 3, 2), plant(op.X, 20, math.NaN()), plant(op.X, 2, math.Inf(-1)))
		}
		if !packs {
			c.lower = widthFor(i)
		}
		in, out := anyVolumes(r, []op.DType{op.Float64, op.Float16}[jit.Bit(packs)], packs, func(a, n int) int {
			if k.Has(op.Adaptive) {
				return 1 + r.IntN(n+2)
			}
			k.Kernel[a], k.Stride[a] = 1+r.IntN(min(n+1, 5)), 1+r.IntN(3)
			if a == 2 { // only TestPoolSmallWindows pays for compiling each size of window
				k.Kernel[a] = 10 + r.IntN(2)
				if k.Fn == op.Max && r.IntN(2) == 0 {
					k.Kernel[a], k.Dilation[a] = 2+r.IntN(3), 2
				}
			}
			k.Pad[a] = k.Kernel[a] / 2
			k.PadEnd = k.Pad
			return pooledSize(k, a, n, r.IntN(2) == 0)
		})
		checkPasses(t, fmt.Sprint(i), c, in, out)
	}
}

// pooledSize is PyTorch's rule, but at least 1.
func pooledSize(k *op.Key, a, in int, ceil bool) int {
	out := max(in+2*k.Pad[a]-k.Dilation[a]*(k.Kernel[a]-1)-1+jit.Bit(ceil)*(k.Stride[a]-1), 0)/k.Stride[a] + 1
	return out - jit.Bit((out-1)*k.Stride[a] >= in+k.Pad[a])
}

func TestPoolSmallWindows(t *testing.T) {
	t.Parallel()
	for _, w := range []struct {
		fn             op.Fn
		x              op.Desc
		kernel, stride [3]int
	}{
		{op.Max, nhwc(op.Float16, 2, 16, 1, 13, 12), [3]int{1, 3, 3}, [3]int{1, 2, 2}},
		{op.Max, nhwc(op.BFloat16, 2, 8, 5, 6, 7), [3]int{2, 2, 2}, [3]int{2, 2, 2}},
		{op.Max, nchw(op.Float32, 2, 3, 1, 9, 11), [3]int{1, 3, 2}, [3]int{1, 1, 3}},
		{op.Max, nhwc(op.Float64, 2, 4, 1, 6, 7), [3]int{1, 2, 2}, [3]int{1, 2, 2}},
		{op.Max, nchw(op.Float32, 2, 3, 1, 1, 23), [3]int{1, 1, 7}, [3]int{1, 1, 2}},
		{op.Average, nhwc(op.Float32, 2, 4, 1, 10, 9), [3]int{1, 3, 3}, [3]int{1, 2, 2}},
		{op.Average, nchw(op.Float16, 2, 3, 1, 9, 11), [3]int{1, 3, 2}, [3]int{1, 1, 3}},
	} {
		for variant := range 8 {
			c, shape := testCase{key: keyOf(op.Pool, w.fn, op.Flag(variant&1)*op.CountPadding, nil)}, w.x.Dims()
			k := &c.key
			if k.Kernel, k.Stride = w.kernel, w.stride; w.fn == op.Max {
				c.prepare = plant(op.X, 4, []float64{2, math.NaN()}[variant&1], math.Inf(-1))
			}
			for a := range 3 {
				k.Pad[a] = k.Kernel[a] / 2 * (variant >> 1 & 1)
				k.PadEnd[a], shape[2+a] = k.Pad[a], pooledSize(k, a, shape[2+a], variant >= 4)
			}
			checkPasses(t, fmt.Sprint(w.x.DType, w.kernel, variant), c,
				func() op.Desc { return w.x }, func() op.Desc { return op.Dense(w.x.DType, w.x.Layout(), shape...) })
		}
	}
}

func TestGlobalAveragePool(t *testing.T) {
	t.Parallel()
	for _, x := range []op.Desc{
		nhwc(op.Float16, 1, 2048, 7, 7), nhwc(op.Float16, 3, 44, 7, 7), nchw(op.Float16, 3, 44, 7, 7),
		nhwc(op.BFloat16, 3, 72, 29, 31), nhwc(op.Float32, 2, 40, 9, 8), nhwc(op.Float16, 2, 8, 33, 32),
	} {
		checkPasses(t, fmt.Sprint(x.Dims(), x.Layout()), testCase{key: keyOf(op.Pool, op.Average, op.Adaptive, nil)},
			func() op.Desc { return x }, func() op.Desc { return nchw(x.DType, x.Shape[0], x.Shape[1], 1, 1) })
	}
	whole := testCase{key: keyOf(op.Pool, op.Average, op.CountPadding, nil)}
	whole.key.Kernel = [3]int{2, 3, 5}
	checkPasses(t, "a kernel as large as the input", whole,
		func() op.Desc { return nhwc(op.Float32, 3, 8, 2, 3, 5) }, func() op.Desc { return nhwc(op.Float32, 3, 8, 1, 1, 1) })
}

func TestResample(t *testing.T) {
	t.Parallel()
	r := seeded(8, 1)
	for i := range 150 {
		c := testCase{key: keyOf(op.Resample, op.Nearest+op.Fn(i%5), op.Flag(r.IntN(2))*op.AlignCorners, nil)}
		k, packs := &c.key, i%2 == 0
		if packs {
			c.lower = lowerWide
		}
		in, out := anyVolumes(r, []op.DType{op.Float64, op.BFloat16}[jit.Bit(packs)], packs, func(a, n int) int {
			if k.Fn <= op.Linear {
				return oneOf(r, n, 2*n, 1+r.IntN(n), 1+r.IntN(3*n))
			}
			most := map[op.Fn]int{op.Reflect: n - 1, op.Replicate: 2 * n, op.Circular: n}[k.Fn]
			k.Pad[a], k.PadEnd[a] = r.IntN(most+1), r.IntN(most+1)
			if n > 2 && r.IntN(4) == 0 {
				k.Pad[a] = -1
			}
			return n + k.Pad[a] + k.PadEnd[a]
		})
		checkPasses(t, fmt.Sprint(i, " ", k.Fn), c, in, out)
	}
}

func TestInterpolate(t *testing.T) {
	t.Parallel()
	r := seeded(17, 1)
	for i := range 120 {
		fn, packs := []op.Fn{op.Nearest, op.Linear, op.Cubic}[i%3], i%2 == 0
		c := testCase{key: keyOf(op.Interpolate, fn, oneOf(r, 0, op.Antialias)|oneOf(r, 0, op.ExcludeOutside), nil),
			scalars: [6]float64{1, 1, 1, -0.75, oneOf(r, 0, 0.5)}}
		if fn == op.Nearest {
			c.scalars[3] = oneOf(r, 0, 1e-9, 0.5-1e-9)
		}
		if packs {
			c.lower = lowerWide
		}
		in, out := anyVolumes(r, []op.DType{op.Float64, op.Float16}[jit.Bit(packs)], packs, func(axis, n int) int {
			size := oneOf(r, n, 2*n, 1+r.IntN(n), 1+r.IntN(3*n))
			c.scalars[axis] = float64(n) / (float64(size) + oneOf(r, 0, 0, -0.5, 0.9))
			return size
		})
		checkPasses(t, fmt.Sprint(i), c, in, out)
	}
}
