package kernels

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

func TestMapFunctions(t *testing.T) {
	t.Parallel()
	inf := math.Inf(1)
	for _, fn := range op.Functions() {
		for _, flags := range []op.Flag{0, op.Gradient} {
			formula := fn.Formula(flags != 0)
			for _, dtype := range []op.DType{op.Float32, op.Float64, op.Int64} {
				if formula == nil || dtype == op.Int64 && formula.Int == nil {
					continue
				}
				given := operands{op.Out: nchw(dtype, 1003)}
				for _, s := range op.InputSlots[:formula.Inputs] {
					given[s] = given[op.Out]
				}
				if fn.Function().Tests {
					given[op.Out] = nchw(op.Bool, 1003)
				}
				c := testCase{key: keyOf(op.Map, fn, flags, given), scalars: [6]float64{0, 0.25, 3}, verify: requireEachNear}
				c.prepare = func(f *fixture) {
					for _, s := range op.InputSlots[:formula.Inputs] {
						plant(s, 3, 0, 1, -1, 2, -3, 3, 6, 7)(f)
						if dtype.IsFloat() {
							plant(s, 10, 0.5, 2.5, -1.5, -8, 8)(f)
							plant(s, 10, math.NaN(), inf, -inf)(f)
						}
					}
				}
				if dtype == op.Int64 {
					c.scalars[1], c.scalars[2] = 5, 40
				}
				check(t, fmt.Sprint(fn.Function().Name, " ", flags, " ", dtype), c)
			}
		}
	}
}

// requireEachNear judges each element of a Map by its own size, or by 1, where a pole would hide the others' errors.
func requireEachNear(t *testing.T, got *fixture) {
	want, out := newFixture(t, got.testCase), got.key.Operands[op.Out].DType
	want.onCPU(&want.key)
	values := got.values(op.Out)
	for i, w := range want.values(op.Out) {
		near := out.IsFloat() && !math.IsInf(w, 0) && math.Abs(values[i]-w) <= 256*op.Roundoff(out)*max(math.Abs(w), 1)
		if !near && values[i] != w && (!math.IsNaN(values[i]) || !math.IsNaN(w)) {
			t.Errorf("element %d: got %v, want %v", i, values[i], w)
			break
		}
	}
	got.requireNear(want)
}

func TestMapAnyStrides(t *testing.T) {
	t.Parallel()
	r := seeded(1, 1)
	for i := range 200 {
		shape, types := anyShape(r, r.IntN(op.MaxRank+1)), [][2]op.DType{{op.Float16, op.Float16}, {op.Float32, op.BFloat16}}[i%2]
		c := testCase{lower: widthFor(i), key: keyOf(op.Map, op.Identity, 0, operands{op.Out: anyView(r, types[0], shape...), op.A: anyInput(r, types[1], shape...)})}
		if i%10 < 4 {
			c.key.Operands[op.B], c.key.Flags = anyInput(r, types[0], shape...), op.Accumulate
		}
		check(t, fmt.Sprint(i, shape), c)
	}
}

func TestMapChangesLayout(t *testing.T) {
	t.Parallel()
	shapes := [][]int{{2, 3, 40, 40}, {2, 3, 37, 41}, {2, 64, 7, 7}, {1, 72, 14, 14}, {2, 136, 12, 12}, {1, 67, 19, 31}, {1, 2, 3000}, {1, 3000, 2}, {2, 300, 18}}
	for _, types := range [][2]op.DType{{op.Float16, op.Float16}, {op.Float32, op.BFloat16}, {op.Float16, op.Uint8}, {op.Float64, op.Float64}} {
		for _, shape := range shapes {
			padded := part(nhwc(types[0], resized(shape, 1, shape[1]+1)...), 1, 0, shape[1])
			for name, pair := range map[string][2]op.Desc{
				"to last": {nhwc(types[0], shape...), nchw(types[1], shape...)}, "to first": {nchw(types[0], shape...), nhwc(types[1], shape...)},
				"to padded": {padded, nchw(types[1], shape...)},
			} {
				check(t, fmt.Sprint(name, types, shape), testCase{key: keyOf(op.Map, op.Identity, 0, operands{op.Out: pair[0], op.A: pair[1]}),
					lower: func(l *Library, k *op.Key) (jit.Lowered, error) {
						lowered, err := l.Lower(k)
						if err == nil && lowered.Kernels[0] != "safednn_map_tiled" {
							err = fmt.Errorf("lowered to %v", lowered.Kernels)
						}
						return lowered, err
					}})
			}
		}
	}
}

