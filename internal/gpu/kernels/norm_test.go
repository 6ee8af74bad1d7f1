package kernels

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

var normScalars = [6]float64{1e-5, 0.1}

// normKey returns a batch norm of x with some further operands, in x's layout and the usual dtypes.
func normKey(x op.Desc, flags op.Flag, fn op.Fn, slots ...op.Slot) op.Key {
	k := op.Key{Kind: op.BatchNorm, Flags: flags, Fn: fn}
	k.Operands[op.X] = x
	for _, s := range slots {
		switch s {
		case op.Y, op.Residual, op.DX, op.DY, op.DResidual:
			k.Operands[s] = x
		case op.Signs:
			k.Operands[s] = op.Dense(op.Uint8, op.ChannelsFirst, x.Len()/8)
		case op.State:
			k.Operands[s] = op.Dense(op.Int64, op.ChannelsFirst, 1)
		default:
			k.Operands[s] = op.Dense(op.Accumulator(x.DType), op.ChannelsFirst, x.Shape[1])
		}
	}
	return k
}

// normPasses returns the two passes of a layer in training.
func normPasses(x op.Desc, fn op.Fn, residual bool) (forward, backward op.Key) {
	forward = normKey(x, op.Training, fn, op.Y, op.W, op.Bias, op.Mean, op.InvStd, op.RunningMean, op.RunningVar, op.State)
	backward = normKey(x, op.Training|op.Gradient, fn, op.DY, op.DX, op.W, op.Bias, op.DW, op.DBias, op.Mean, op.InvStd)
	if residual {
		forward.Operands[op.Residual], backward.Operands[op.DResidual], backward.Operands[op.Y] = x, x, x
	}
	return forward, backward
}

func asGroupNorm(k op.Key, groups int) op.Key {
	x := &k.Operands[op.X]
	k.Kind, k.Groups, k.Fn, k.Flags = op.GroupNorm, groups, op.Identity, k.Flags&^(op.Training|op.Cumulative)
	for _, s := range []op.Slot{op.Residual, op.DResidual, op.RunningMean, op.RunningVar, op.State} {
		k.Operands[s] = op.Desc{}
	}
	for _, s := range []op.Slot{op.Mean, op.InvStd} {
		if k.Operands[s].Present() {
			k.Operands[s] = op.Dense(op.Accumulator(x.DType), op.ChannelsFirst, x.Shape[0], groups)
		}
	}
	return k
}

// TestNormShapes takes each way of tiling through both passes.
func TestNormShapes(t *testing.T) {
	for _, shape := range [][]int{
		{4, 1}, {40000, 1}, {40001, 1}, {5000, 3}, {37, 1000}, {8, 64, 14, 14}, {3, 72, 5, 9}, {33, 24, 7, 7}, {64, 6, 2},
		{5, 2, 100, 120}, {2, 6, 11, 13, 9}, {3, 300, 8}, {1, 8, 640}, {0, 4, 3}, {3, 4, 0},
	} {
		for _, layout := range []op.Layout{op.ChannelsFirst, op.ChannelsLast}[:min(len(shape)-1, 2)] {
			for _, dtype := range []op.DType{op.Float32, op.BFloat16} {
				forward, backward := normPasses(op.Dense(dtype, layout, shape...), op.ReLU, false)
				for pass, k := range map[string]op.Key{"forward": forward, "backward": backward} {
					name := fmt.Sprint(shape, layout, dtype, pass)
					check(t, "batch "+name, testCase{key: k, scalars: normScalars})
					if len(shape) > 2 && dtype == op.Float32 {
						check(t, "group "+name, testCase{key: asGroupNorm(k, 2), scalars: normScalars})
					}
				}
			}
		}
	}
}

// TestNormRandomForms draws flags, optional operands, dtypes, layouts, offsets and aliases.
func TestNormRandomForms(t *testing.T) {
	for i := range 64 {
		check(t, fmt.Sprint(i), randomNorm(seeded(uint64(i), 4), floatList[i%4], i/4%2 == 1, i >= 48))
	}
}

