package kernels

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/safednn/safednn/internal/op"
)

func TestTopK(t *testing.T) {
	t.Parallel()
	r := seeded(3, 1)
	forms := []struct {
		order op.Fn
		dtype op.DType
	}{{op.Max, op.BFloat16}, {op.Min, op.Float32}, {op.Ascending, op.Float64}, {op.Max, op.Int64}, {op.Ascending, op.Uint8}}
	for i := range 120 {
		form, shape := forms[i%5], anyShape(r, 1+r.IntN(3))
		axis := r.IntN(len(shape))
		if i < 40 {
			shape, axis = [][]int{{3, 20_000}, {2100, 8}}[i%2], 1-i%2
		}
		for a := range shape { // an operation with only empty outputs is never lowered
			shape[a] = max(shape[a], 1)
		}
		chosen := resized(shape, axis, min(oneOf(r, 1, 1, 1, 2, 5, 1500, shape[axis]), shape[axis]))
		c := testCase{lower: widthFor(i), key: keyOf(op.TopK, form.order, 0, operands{op.X: anyView(r, form.dtype, shape...),
			op.Y: anyView(r, form.dtype, chosen...), op.Index: anyView(r, op.Int64, chosen...)})}
		c.key.Axis = axis
		c.key.Operands[oneOf(r, op.Y, op.Index, op.DX, op.DX)] = op.Desc{}
		if form.dtype.IsFloat() {
			c.prepare = oneOf(r, plant(op.X, 10, 9, -9), plant(op.X, 50, math.NaN(), math.Inf(1)), plant(op.X, 1, math.Inf(-1)), plant(op.X, 1, 0, math.Copysign(0, -1)))
		} else if form.dtype == op.Int64 {
			c.prepare = plant(op.X, 3, -1<<63, -7, 1<<62)
		}
		check(t, fmt.Sprint(i, shape, chosen), c)
	}
}

func TestGather(t *testing.T) {
	t.Parallel()
	r := seeded(14, 1)
	for i := range 100 {
		types := [][2]op.DType{{op.Float16, op.Int64}, {op.Float32, op.Int32}, {op.Float64, op.Uint8}, {op.Uint8, op.Int64}, {op.Float16, op.Int64}}[i%5]
		shape, k := anyShape(r, 1+r.IntN(3)), op.Key{Kind: op.Gather, Flags: op.Flag(i%2) * op.Slices}
		k.Axis = r.IntN(len(shape))
		taken := oneOf(r, []int{}, []int{0}, []int{5}, []int{3, 2})
		if i < 20 {
			shape, k.Axis, taken = []int{2, 30, 16}, 1, []int{oneOf(r, 9, 2100)}
		}
		result := slices.Replace(slices.Clone(shape), k.Axis, k.Axis+1, taken...)
		if !k.Has(op.Slices) {
			result = resized(shape, k.Axis, append(taken, 1)[0])
			taken = result
		}
		view, size := anyView, float64(shape[k.Axis])
		if i < 10 {
			view = func(_ *rand.Rand, t op.DType, shape ...int) op.Desc { return nchw(t, shape...) }
		}
		k.Operands[op.Index] = anyInput(r, types[1], taken...)
		c := testCase{key: k, lower: widthFor(i), prepare: indices(max(shape[k.Axis], 1), oneOf(r, nil, []float64{-1, -size}, []float64{size, -size - 1})...)}
		c.key.Operands[op.X], c.key.Operands[op.Y] = view(r, types[0], shape...), view(r, types[0], result...)
		check(t, fmt.Sprint(i, shape, result), c)
		if types[0].IsFloat() {
			c.key = k
			c.key.Flags |= op.Gradient
			c.key.Operands[op.DX], c.key.Operands[op.DY] = view(r, types[0], shape...), anyInput(r, types[0], result...)
			check(t, fmt.Sprint(i, " gradient"), c)
		}
	}
}

func suppressionKey(dtype op.DType, lists, n, limit int) op.Key {
	return keyOf(op.Suppress, 0, 0, operands{op.Boxes: nchw(dtype, lists, n, 4), op.Scores: nchw(dtype, lists, n),
		op.Kept: nchw(op.Int64, lists, limit), op.Count: nchw(op.Int64, lists)})
}