func TestMapEpilogueInPlace(t *testing.T) {
	t.Parallel()
	for _, shape := range [][]int{{2, 16, 12, 12}, {3, 40, 7, 7}, {2, 5, 4, 4}} {
		for layouts := range 4 {
			y, residual := op.Dense(op.Float16, op.Layout(layouts%2), shape...), op.Dense(op.Float16, op.Layout(layouts/2), shape...)
			check(t, fmt.Sprint(shape, layouts), testCase{same: map[op.Slot]op.Slot{op.Out: op.A},
				key: keyOf(op.Map, op.ReLU, 0, operands{op.Out: y, op.A: y, op.B: perChannel(y), op.C: residual})})
		}
	}
}

func TestMapIntegersSaturate(t *testing.T) {
	t.Parallel()
	for _, to := range []op.DType{op.Uint8, op.Int32, op.Int64} {
		check(t, "float32 to "+to.String(), testCase{key: keyOf(op.Map, op.Identity, 0, operands{op.Out: nchw(to, 501), op.A: nchw(op.Float32, 501)}),
			prepare: plant(op.A, 2, math.NaN(), math.Inf(1), -1e30, 254.9, 256, 0x1p31, -0x1p31, 0x1p63)})
		check(t, "int64 to "+to.String(), testCase{key: keyOf(op.Map, op.Affine, 0, operands{op.Out: nchw(to, 501), op.A: nchw(op.Int64, 501)}),
			scalars: [6]float64{0, 3, -7}, prepare: plant(op.A, 4, 0x1p60, -0x1p40)})
	}
	for _, pair := range [][2]op.DType{{op.Bool, op.Float16}, {op.Bool, op.Int64}, {op.Float32, op.Bool}, {op.Uint8, op.Bool}} {
		check(t, fmt.Sprint(pair), testCase{key: keyOf(op.Map, op.Identity, 0, operands{op.Out: nchw(pair[0], 501), op.A: nchw(pair[1], 501)}), prepare: plant(op.A, 2, 0)})
	}
	check(t, "fill", testCase{key: keyOf(op.Map, op.Fill, 0, operands{op.Out: nchw(op.Uint8, 4099)}), scalars: [6]float64{0, 9}})
}

func TestReduceAnyAxes(t *testing.T) {
	t.Parallel()
	r := seeded(2, 1)
	for i := range 200 {
		shape, dtype := anyShape(r, r.IntN(6)), []op.DType{op.Float16, op.Float64}[i%2]
		kept := shape
		for axis := range shape {
			if r.IntN(2) == 0 {
				kept = resized(kept, axis, 1)
			}
		}
		k := keyOf(op.Reduce, op.Identity, op.Flag(r.IntN(2))*op.Accumulate, operands{op.Out: anyView(r, dtype, kept...), op.A: anyInput(r, dtype, shape...)})
		if i%10 < 2 {
			k.Fn, k.Operands[op.B] = op.Multiply, anyInput(r, dtype, shape...)
		}
		// Terms of one sign, as a lone sum that cancels has nothing to judge its error by.
		check(t, fmt.Sprint(i, shape, kept), testCase{key: k, scalars: [6]float64{0.125}, lower: widthFor(i), prepare: func(f *fixture) {
			for _, s := range []op.Slot{op.A, op.B} {
				if k.Operands[s].Present() {
					f.set(s, func(int) float64 { return f.rng.Float64() })
				}
			}
		}})
	}
}

