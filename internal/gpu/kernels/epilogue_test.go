package kernels

import (
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/cpu"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/testing/programs"
)

// decomposed returns a case whose output must be, to the last digit, that of the CPU's plain operations run one by one.
// Its operation must be exact on small multiples of a quarter, or on any values if it is a Map.
func decomposed(c testCase) testCase {
	c.prepare = func(f *fixture) {
		for s := range op.Slots {
			if d := &f.key.Operands[s]; d.Present() && !f.key.Writes(s) {
				f.set(s, func(int) float64 { return f.awkward(d.DType, f.key.Kind == op.Map || s >= op.Extra) })
			}
		}
	}
	c.verify = func(t *testing.T, got *fixture) {
		want, out := newFixture(t, got.testCase), got.key.Kind.Output()
		var pinned runtime.Pinner
		defer pinned.Unpin()
		pin := func(data []byte) uintptr {
			pinned.Pin(&data[0])
			return uintptr(unsafe.Pointer(&data[0]))
		}
		for _, o := range programs.Decompose(want.call(&want.key, pin(want.data)), func(d op.Desc) uintptr { return pin(make([]byte, d.Bytes()+16)) }) {
			cpu.Execute(o, &want.report, tag)
		}
		values := got.values(out)
		for i, w := range want.values(out) {
			if values[i] != w && (!math.IsNaN(values[i]) || !math.IsNaN(w)) {
				t.Fatalf("element %d: got %v, want %v, from %+v", i, values[i], w, got.key.Program())
			}
		}
		got.requireNear(want)
	}
	return c
}

// awkward returns values among which ties are common. Only if wild do they include long fractions, NaN and infinities.
func (f *fixture) awkward(t op.DType, wild bool) float64 {
	switch {
	case t == op.Uint8 || t == op.Bool:
		return float64(f.rng.IntN(3))
	case !t.IsFloat():
		return float64(f.rng.IntN(9) - 4)
	case wild && f.rng.IntN(50) == 0:
		return oneOf(f.rng, math.NaN(), math.Inf(1), math.Inf(-1))
	case wild && f.rng.IntN(2) == 0:
		return f.rng.NormFloat64()
	}
	return float64(f.rng.IntN(9)-4) / 4
}

// addExtras gives k some inputs for an epilogue.
func addExtras(r *rand.Rand, k *op.Key) {
	out := k.Operands[k.Kind.Output()]
	for s := range op.Slot(r.IntN(op.MaxExtras + 1)) {
		like := out.Like(oneOf(r, out.DType, oneOf(r, programs.DTypes...)), out.Layout())
		k.Operands[op.Extra+s] = oneOf(r, like, perChannel(like), anyInput(r, like.DType, out.Dims()...))
	}
}

func TestEpilogueOfAMap(t *testing.T) {
	t.Parallel()
	r := rand.New(rand.NewPCG(7, 1)) // these draws reach each kernel often enough
	kernels := map[string]int{}
	for i := range 72 {
		shape := oneOf(r, []int{2, 16, 12, 12}, []int{4, 40, 7, 7}, []int{2, 6, 14, 14}, []int{2, 136, 24}, anyShape(r, 2+r.IntN(4)))
		dtype := oneOf(r, op.Float16, op.Float32, oneOf(r, programs.DTypes...))
		out, a := anyView(r, dtype, shape...), anyInput(r, oneOf(r, dtype, oneOf(r, programs.DTypes...)), shape...)
		if i%2 == 0 {
			out = out.Like(dtype, out.Layout())
			a = out.Like(a.DType, out.Layout())
		}
		c := testCase{lower: widthFor(i), key: keyOf(op.Map, oneOf(r, op.Identity, op.Multiply), 0, operands{op.Out: out, op.A: a, op.B: perChannel(a)})}
		addExtras(r, &c.key)
		if i%3 == 0 {
			c.key.Operands[op.Extra], c.same = out, map[op.Slot]op.Slot{op.Out: op.Extra}
		}
		programs.AddEpilogue(r, &c.key, oneOf(r, 1, 2, 3, 5, 1+r.IntN(op.MaxSteps)), false)
		require.Nil(t, c.key.Verify())
		lowered, err := New(&countingCompiler{}, "").Lower(&c.key)
		require.NoError(t, err)
		kernels[fmt.Sprint(lowered.Kernels)]++
		check(t, fmt.Sprint(i, shape), decomposed(c))
	}
	for _, name := range []string{"[safednn_map]", "[safednn_map_tiled]", "[safednn_map_chain]"} {
		assert.GreaterOrEqual(t, kernels[name], 8, name)
	}
}

