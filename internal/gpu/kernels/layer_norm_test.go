package kernels

import (
	"fmt"
	"testing"

	"github.com/safednn/safednn/internal/op"
)

// checkLayerNorm checks both passes. view gives the operands of X's shape, and parameters is 0 for none.
func checkLayerNorm(t *testing.T, name string, c testCase, parameters op.DType, view func() op.Desc) {
	c.key.Kind, c.key.Operands[op.X], c.scalars[0] = op.LayerNorm, view(), 1e-5
	var parameter op.Desc
	if first, end := c.key.NormalizedAxes(); parameters != 0 {
		parameter = nchw(parameters, c.key.Operands[op.X].Shape[first:end]...)
	}
	c.key.Operands[op.W] = parameter
	forward, backward := c, c
	forward.key.Flags &= op.OneAxis
	forward.key.Operands[op.Y], forward.key.Operands[op.Bias] = view(), parameter
	check(t, name, forward)
	backward.key.Flags |= op.Gradient
	for s, d := range (operands{op.DY: view(), op.DX: view(), op.DW: parameter, op.DBias: parameter}) {
		backward.key.Operands[s] = d
	}
	check(t, name+" gradient", backward)
}

func TestLayerNormOfContiguousRows(t *testing.T) {
	t.Parallel()
	for _, x := range []op.Desc{
		nhwc(op.Float16, 3, 96, 56, 56), nhwc(op.Float16, 1, 96, 9, 7), nhwc(op.Float16, 1, 192, 5, 5), nhwc(op.Float16, 3, 768, 7, 7),
		nhwc(op.Float16, 1, 8, 9, 7), nhwc(op.Float16, 1, 2600, 2, 3), nhwc(op.Float16, 1, 9000, 3, 1), nhwc(op.Float16, 0, 768, 2, 2),
		nhwc(op.Float32, 2, 200, 3, 3), nhwc(op.Float32, 5, 48, 61, 59),
	} {
		c := testCase{key: op.Key{Axis: 1, Flags: op.OneAxis}}
		checkLayerNorm(t, fmt.Sprint(x.DType, x.Dims()), c, x.DType, func() op.Desc { return x })
	}
	checkLayerNorm(t, "wide parameters", testCase{key: op.Key{Axis: 1}, lower: lowerWide}, op.Float32, func() op.Desc { return nchw(op.BFloat16, 70, 6, 20) })
	half, wide := nchw(op.Float16, 33, 200), nchw(op.Float32, 200)
	mixed := keyOf(op.LayerNorm, 0, op.Gradient|op.AccumulateDW, operands{op.X: half, op.DY: half, op.DX: half, op.W: nchw(op.Float16, 200), op.DW: wide, op.DBias: wide})
	mixed.Axis = 1
	check(t, "wide gradients", testCase{key: mixed})
	rows := nchw(op.Float32, 33, 200)
	check(t, "in place", testCase{key: op.Key{Kind: op.LayerNorm, Axis: 1, Operands: keyOf(0, 0, 0, operands{op.X: rows, op.Y: rows}).Operands},
		same: map[op.Slot]op.Slot{op.Y: op.X}})
}

func TestLayerNormOfAnyView(t *testing.T) {
	t.Parallel()
	r := seeded(12, 1)
	for i := range 40 {
		shape, dtype := anyShape(r, 1+r.IntN(4)), []op.DType{op.Float16, op.Float64}[i%2]
		c := testCase{key: op.Key{Axis: r.IntN(len(shape)), Flags: oneOf(r, 0, op.OneAxis) | oneOf(r, 0, op.AccumulateDW, op.AccumulateDB)}}
		shape[c.key.Axis] += 5 // the gradient of a shorter row is mostly rounding
		if dtype == op.Float64 {
			c.lower = lowerWide
		}
		checkLayerNorm(t, fmt.Sprint(i, shape), c, oneOf(r, 0, dtype, dtype), func() op.Desc { return anyView(r, dtype, shape...) })
	}
}

func TestLayerNormOfALargeMean(t *testing.T) {
	t.Parallel()
	for _, x := range []op.Desc{nhwc(op.Float32, 2, 200, 5, 5), nchw(op.Float32, 2, 200, 5, 5)} {
		c := testCase{key: op.Key{Axis: 1, Flags: op.OneAxis}, prepare: func(f *fixture) {
			f.set(op.X, func(int) float64 { return 1e4 + f.rng.NormFloat64() })
		}}
		checkLayerNorm(t, fmt.Sprint(x.Layout()), c, x.DType, func() op.Desc { return x })
	}
}

// BenchmarkLayerNorm is BenchmarkOperations for ConvNeXt-T's layer norms.
func BenchmarkLayerNorm(b *testing.B) {
	for _, n := range []int{1, 32, 256} {
		for stage := range 4 {
			x, vector := nhwc(op.Float16, n, 96<<stage, 56>>stage, 56>>stage), nchw(op.Float16, 96<<stage)
			forward := keyOf(op.LayerNorm, 0, op.OneAxis, operands{op.X: x, op.Y: x, op.W: vector, op.Bias: vector})
			backward := keyOf(op.LayerNorm, 0, op.OneAxis|op.Gradient, operands{op.X: x, op.DY: x, op.DX: x, op.W: vector, op.DW: vector, op.DBias: vector})
			forward.Axis, backward.Axis = 1, 1
			benchmarkOperation(b, fmt.Sprint(x.Dims()), forward)
			benchmarkOperation(b, fmt.Sprint("gradient ", x.Dims()), backward)
		}
	}
}