func TestReduceInNetworks(t *testing.T) {
	t.Parallel()
	for name, pair := range map[string][2]op.Desc{
		"bias, channels last":  {nchw(op.Float32, 1, 24, 1, 1), nhwc(op.BFloat16, 5, 24, 31, 31)},
		"bias, channels first": {nchw(op.Float32, 1, 6, 1, 1), nchw(op.BFloat16, 30, 6, 32, 36)},
		"bias, odd planes":     {nchw(op.Float32, 1, 6, 1, 1), nchw(op.BFloat16, 500, 6, 7, 7)},
		"loss":                 {nchw(op.Float32, 1), nchw(op.BFloat16, 100_003)},
	} {
		check(t, name, testCase{key: keyOf(op.Reduce, op.ReLU, 0, operands{op.Out: pair[0], op.A: pair[1]}), scalars: [6]float64{1}})
	}
}

func TestRandomAndDropout(t *testing.T) {
	t.Parallel()
	r := seeded(4, 1)
	for i := range 20 {
		shape, dtype := anyShape(r, r.IntN(5)), floatList[i%4]
		out := anyView(r, dtype, shape...)
		check(t, fmt.Sprint("random ", i), testCase{key: keyOf(op.Random, op.Uniform+op.Fn(i/4%2), 0, operands{op.Out: out}),
			scalars: [6]float64{-1, 3}, lower: widthFor(i)})
		check(t, fmt.Sprint("random from a state ", i), testCase{scalars: [6]float64{-1, 3}, lower: widthFor(i),
			key: keyOf(op.Random, op.Uniform+op.Fn(i/4%2), 0, operands{op.Out: out, op.State: nchw(op.Int64, 2)})})
		check(t, fmt.Sprint("dropout ", i), testCase{scalars: [6]float64{0.3}, lower: widthFor(i),
			key: keyOf(op.Dropout, 0, 0, operands{op.Y: out, op.X: anyInput(r, dtype, shape...), op.State: nchw(op.Int64, 2)})})
	}
}

func TestScan(t *testing.T) {
	t.Parallel()
	r := seeded(5, 1)
	for i := range 60 {
		k := keyOf(op.Scan, 0, 0, operands{op.X: anyView(r, floatList[i%4], anyShape(r, r.IntN(6))...)})
		c := testCase{lower: widthFor(i), flagged: i%7 == 0, prepare: plant(op.X, oneOf(r, 3, 3000, 1<<30), math.Inf(1), math.Inf(-1))}
		if r.IntN(2) == 0 {
			k.Operands[op.Index], c.prepare = nchw(op.Int64, 1), plant(op.X, oneOf(r, 3, 3000, 1<<30), math.NaN())
		}
		c.key = k
		check(t, fmt.Sprint(i, k.Operands[op.X].Dims()), c)
	}
}

func TestWalkVisitsEveryOffset(t *testing.T) {
	r := seeded(6, 1)
	for range 100 {
		d := anyInput(r, op.Uint8, anyShape(r, r.IntN(op.MaxRank+1))...)
		fields, err := jit.Indexing(32).Walk(&d, jit.LogicalOrder(&d)).Words()
		require.NoError(t, err)
		var words []int
		for _, w := range fields {
			words = append(words, int(w.Arg.Add))
		}
		for i, want := range (region{Desc: d}).offsets() {
			got := i * words[0]
			for jump := words[2 : 2+3*words[1]]; len(jump) > 0; jump = jump[3:] {
				got += (i*jump[0]>>32 + i) >> jump[1] * jump[2]
			}
			if got != want {
				require.Equal(t, want, got, "element %d of %+v", i, d)
			}
		}
	}
}
