package kernels

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/safednn/safednn/internal/op"
)

// listCase has a full list, whose items are empty, short and of several chunks, and have made 0 to 3 steps.
// A state below zero is absent.
func listCase(kind op.Kind, dtype op.DType, flags op.Flag, state float64, scalars ...float64) testCase {
	c := testCase{key: op.Key{Kind: kind, ItemType: dtype, Flags: flags}, items: slices.Repeat([]int{5003, 0, 2100, 1, 2048, 64, 7, 300}, op.MaxItems/8)}
	copy(c.scalars[:], scalars)
	if state >= 0 {
		c.key.Operands[op.State] = nchw(op.Float64, 1)
	}
	c.prepare = func(f *fixture) {
		if state >= 0 {
			f.set(op.State, func(int) float64 { return state })
		}
		for item := range slices.Chunk(f.regions[op.Slots:], 6) {
			if master := item[2]; master.Present() { // one that does not round to its weight is ignored
				weights := f.read(item[0])
				f.fill(master, func(i int) float64 { return weights[i] * (1 + 0x1p-12 + float64(i%5/4)) })
			}
			if second := item[4]; second.Present() {
				f.fill(second, func(int) float64 { return 0.1 + math.Abs(f.rng.NormFloat64()) })
			}
			f.fill(item[5], func(int) float64 { return float64(f.rng.IntN(4)) })
		}
	}
	return c
}

func TestGradientLists(t *testing.T) {
	t.Parallel()
	for _, dtype := range floatList {
		for name, c := range map[string]testCase{
			"scale": listCase(op.ScaleGrads, dtype, 0, -1, 0.3), "zero": listCase(op.ScaleGrads, dtype, 0, -1, 0),
			"clip": listCase(op.ScaleGrads, dtype, 0, 100, 2), "under the clip": listCase(op.ScaleGrads, dtype, 0, 1, 2),
			"squares": listCase(op.SumSquares, dtype, 0, 5), "more squares": listCase(op.SumSquares, dtype, op.Accumulate, 5000),
		} {
			check(t, fmt.Sprint(name, " ", dtype), c)
		}
	}
	none := listCase(op.SumSquares, op.Float32, 0, 5)
	none.items = nil
	check(t, "no items", none)
	long := listCase(op.ScaleGrads, op.Float64, 0, -1, 0.3)
	long.items = []int{0, 700_001, 0, 5, 600_000, 300}
	check(t, "more chunks than blocks", long)
}

func TestOptimizers(t *testing.T) {
	t.Parallel()
	for _, dtype := range floatList {
		for name, c := range map[string]testCase{
			"plain":    listCase(op.SGD, dtype, 0, 0.1),
			"momentum": listCase(op.SGD, dtype, 0, 0.1, 0.01, 0.9, 0.2), "nesterov": listCase(op.SGD, dtype, op.Nesterov, 0.1, 0, 0.9),
			"adam": listCase(op.Adam, dtype, 0, 0.1, 0.05, 0.9, 0.99, 1e-3), "adamw": listCase(op.Adam, dtype, op.Decoupled, 0.1, 0.05, 0.9, 0.99, 1e-3),
		} {
			c.uses.master, c.uses.first, c.uses.second = dtype == op.BFloat16, name != "plain", c.key.Kind == op.Adam
			check(t, fmt.Sprint(name, " ", dtype), c)
			if dtype == op.BFloat16 {
				c.flagged, c.items = true, c.items[:3]
				check(t, name+" after bad data", c)
			}
		}
	}
}