func randomNorm(rng *rand.Rand, dtype op.DType, gradient, grouped bool) testCase {
	oneIn := func(n int) bool { return rng.IntN(n) == 0 }
	groups := 1 + rng.IntN(4)
	shape := []int{8 + rng.IntN(32), groups * (1 + rng.IntN(3)) << rng.IntN(3)}
	for range max(rng.IntN(4), jit.Bit(grouped)) {
		shape = append(shape, 2+rng.IntN(7))
	}
	flags, fn := op.Training, []op.Fn{op.Identity, op.ReLU}[rng.IntN(2)]
	required, optional := []op.Slot{op.Y}, []op.Slot{op.W, op.Bias, op.Residual}
	if gradient {
		required, optional = []op.Slot{op.DY}, []op.Slot{op.W, op.Bias, op.DX, op.DW, op.DBias}
		if oneIn(2) {
			optional = append(optional, op.Y, op.DResidual)
		}
	}
	switch {
	case !grouped && oneIn(3):
		flags, required = 0, append(required, op.RunningMean, op.RunningVar)
	case gradient:
		required = append(required, op.Mean, op.InvStd)
	default:
		optional = append(optional, op.Mean, op.InvStd, op.RunningMean, op.RunningVar, op.State)
	}
	for _, s := range optional {
		if !oneIn(4) {
			required = append(required, s)
		}
	}
	k := normKey(op.Dense(dtype, op.Layout(rng.IntN(2)), shape...), flags, fn, required...)
	k.Set(op.Gradient, gradient)
	k.Set(op.Cumulative, k.Operands[op.State].Present() && oneIn(2))
	for _, f := range []op.Flag{op.Accumulate, op.AccumulateDW, op.AccumulateDB} {
		k.Set(f, gradient && oneIn(2) && (f != op.Accumulate || !grouped))
	}
	mixed, unaligned, narrow := oneIn(3), oneIn(4), oneIn(3)
	for s := range op.Slots {
		d := &k.Operands[s]
		if d.Rank > 1 && mixed {
			*d = d.Like(dtype, op.Layout(rng.IntN(2)))
		}
		if d.Rank == 1 && d.DType.IsFloat() && s != op.Mean && s != op.InvStd && narrow && oneIn(2) {
			d.DType = dtype
		}
		if d.Present() && unaligned && oneIn(2) {
			d.Align = uint8(min(d.DType.Size()<<rng.IntN(2), op.MaxAlign))
		}
	}
	if grouped {
		k = asGroupNorm(k, groups)
	}
	c := testCase{key: k, scalars: normScalars}
	alias := [][2]op.Slot{{op.Y, op.X}, {op.Y, op.Residual}, {op.DX, op.DY}, {op.DResidual, op.DY}}[2*jit.Bit(gradient)+rng.IntN(2)]
	if out, in := alias[0], alias[1]; k.Operands[out].Present() && k.Operands[in].Present() && oneIn(2) {
		c.key.Operands[out], c.same = k.Operands[in], map[op.Slot]op.Slot{out: in}
	}
	return c
}

// signedPasses returns the passes of a layer that saves Signs.
func signedPasses(x op.Desc) (forward, backward op.Key) {
	forward, backward = normPasses(x, op.ReLU, true)
	signs := normKey(x, 0, 0, op.Signs).Operands[op.Signs]
	forward.Operands[op.Signs], backward.Operands[op.Signs], backward.Operands[op.Y] = signs, signs, op.Desc{}
	return forward, backward
}

func TestNormSigns(t *testing.T) {
	for i, shape := range [][]int{{3, 8}, {8, 64, 14, 14}, {3, 264, 5, 9}} {
		x := op.Dense(halfTypes[i%2], op.ChannelsLast, shape...)
		forward, backward := signedPasses(x)
		require.True(t, forward.CanSaveSigns())
		check(t, fmt.Sprint(shape, " forward"), testCase{key: forward, scalars: normScalars, verify: func(t *testing.T, f *fixture) {
			signs, y := f.values(op.Signs), f.regions[op.Y]
			for i, v := range f.read(region{Desc: op.Dense(y.DType, op.ChannelsFirst, y.Len()), start: y.start}) {
				require.Equal(t, v > 0, int(signs[i/8])>>(i%8)&1 == 1, "element %d", i)
			}
		}})
		transposed, unaligned, plain := backward, backward, backward
		transposed.Operands[op.DY], unaligned.Operands[op.DY].Align, plain.Operands[op.DResidual] = x.Like(x.DType, op.ChannelsFirst), 4, op.Desc{}
		for name, k := range map[string]op.Key{"backward": backward, "transposed": transposed, "unaligned": unaligned, "no residual": plain} {
			check(t, fmt.Sprint(shape, " ", name), testCase{key: k, scalars: normScalars,
				prepare: func(f *fixture) { f.set(op.Signs, func(int) float64 { return float64(f.rng.IntN(256)) }) }})
		}
	}
}

