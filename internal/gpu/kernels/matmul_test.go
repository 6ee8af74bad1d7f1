package kernels

import (
	"fmt"
	"slices"
	"testing"

	"github.com/safednn/safednn/internal/op"
)

// productKey is a batch of m×k matrices times k×n ones. Bits 0 and 1 of turned store a and b transposed.
func productKey(dtype op.DType, batch, m, k, n, turned int) op.Key {
	matrix := func(rows, columns, turned int) op.Desc {
		if turned == 0 {
			return nchw(dtype, batch, rows, columns)
		}
		d := nchw(dtype, batch, columns, rows)
		return d.Swap(1, 2)
	}
	return keyOf(op.MatMul, 0, 0, operands{op.A: matrix(m, k, turned&1), op.B: matrix(k, n, turned&2), op.Out: matrix(m, n, 0)})
}

func TestMatMulOfEachTile(t *testing.T) {
	t.Parallel()
	for turned := range 4 {
		check(t, fmt.Sprint("small ", turned), testCase{key: productKey(op.Float16, 2, 72, 200, 88, turned)})
	}
	for i, k := range []op.Key{
		productKey(op.Float16, 50, 136, 40, 248, 2), productKey(op.BFloat16, 50, 248, 136, 136, 1), productKey(op.Float16, 110, 197, 197, 64, 0),
		productKey(op.Float16, 220, 61, 24, 125, 2), productKey(op.Float16, 2, 72, 0, 88, 2),
		productKey(op.Float32, 50, 136, 40, 248, 2), productKey(op.Float32, 110, 197, 37, 61, 1), productKey(op.Float64, 2, 70, 50, 68, 0),
	} {
		check(t, fmt.Sprint(i, k.Operands[op.Out].Dims()), testCase{key: k, lower: widthFor(i)})
	}
}

func TestMatMulOfAnyView(t *testing.T) {
	t.Parallel()
	r := seeded(13, 1)
	for i := range 24 {
		dtype, batch := []op.DType{op.Float16, op.Float32}[i%2], oneOf(r, []int{}, []int{3}, []int{2, 1, 3})
		size := func() int { return oneOf(r, 1, 7, 8, 33, 72) }
		m, k, n := size(), size(), size()
		shape := func(rows, columns int) []int { return append(slices.Clone(batch), rows, columns) }
		check(t, fmt.Sprint(i, batch, m, k, n), testCase{key: keyOf(op.MatMul, 0, 0, operands{
			op.A: anyInput(r, dtype, shape(m, k)...), op.B: anyInput(r, dtype, shape(k, n)...), op.Out: anyView(r, dtype, shape(m, n)...)})})
	}
}

// BenchmarkMatMul is BenchmarkOperations for square matrices, and for the two products of attention.
func BenchmarkMatMul(b *testing.B) {
	for _, dtype := range []op.DType{op.Float16, op.Float32} {
		for _, s := range [][5]int{
			{1, 4096, 4096, 4096, 0}, {1, 4096, 4096, 4096, 2}, {8, 1024, 1024, 1024, 0}, {1, 4096, 512, 4096, 2}, {1, 4096, 4096, 512, 0},
			{96, 512, 64, 512, 2}, {96, 512, 512, 64, 0}, {384, 197, 64, 197, 2}, {384, 197, 197, 64, 0},
		} {
			benchmarkOperation(b, fmt.Sprint(dtype, s), productKey(dtype, s[0], s[1], s[2], s[3], s[4]))
		}
	}
}
