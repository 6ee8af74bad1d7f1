package kernels

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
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
	if kind != op.ScaleGrads && kind != op.SumSquares {
		c.key.Operands[op.Index] = nchw(op.Int64, 1)
	}
	c.prepare = func(f *fixture) {
		if kind == op.SGD || kind == op.Adam || kind == op.MovingAverage { // the verdict is what the guard would give
			f.set(op.Index, func(int) float64 { return float64(jit.Bit(f.flagged)) })
		}
		if state >= 0 {
			f.set(op.State, func(int) float64 { return state })
		}
		for item := range slices.Chunk(f.regions[op.Slots:], 6) {
			if item[0].Len() == 1 { // its tolerance is relative to that one result, so the terms must not cancel
				for array, sign := range []float64{0: -1, 1: 1, 3: 1} {
					if item[array].Present() && sign != 0 {
						f.fill(item[array], func(int) float64 { return sign * (1 + f.rng.Float64()) })
					}
				}
			}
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

// scaled gives an update or its guard the scale of a loss.
func scaled(c testCase, scale float64) testCase {
	c.key.Operands[op.W] = nchw(op.Float32, 1)
	fill := c.prepare
	c.prepare = func(f *fixture) {
		fill(f)
		f.set(op.W, func(int) float64 { return scale })
	}
	return c
}

func TestOptimizersOfMixedPrecision(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]testCase{
		"scaled SGD":       scaled(listCase(op.SGD, op.Float32, 0, 0.1, 0.01, 0.9), 4),
		"wide SGD":         listCase(op.SGD, op.BFloat16, op.WideGrads, 0.1, 0.01, 0.9),
		"wide scaled Adam": scaled(listCase(op.Adam, op.Float16, op.WideGrads, 0.1, 0.05, 0.9, 0.99, 1e-3), 0.25),
		"average":          listCase(op.MovingAverage, op.Float32, 0, -1, 0.9),
		"half average":     listCase(op.MovingAverage, op.Float16, 0, -1, 0.9),
	} {
		c.uses.master, c.uses.first, c.uses.second = c.key.ItemType.Size() == 2, true, c.key.Kind == op.Adam
		check(t, name, c)
		c.flagged, c.items = true, c.items[:3]
		check(t, name+" after bad data", c)
	}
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

func TestGuards(t *testing.T) {
	t.Parallel()
	const value, grad, master, first = 0, 1, 2, 3 // an item's regions
	type plant struct {
		item, region, at int
		value            float64
	}
	inf := math.Inf(1)
	run := func(name string, c testCase, plants ...plant) {
		c.uses.master, c.uses.first, c.uses.second = c.key.ItemType.Size() == 2, c.scalars[1] != 0, c.key.Kind == op.GuardAdam
		fill := c.prepare
		c.prepare = func(f *fixture) {
			fill(f)
			for _, p := range plants {
				r := f.regions[int(op.Slots)+6*p.item+p.region]
				values := f.read(r)
				values[p.at] = p.value
				f.fill(r, func(i int) float64 { return values[i] })
			}
		}
		check(t, fmt.Sprint(name, " ", c.key.ItemType), c)
	}
	sgd := func(dtype op.DType) testCase { return listCase(op.GuardSGD, dtype, op.Nesterov, 0.1, 0.01, 0.9) }
	adam := func(dtype op.DType) testCase {
		return listCase(op.GuardAdam, dtype, op.Decoupled, 0.1, 0.05, 0.9, 0.99, 1e-3)
	}
	for _, dtype := range floatList {
		run("SGD passes", sgd(dtype), plant{0, value, 9, 40000})
		run("Adam passes", adam(dtype))
		run("the last gradient", sgd(dtype), plant{63, grad, 299, -inf})
		run("the first of several", adam(dtype), plant{10, grad, 2099, math.NaN()}, plant{12, grad, 0, inf}, plant{56, value, 1, inf})
		run("a weight in the tail", adam(dtype), plant{8, value, 5002, inf})
		run("a moment", adam(dtype), plant{4, first, 1025, -inf})
	}
	run("a square overflows", adam(op.BFloat16), plant{3, grad, 0, 1e30})
	plain := listCase(op.GuardSGD, op.Float16, 0, 1)
	run("just fits", plain, plant{5, value, 6, 65504}, plant{5, master, 6, 65504}, plant{5, grad, 6, -8})
	run("the master overflows", plain, plant{5, value, 6, 65504}, plant{5, master, 6, 65516}, plant{5, grad, 6, -8})

	wide := listCase(op.GuardSGD, op.Float16, op.WideGrads, 1)
	run("a wide gradient overflows", wide, plant{2, grad, 2099, 1e6})
	run("unless it is scaled", scaled(wide, 1024), plant{2, grad, 2099, 1e6})

	c := sgd(op.Float32)
	c.items = []int{0, 700_001, 0, 5, 600_000, 300}
	run("more chunks than blocks", c, plant{4, grad, 599_999, inf})
	c.items, c.flagged = nil, true
	run("no items after bad data", c)
	for _, before := range []float64{0, 1} {
		c = listCase(op.GuardSGD, op.Float32, op.Accumulate, 0.1)
		fill := c.prepare
		c.prepare = func(f *fixture) {
			fill(f)
			f.set(op.Index, func(int) float64 { return before })
		}
		run(fmt.Sprint("after the verdict ", before), c)
		run(fmt.Sprint("an overflow after the verdict ", before), c, plant{0, grad, 7, inf})
	}
}