func TestCaseC1HugeBatchInference(t *testing.T) {
	k := normKey(op.Dense(op.Float32, op.ChannelsFirst, 65536, 1, 1, 1), 0, op.Identity, op.Y, op.W, op.Bias, op.RunningMean, op.RunningVar)
	check(t, "float32", testCase{key: k, scalars: normScalars})
}

// TestNormVarianceFarFromZero includes a first value that is a poor guess of the mean.
func TestNormVarianceFarFromZero(t *testing.T) {
	for _, dtype := range []op.DType{op.Float32, op.Float64} {
		for _, layout := range []op.Layout{op.ChannelsFirst, op.ChannelsLast} {
			for _, first := range []float64{10000, 0} {
				k, _ := normPasses(op.Dense(dtype, layout, 4, 4, 128, 128), op.ReLU, false)
				check(t, fmt.Sprint(dtype, layout, first), testCase{key: k, scalars: normScalars,
					prepare: func(f *fixture) {
						f.set(op.X, func(i int) float64 { return []float64{10000 + f.rng.NormFloat64(), first}[jit.Bit(i == 0)] })
					},
					verify: func(t *testing.T, got *fixture) {
						want := got.clone()
						want.onCPU(&k)
						for _, s := range []op.Slot{op.Mean, op.InvStd} {
							require.InEpsilonSlice(t, want.values(s), got.values(s), max(16*op.Roundoff(dtype), 1e-10))
						}
					}})
			}
		}
	}
}

func TestNormKeepsRunningStatisticsFinite(t *testing.T) {
	k, _ := normPasses(op.Dense(op.Float16, op.ChannelsFirst, 4, 3, 8), op.Identity, false)
	k.Operands[op.RunningVar].DType = op.Float16
	check(t, "the variance of one channel overflows", testCase{key: k, scalars: normScalars, prepare: func(f *fixture) {
		f.set(op.X, func(i int) float64 { return f.rng.NormFloat64() * []float64{1, 5000, 1}[i/8%3] })
	}})
}

// checkOf returns the check of k on four channels.
func checkOf(k op.Key) op.Key {
	k.Flags, k.Axis = k.Flags|op.Check, 4*op.SamplesPerChannel
	k.Operands[op.Index] = op.Dense(op.Float64, op.ChannelsFirst, k.Axis, 4)
	return k
}

// worstErrors returns, for each output that k checks, the largest error of its samples as a multiple of the allowance.
func worstErrors(k *op.Key, samples []float64) map[op.Slot]float64 {
	outputs := []op.Slot{op.Mean, op.InvStd, op.Y}
	if k.Has(op.Gradient) {
		outputs = []op.Slot{op.DW, op.DBias, op.DX}
	}
	worst := map[op.Slot]float64{}
	for i := range k.Axis {
		s := outputs[min(i%op.SamplesPerChannel, 2)]
		if dtype, got, want, scale := k.Operands[s].DType, samples[4*i+1], samples[4*i+2], samples[4*i+3]; dtype != 0 {
			worst[s] = max(worst[s], math.Abs(got-want)/(8*op.Roundoff(dtype)+64*op.Roundoff(op.Accumulator(dtype)))/scale)
		}
	}
	return worst
}

// inOrder lowers several operations on the same operands as one.
func inOrder(keys ...op.Key) func(*Library, *op.Key) (jit.Lowered, error) {
	return func(l *Library, _ *op.Key) (jit.Lowered, error) {
		b := l.NewBuilder("several")
		for _, k := range keys {
			lower(b, &k)
		}
		return b.Finish()
	}
}

// withOperandsOf returns k with the operands that only other has.
func withOperandsOf(k, other op.Key) op.Key {
	for s, d := range other.Operands {
		if d.Present() {
			k.Operands[s] = d
		}
	}
	return k
}