// These have enough elements for a thread to take two packs, and a last block that has fewer.
func TestEpilogueOfALargeMap(t *testing.T) {
	t.Parallel()
	for _, out := range []op.Desc{nhwc(op.Float16, 3, 72, 101, 103), nchw(op.Float32, 3, 21, 102, 106), part(nhwc(op.BFloat16, 3, 80, 101, 103), 1, 8, 72)} {
		k := keyOf(op.Map, op.Identity, 0, operands{op.Out: out, op.A: out, op.B: perChannel(out), op.Extra: out.Like(out.DType, out.Layout())})
		k.Epilogue = op.NewEpilogue(out.DType, op.Step{Fn: op.Maximum, In: [3]op.Source{op.Head, op.FromSlot(op.Extra)}, DType: out.DType})
		check(t, fmt.Sprint(out.DType), decomposed(testCase{key: k, same: map[op.Slot]op.Slot{op.Out: op.A}}))
	}
}

func TestEpilogueFollowsAConvolution(t *testing.T) {
	t.Parallel()
	r := seeded(8, 1)
	for i := range 8 {
		d := op.Dense(floatList[i%3], op.Layout(r.IntN(2)), 2, oneOf(r, 3, 8), 5, oneOf(r, 5, 8))
		k := keyOf([]op.Kind{op.ConvForward, op.ConvData}[i%2], op.Identity, 0, operands{op.X: d, op.Y: d, op.W: nchw(d.DType, d.Shape[1], d.Shape[1], 1, 1)})
		k.Groups = 1
		addExtras(r, &k)
		if i >= 4 {
			k.Operands[k.Kind.Output()] = anyView(r, d.DType, d.Dims()...)
		} else if i >= 2 {
			k.Operands[op.Own] = d
		}
		programs.AddEpilogue(r, &k, 1+r.IntN(4), false)
		require.Nil(t, k.Verify())
		check(t, fmt.Sprint(i), decomposed(testCase{key: k}))
	}
}

func TestEpilogueOfADepthwiseLayerThatWritesAPart(t *testing.T) {
	for _, layout := range bothLayouts {
		k := convShape{op.Float16, layout, []int{2, 8, 6, 5}, []int{8, 1, 3, 3}, 1, 1}.key(op.ConvForward)
		k.Operands[op.Extra], k.Operands[op.Y] = k.Operands[op.Y], part(op.Dense(op.Float16, layout, 2, 24, 6, 5), 1, 8, 8)
		k.Epilogue = op.NewEpilogue(op.Float16, op.Step{Fn: op.Subtract, In: [3]op.Source{op.Head, op.FromSlot(op.Extra)}, DType: op.Float16})
		require.Nil(t, k.Verify())
		check(t, layout.String(), decomposed(testCase{key: k}))
	}
}

func TestProgramsOfOneStructureCompileOnce(t *testing.T) {
	ctx := &countingCompiler{}
	l := New(ctx, "")
	for i := range 5 {
		d := nhwc(op.Float16, 1+i, 16, 5, 3+i)
		k := keyOf(op.Map, op.Identity, 0, operands{op.Out: d, op.A: d, op.B: perChannel(d)})
		k.Epilogue = op.NewEpilogue(d.DType, op.Step{Fn: op.Clamp, In: [3]op.Source{op.Head}, S1: float64(-i), S2: float64(i), DType: d.DType})
		_, err := l.Lower(&k)
		require.NoError(t, err)
	}
	assert.EqualValues(t, 1, ctx.compiles.Load())
}

func TestAnUnknownFunctionIsNotLowered(t *testing.T) {
	d := nchw(op.Float32, 8)
	plain := keyOf(op.Map, op.Uniform, 0, operands{op.Out: d, op.A: d})
	chain := keyOf(op.Map, op.Identity, 0, operands{op.Out: d, op.A: d})
	chain.Epilogue = op.NewEpilogue(d.DType, op.Step{Fn: op.Floor, Gradient: true, In: [3]op.Source{op.Head}, DType: d.DType})
	for _, k := range []op.Key{plain, chain} {
		_, err := New(&countingCompiler{}, "").Lower(&k)
		assert.ErrorContains(t, err, "no kernel has every function")
	}
}

// Where a row has a quicker formula for the half types, it must hold over all their values, and in the tails too.
func TestHalfFormulasOnEveryValue(t *testing.T) {
	t.Parallel()
	for _, fn := range op.Functions() {
		for _, flags := range []op.Flag{0, op.Gradient} {
			if formula := fn.Formula(flags != 0); formula != nil && formula.Half != "" {
				checkEveryValue(t, keyOf(op.Map, fn, flags, nil), op.Float16, op.FromFloat16)
				checkEveryValue(t, keyOf(op.Map, fn, flags, nil), op.BFloat16, op.FromBFloat16)
			}
		}
	}
}

