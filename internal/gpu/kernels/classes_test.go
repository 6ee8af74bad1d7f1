package kernels

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/safednn/safednn/internal/op"
)

func TestSoftmax(t *testing.T) {
	t.Parallel()
	r := seeded(9, 1)
	for i := range 80 {
		shape, dtype := anyShape(r, 1+r.IntN(4)), []op.DType{op.Float16, op.Float32}[i%2]
		if i < 8 {
			shape = []int{9, 1000 + 1000*i}
		}
		flags := op.Flag(i/2%2) * op.Logarithm
		c := testCase{lower: widthFor(i), prepare: plant(op.X, 300, math.Inf(-1), 200, math.NaN(), math.Inf(1)),
			key: keyOf(op.Softmax, 0, flags, operands{op.X: anyView(r, dtype, shape...), op.Y: anyView(r, dtype, shape...)})}
		if i/4%2 == 1 {
			c.prepare, c.key = nil, keyOf(op.Softmax, 0, flags|op.Gradient,
				operands{op.Y: anyView(r, dtype, shape...), op.DY: anyInput(r, dtype, shape...), op.DX: anyView(r, dtype, shape...)})
		}
		c.key.Axis = r.IntN(len(shape))
		check(t, fmt.Sprint(i, shape, c.key.Axis), c)
	}
}

func TestSoftmaxOfRowsInRegisters(t *testing.T) {
	t.Parallel()
	for i, shape := range [][]int{{37, 256}, {5, 1000}, {2, 3, 4096}, {3, 8192}} {
		for j, dtype := range []op.DType{op.Float16, op.Float32} {
			x := op.Dense(dtype, op.ChannelsFirst, shape...)
			c := testCase{key: keyOf(op.Softmax, 0, op.Flag((i+j)%2)*op.Logarithm, operands{op.X: x, op.Y: x}),
				prepare: plant(op.X, 2*shape[len(shape)-1], math.Inf(-1), 200, math.NaN(), math.Inf(1))}
			c.key.Axis = len(shape) - 1
			check(t, fmt.Sprint(shape, dtype), c)
		}
	}
}

// indices returns a testCase.prepare that draws Index from [0, limit), and at times from the others.
func indices(limit int, others ...float64) func(*fixture) {
	return func(f *fixture) {
		f.set(op.Index, func(int) float64 { return float64(f.rng.IntN(limit)) })
		if len(others) > 0 {
			plant(op.Index, 9, others...)(f)
		}
	}
}

func TestCaseC16CrossEntropyWithAnyLabels(t *testing.T) {
	t.Parallel()
	r := seeded(10, 1)
	for i := range 90 {
		shape := anyShape(r, 2+r.IntN(3))
		if shape[1] = max(shape[1], 2); i < 6 {
			shape = [][]int{{128, 1000}, {2, 5, 70, 90}}[i%2]
		}
		types := [][2]op.DType{{op.BFloat16, op.Int64}, {op.Float32, op.Int32}, {op.Float64, op.Uint8}}[i%3]
		k := keyOf(op.CrossEntropy, 0, oneOf(r, 0, op.Averaged), operands{op.X: anyView(r, types[0], shape...),
			op.Y: nchw(op.Accumulator(types[0])), op.Index: anyView(r, types[1], slices.Delete(slices.Clone(shape), 1, 2)...)})
		if r.IntN(4) > 0 {
			k.Operands[op.DX] = anyView(r, types[0], shape...)
		}
		if i%4 == 1 {
			k.Operands[op.DY] = k.Operands[op.Y]
		}
		weighted := r.IntN(2) == 0
		if weighted {
			k.Operands[op.W] = nchw(types[0], shape[1])
		}
		labels := oneOf(r, indices(shape[1]), indices(shape[1], -100), indices(shape[1], -1, float64(shape[1]), 1<<30))
		check(t, fmt.Sprint(i, shape), testCase{key: k, scalars: [6]float64{oneOf(r, -100.0, 1), oneOf(r, 0, 0.1)}, lower: widthFor(i),
			prepare: func(f *fixture) {
				if labels(f); weighted {
					f.set(op.W, func(int) float64 { return 0.5 + f.rng.Float64() })
				}
			}})
	}
}

func TestEmbedding(t *testing.T) {
	t.Parallel()
	r := seeded(11, 1)
	for i := range 40 {
		types := [][2]op.DType{{op.Float16, op.Int64}, {op.Float32, op.Int32}}[i%2]
		rows, width, shape := oneOf(r, 1, 7, 600), oneOf(r, 1, 5, 16, 264), [][]int{{}, {0, 3}, {40}, {9, 70}}[r.IntN(4)]
		table, index, outShape := nchw(types[0], rows, width), anyView(r, types[1], shape...), append(shape, width)
		table.Align = oneOf[uint8](r, 4, 16, 16)
		c := testCase{lower: widthFor(i), scalars: [6]float64{3}, prepare: oneOf(r, indices(rows), indices(rows, -1, float64(rows), 1<<30))}
		c.key = keyOf(op.Embedding, 0, 0, operands{op.W: table, op.Index: index, op.Y: nchw(types[0], outShape...)})
		check(t, fmt.Sprint(i), c)
		c.key = keyOf(op.Embedding, 0, op.Gradient, operands{op.DW: table, op.Index: index, op.DY: anyView(r, types[0], outShape...)})
		check(t, fmt.Sprint(i, " gradient"), c)
	}
}