func TestBatchNormCheck(t *testing.T) {
	for i, dtype := range floatList {
		mean := math.Min(10000, 0.01/op.Roundoff(dtype))
		for j, form := range []string{"relu", "residual", "frozen"} {
			x := op.Dense(dtype, op.Layout((i+j)%2), 6, 8, 32, 24)
			forward, backward := normPasses(x, op.ReLU, form == "residual")
			if form == "frozen" {
				forward = normKey(x, 0, op.ReLU, op.Y, op.W, op.Bias, op.RunningMean, op.RunningVar)
				backward = normKey(x, op.Gradient, op.ReLU, op.DY, op.DX, op.W, op.Bias, op.DW, op.DBias, op.RunningMean, op.RunningVar)
			}
			far := func(f *fixture) {
				f.set(op.X, func(int) float64 { return mean + f.rng.NormFloat64() })
				f.set(op.RunningMean, func(int) float64 { return mean })
			}
			for pass, k := range map[string]op.Key{"forward": checkOf(forward), "backward": checkOf(backward)} {
				name, all := fmt.Sprint(dtype, " ", form, " ", pass), withOperandsOf(withOperandsOf(k, forward), backward)
				check(t, name+" right", testCase{key: all, scalars: normScalars, prepare: far, lower: inOrder(forward, backward, k),
					verify: func(t *testing.T, f *fixture) {
						samples := f.values(op.Index)
						for s, worst := range worstErrors(&k, samples) {
							require.Less(t, worst, 1.0, "operand %d", s)
						}
						f.onCPU(&k)
						for i, want := range f.values(op.Index) {
							if i%4 < 2 { // the position and the value there
								require.InDelta(t, want, samples[i], 0, "word %d", i)
							}
						}
					}})
				check(t, name+" wrong", testCase{key: all, scalars: normScalars, lower: inOrder(k),
					prepare: func(f *fixture) {
						unbiased := forward
						unbiased.Operands[op.Bias] = op.Desc{}
						far(f)
						f.onCPU(&forward)
						f.onCPU(&backward)
						halved := []op.Slot{op.DX, op.DW, op.DBias}
						if pass == "forward" {
							f.onCPU(&unbiased)
							halved = []op.Slot{op.Mean, op.InvStd}
						}
						for _, s := range halved {
							if values := f.values(s); k.Operands[s].Present() {
								f.set(s, func(i int) float64 { return values[i] / 2 })
							}
						}
					},
					verify: func(t *testing.T, f *fixture) {
						for s, worst := range worstErrors(&k, f.values(op.Index)) {
							require.Greater(t, worst, 10.0, "operand %d", s)
						}
					}})
			}
		}
	}
}

func TestBatchNormCheckReadsSigns(t *testing.T) {
	forward, backward := signedPasses(op.Dense(op.BFloat16, op.ChannelsLast, 6, 8, 32, 24))
	for pass, k := range map[string]op.Key{"forward": checkOf(forward), "backward": checkOf(backward)} {
		for _, flipped := range []bool{false, true} {
			check(t, fmt.Sprint(pass, flipped), testCase{key: withOperandsOf(withOperandsOf(k, forward), backward), scalars: normScalars, lower: inOrder(k),
				prepare: func(f *fixture) {
					f.onCPU(&forward)
					f.onCPU(&backward)
					signs := f.values(op.Signs)
					f.set(op.Signs, func(i int) float64 { return float64(int(signs[i]) ^ 255*jit.Bit(flipped)) })
				},
				verify: func(t *testing.T, f *fixture) {
					worst := worstErrors(&k, f.values(op.Index))
					require.Equal(t, !flipped, max(worst[op.Y], worst[op.DX]) < 1, "%v", worst)
				}})
		}
	}
}

// TestBatchNormCheckAtTheCorner puts a third of the values within rounding of the ReLU's corner.
func TestBatchNormCheckAtTheCorner(t *testing.T) {
	x := op.Dense(op.Float32, op.ChannelsLast, 300, 4)
	_, backward := normPasses(x, op.ReLU, false)
	statistics := normKey(x, op.Training, op.ReLU, op.Y, op.W, op.Mean, op.InvStd)
	k := checkOf(backward)
	check(t, "float32", testCase{key: withOperandsOf(k, statistics), scalars: normScalars, lower: inOrder(backward, k),
		prepare: func(f *fixture) {
			f.set(op.X, func(i int) float64 { return []float64{0.7, f.rng.NormFloat64()}[min(i/4%3, 1)] })
			f.onCPU(&statistics)
			corner, w, mean, invStd := f.values(op.X)[0], f.values(op.W), f.values(op.Mean), f.values(op.InvStd)
			f.set(op.Bias, func(c int) float64 { return (mean[c] - corner) * invStd[c] * w[c] })
		},
		verify: func(t *testing.T, f *fixture) {
			for s, worst := range worstErrors(&k, f.values(op.Index)) {
				require.Less(t, worst, 1.0, "operand %d", s)
			}
		}})
}