// checkEveryValue gives a Map each value of a half type, and for a gradient a dy of 1.
func checkEveryValue(t *testing.T, k op.Key, dtype op.DType, decode func(uint16) float32) {
	x := make([]float64, 1<<16)
	for i := range x {
		x[i] = float64(decode(uint16(i)))
	}
	k.Operands[op.A], k.Operands[op.Out] = nchw(dtype, len(x)), nchw(dtype, len(x))
	if k.Has(op.Gradient) {
		k.Operands[op.B] = nchw(dtype, len(x))
	}
	check(t, fmt.Sprint(k.Fn.Function().Name, " ", k.Pass(), " ", dtype), testCase{
		key: k,
		prepare: func(f *fixture) {
			f.set(op.A, func(i int) float64 { return x[i] })
			if k.Has(op.Gradient) {
				f.set(op.B, func(int) float64 { return 1 })
			}
		},
		verify: func(t *testing.T, f *fixture) {
			want := make([]float64, len(x))
			k.Fn.Formula(k.Has(op.Gradient)).Float(want, x, slices.Repeat([]float64{1}, len(x)), nil, 0, 0)
			for i, got := range f.values(op.Out) {
				// A rounding, or half of the step between subnormal numbers, and a sixteenth more.
				limit := 17.0 / 16 * max(op.Roundoff(dtype)*math.Abs(want[i]), x[1]/2)
				if got != want[i] && !(math.Abs(got-want[i]) <= limit && limit < math.Inf(1)) && (!math.IsNaN(got) || !math.IsNaN(want[i])) {
					t.Fatalf("at %v: got %v, want %v", x[i], got, want[i])
				}
			}
		},
	})
}

// BenchmarkMap gives the rate at which a Map and some chains move their operands.
func BenchmarkMap(b *testing.B) {
	s := newTestStream(b)
	shape := []int{128, 256, 56, 56}
	last, first, odd := nhwc(op.Float16, shape...), nchw(op.Float16, shape...), nchw(op.Float16, 8192, 256, 7, 7)
	step := func(fn op.Fn, in ...op.Source) op.Step {
		step := op.Step{Fn: fn, DType: op.Float16}
		copy(step.In[:], in)
		return step
	}
	biasGELU := func(out, in op.Desc) op.Key {
		k := keyOf(op.Map, op.Identity, 0, operands{op.Out: out, op.A: in, op.B: perChannel(in)})
		k.Epilogue = op.NewEpilogue(op.Float16, step(op.GELU, op.Head))
		return k
	}
	residual := keyOf(op.Map, op.Multiply, 0, operands{op.Out: last, op.A: last, op.B: perChannel(last), op.Extra: last})
	residual.Epilogue = op.NewEpilogue(op.Float16, step(op.Identity, op.Head, op.FromSlot(op.Extra)), step(op.SiLU, op.FromStep(0)))
	plain := func(fn op.Fn) op.Key { return keyOf(op.Map, fn, 0, operands{op.Out: last, op.A: last}) }

	var call op.Op
	fill := s.filler()
	for _, slot := range []op.Slot{op.A, op.B, op.Out, op.Extra} {
		call.Ptr[slot] = s.alloc(last.Bytes())
		fill(call.Ptr[slot], &last)
	}
	for _, c := range []struct {
		name    string
		key     op.Key
		streams int
	}{
		{"copy", plain(op.Identity), 2}, {"gelu", plain(op.GELU), 2}, {"silu", plain(op.SiLU), 2}, {"mish", plain(op.Mish), 2},
		{"bias_gelu/channels_last", biasGELU(last, last), 2}, {"bias_gelu/channels_first", biasGELU(first, first), 2},
		{"bias_gelu/odd_planes", biasGELU(odd, odd), 2}, {"bias_gelu/transposed", biasGELU(last, first), 2}, {"scale_add_silu", residual, 3},
	} {
		b.Run(c.name, func(b *testing.B) {
			lowered, err := gpu.Lower(&c.key)
			require.NoError(b, err)
			micros := (&testStream{b, s.stream}).timeGraph(b, jit.Bind(nil, &call), lowered.Steps, 4)
			b.ReportMetric(float64(c.streams*last.Bytes())/micros/1e3, "GB/s")
		})
	}
}

func TestSamplesOfAnEpiloguesInput(t *testing.T) {
	r := seeded(9, 1)
	for _, dtype := range programs.DTypes {
		const count = 300
		x := anyInput(r, dtype, 3, 8, 5, 7)
		k := keyOf(op.Scan, op.Identity, op.Check, operands{op.X: x, op.State: nchw(op.Float64, count, 4), op.Index: nchw(op.Float64, count)})
		k.Axis = count
		check(t, dtype.String(), testCase{key: k, prepare: func(f *fixture) {
			f.set(op.X, func(int) float64 { return float64(f.rng.IntN(2)) })
			f.set(op.State, func(int) float64 { return float64(f.rng.IntN(x.Len())) })
		}})
	}
}
