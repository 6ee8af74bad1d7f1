package kernels

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/safednn/safednn/internal/op"
)

// The last samples of a batch past 2^31 elements must come out as they do on their own.
func TestLargeLastSamplesPast2To31Elements(t *testing.T) {
	s := newTestStream(t)
	skipUnlessLarge(t)
	const batch, tail, side, half = 1<<19 + 4, 2, 64, op.Float16
	images := func(n int) op.Desc { return nchw(half, n, side, side) }
	x, y, weight := s.uniform(images(batch)), s.uniform(images(batch)), s.uniform(images(1))
	for _, c := range []struct {
		kind    op.Kind
		fn      op.Fn
		flags   op.Flag
		columns int // of the result
	}{
		{op.LayerNorm, 0, 0, side}, {op.MatMul, 0, 0, side}, {op.TopK, op.Max, 0, 1}, {op.TopK, op.Max, 0, 3},
		{op.Gather, 0, op.Slices, side}, {op.Product, 0, 0, 1}, {op.Interpolate, op.Cubic, 0, side},
	} {
		run := func(n int) []float64 {
			k := keyOf(c.kind, c.fn, c.flags, operands{op.X: images(n), op.Y: nchw(half, n, side, c.columns)})
			k.Axis = 2
			switch c.kind {
			case op.MatMul:
				k.Operands[op.B] = images(n)
				k.Operands[op.B].Strides[0] = 0
			case op.Gather:
				k.Operands[op.Index] = nchw(op.Int64, side)
			case op.Product: // of two values, as more would give 0
				k.Operands[op.X].Shape[2] = 2
			default:
			}
			s.run(k, addresses{op.X: x + uintptr((batch-n)*side*side*half.Size()), op.Y: y, op.B: weight}, 1, 1, 0.9, -0.75)
			return s.fetch(y, half, (n-tail)*side*c.columns, tail*side*c.columns)
		}
		assert.InDeltaSlice(t, run(tail), run(batch), 0x1p-9, "%v", c.kind)
	}
}