func TestSuppress(t *testing.T) {
	t.Parallel()
	r := seeded(15, 1)
	for i, s := range slices.Repeat([][2]int{{0, 0}, {1, 1}, {70, 70}, {70, 5}, {700, 700}, {3300, 3300}, {8400, 300}}, 5) {
		dtype, lists, n := []op.DType{op.Float32, op.Float16, op.Float32, op.Float32, op.Float64}[i%5], 1+r.IntN(3), s[0]
		k := suppressionKey(dtype, lists, n, s[1])
		k.Operands[op.Boxes], k.Operands[op.Scores] = anyView(r, dtype, lists, n, 4), anyView(r, dtype, lists, n)
		k.Set(op.Centred, i%3 == 0)
		if i%2 == 0 {
			k.Operands[op.Classes] = anyView(r, op.Int64, lists, n)
		}
		check(t, fmt.Sprint(i, s), testCase{key: k, lower: widthFor(i), scalars: [6]float64{oneOf(r, 0, 0.1, 0.5), oneOf(r, math.NaN(), -1, 2)},
			prepare: func(f *fixture) {
				if k.Operands[op.Classes].Present() {
					indices(3)(f)
				}
				plant(op.Scores, 30, math.NaN(), 1, math.Inf(-1))(f)
				plant(op.Boxes, 500, math.NaN(), math.Inf(1), 0)(f)
			}})
	}
}

func TestProduct(t *testing.T) {
	t.Parallel()
	r := seeded(16, 1)
	for i := range 30 {
		shape, dtype := anyShape(r, r.IntN(4)), []op.DType{op.Float16, op.Float64}[i%2]
		kept, zeros := slices.Clone(shape), oneOf(r, 20, 100_000)
		for axis := range kept {
			kept[axis] = oneOf(r, 1, kept[axis])
		}
		// Powers of two multiply exactly, and with few that are not 1 they stay in range.
		prepare := func(f *fixture) {
			plant(op.X, 1, 1, -1)(f)
			plant(op.X, 1+len(f.values(op.X))/8, 2, 0.5)(f)
			plant(op.X, zeros, 0)(f)
		}
		x := anyView(r, dtype, shape...)
		check(t, fmt.Sprint(i, shape, kept), testCase{lower: widthFor(i), prepare: prepare,
			key: keyOf(op.Product, 0, 0, operands{op.X: x, op.Y: anyView(r, dtype, kept...)})})
		check(t, fmt.Sprint(i, " gradient"), testCase{prepare: prepare,
			key: keyOf(op.Product, 0, op.Gradient, operands{op.X: x, op.DY: anyView(r, dtype, kept...), op.DX: anyView(r, dtype, shape...)})})
	}
}

// BenchmarkRanking is BenchmarkOperations for top-k, gathering and suppression.
func BenchmarkRanking(b *testing.B) {
	for _, c := range []struct {
		x op.Desc
		k int
	}{
		{nchw(op.Float16, 128, 1000), 1}, {nchw(op.Float16, 8, 21, 512, 512), 1}, {nhwc(op.Float16, 8, 21, 512, 512), 1}, {nchw(op.Float16, 1, 1<<26), 1},
		{nchw(op.Float16, 128, 1000), 5}, {nchw(op.Float32, 32, 8400), 300}, {nchw(op.Float32, 1, 1<<20), 1 << 20},
	} {
		k := keyOf(op.TopK, op.Max, 0, operands{op.X: c.x, op.Index: nchw(op.Int64, resized(c.x.Dims(), 1, c.k)...)})
		k.Axis = 1
		benchmarkOperation(b, fmt.Sprint("top ", c.k, " ", c.x.Layout(), c.x.Dims()), k)
	}
	benchmarkOperation(b, "select rows", keyOf(op.Gather, 0, op.Slices,
		operands{op.X: nchw(op.Float16, 50_000, 768), op.Index: nchw(op.Int64, 16384), op.Y: nchw(op.Float16, 16384, 768)}))
	for _, s := range [][3]int{{1, 8400, 300}, {32, 8400, 300}, {1, 8400, 8400}, {1, 30_000, 300}, {1, 30_000, 30_000}} {
		benchmarkOperation(b, fmt.Sprint("suppress ", s), suppressionKey(op.Float32, s[0], s[1], s[2]))
	}
}
