package kernels

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/gpu/kernels/conv"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// withSums gives a convolution its sums. A data gradient gets them as after a residual block: gated, and accumulating.
func withSums(k op.Key) op.Key {
	out := k.Operands[k.Kind.Output()]
	k.Operands[op.Sums] = nchw(op.Float64, 2, out.Shape[1])
	if k.Kind == op.ConvData {
		k.Operands[op.Factor], k.Operands[op.Signs] = out, nchw(op.Uint8, out.Len()/8)
		k.Set(op.Accumulate, true)
	}
	return k
}

func randomSigns(f *fixture) {
	if f.key.Operands[op.Signs].Present() {
		f.set(op.Signs, func(int) float64 { return float64(f.rng.IntN(256)) })
	}
}

// requireSums compares the sums with those of the output as the GPU has stored it, in the form that a norm needs:
// about the factor's mean. It then compares the rest with the CPU.
func requireSums(t *testing.T, got *fixture) {
	k, want := &got.key, newFixture(t, got.testCase)
	lowered, err := got.lower(gpu, k)
	require.NoError(t, err)
	require.True(t, bytes.Equal(got.data, newTestStream(t).execute(want, lowered).data), "a second run gave other bits")
	d := &k.Operands[k.Kind.Output()]
	out, sums := got.values(k.Kind.Output()), got.values(op.Sums)
	factor := out
	if k.Operands[op.Factor].Present() {
		factor = got.values(op.Factor)
	}
	channels, plane := d.Shape[1], d.Len()/(d.Shape[0]*d.Shape[1])
	for c := range channels {
		sum := func(term func(i int) float64) (total float64) {
			for i := range d.Shape[0] * plane {
				total += term((i/plane*channels+c)*plane + i%plane)
			}
			return total
		}
		count := float64(d.Shape[0] * plane)
		mean, centre := sum(func(i int) float64 { return factor[i] })/count, 0.0
		if k.Kind == op.ConvForward {
			centre = mean
		}
		rounding := 32 * op.Roundoff(op.Float32)
		size := sum(func(i int) float64 { return math.Abs(out[i] - centre) })
		require.InDelta(t, sum(func(i int) float64 { return out[i] }), sums[c], rounding*size, "channel %d", c)
		product := func(i int) float64 { return (out[i] - centre) * (factor[i] - mean) }
		centred := sums[channels+c] - mean*sums[c] - centre*(sums[c]-count*mean)
		require.InDelta(t, sum(product), centred, rounding*sum(func(i int) float64 { return math.Abs(product(i)) })+1e-14*math.Abs(sums[channels+c]), "channel %d", c)
	}
	want.onCPU(k)
	want.set(op.Sums, func(i int) float64 { return sums[i] })
	got.requireNear(want)
}

// checkSums checks every variant that a family offers for a convolution with sums, on values far from zero.
func checkSums(t *testing.T, k op.Key, multiprocessors int, offer func(*conv.Fixed) []jit.Variant) {
	k = withSums(k)
	require.Nil(t, k.Verify())
	c := testCase{key: k, verify: requireSums, prepare: func(f *fixture) {
		randomSigns(f)
		if k.Kind == op.ConvData {
			f.set(op.Factor, func(int) float64 { return 100 + f.rng.NormFloat64() })
		} else if k.Operands[op.Bias].Present() {
			f.set(op.Bias, func(c int) float64 { return float64(c%3) * 3000 })
		}
	}}
	checkLowerings(t, c, multiprocessors, offer)
}

// checkLowerings checks every variant that a family offers, or with none the general lowering.
func checkLowerings(t *testing.T, c testCase, multiprocessors int, offer func(*conv.Fixed) []jit.Variant) {
	k := c.key
	if offer == nil {
		c.lower = (*Library).Lower
		check(t, convName(&k), c)
		return
	}
	variants := offered(&k, multiprocessors, nil, offer)
	require.NotEmpty(t, variants, convName(&k))
	for i, v := range variants {
		checkLowering(t, convName(&k)+","+v.Name, c, multiprocessors, offer, i)
	}
}

// checkLowering checks one of those variants.
func checkLowering(t *testing.T, name string, c testCase, multiprocessors int, offer func(*conv.Fixed) []jit.Variant, i int) {
	c.lower = func(l *Library, k *op.Key) (jit.Lowered, error) {
		v := offered(k, multiprocessors, l, offer)[i]
		switch {
		case l.Info.Capability < 80 || l.Info.Capability != 90 && strings.HasPrefix(v.Name, "hopper"):
			return l.Lower(k)
		case k.HasSums():
			return l.withSums(*k, v).Build()
		}
		return v.Build()
	}
	check(t, name, c)
}

func TestConvSums(t *testing.T) {
	for i, l := range [][3]int{{64, 13, 256}, {24, 21, 48}, {128, 9, 8}} { // channels, size and filters
		forward, backward := imageConv(2, l[0], l[1], l[2], 1, 1), imageConv(2, l[2], l[1], l[0], 1, 1)
		forward.dtype, backward.dtype = halfTypes[i%2], halfTypes[(i+1)%2]
		for _, k := range []op.Key{withBias(forward.key(op.ConvForward), false), backward.key(op.ConvData)} {
			checkSums(t, k, 0, nil)
			checkSums(t, k, 1+i%2, (*conv.Fixed).Pointwise)
		}
	}
	checkSums(t, imageConv(1, 8, 5, 8, 3, 1).key(op.ConvForward), 132, (*conv.Fixed).Dot) // which leaves them to a pass
}

func TestHopperSums(t *testing.T) {
	for i, l := range [][4]int{{64, 13, 256, 1}, {24, 21, 96, 1}, {64, 11, 64, 3}} { // channels, size, filters and taps
		forward, backward := imageConv(3, l[0], l[1], l[2], l[3], 1), imageConv(3, l[2], l[1], l[0], l[3], 1)
		forward.dtype, backward.dtype = halfTypes[i%2], halfTypes[(i+1)%2]
		checkSums(t, withBias(forward.key(op.ConvForward), false), 2, (*conv.Fixed).Hopper)
		checkSums(t, backward.key(op.ConvData), 2, (*conv.Fixed).Hopper)
	}
}

// finishing gives a convolution a norm to finish, with that many rows of coefficients.
func finishing(k op.Key, rows int) op.Key {
	in := k.Operands[k.Kind.Input()]
	k.Operands[op.Term], k.Operands[op.Finished] = in, in
	k.Operands[op.Scale], k.Operands[op.Shift] = nchw(op.Float32, rows, in.Shape[1]), nchw(op.Float32, rows, 2*in.Shape[1])
	if k.Kind == op.ConvForward {
		k.Operands[op.FinishedSigns] = nchw(op.Uint8, in.Len()/8)
		k.Set(op.Rectified, true)
	}
	return k
}

// exactNorm gives such a norm operands whose results need no rounding before the last, so that all agree on them.
func exactNorm(f *fixture) {
	randomSigns(f)
	for _, s := range []op.Slot{f.key.Kind.Input(), op.Term, op.Scale, op.Shift} {
		if f.key.FinishesNorm() {
			f.set(s, func(int) float64 { return float64(f.rng.IntN(65)-32) / 16 })
		}
	}
}

func TestConvFinishesANorm(t *testing.T) {
	for i, l := range [][3]int{{256, 13, 64}, {128, 16, 128}, {128, 9, 32}} { // channels, size and filters
		forward, backward := imageConv(2, l[0], l[1], l[2], 1, 1), imageConv(2, l[2], l[1], l[0], 1, 1)
		forward.dtype, backward.dtype = halfTypes[i%2], halfTypes[(i+1)%2]
		for _, k := range []op.Key{finishing(withBias(forward.key(op.ConvForward), false), 1+i%2), finishing(backward.key(op.ConvData), 2)} {
			c := testCase{key: k, prepare: exactNorm}
			if i != 1 {
				c.key, c.verify = withSums(k), requireSums
				c.key.Set(op.Accumulate, i == 2 && k.Kind == op.ConvData)
			}
			if i == 1 {
				c.same = map[op.Slot]op.Slot{op.Finished: k.Kind.Input()}
			}
			require.Nil(t, c.key.Verify())
			checkLowerings(t, c, 0, nil)
			checkLowerings(t, c, 1, (*conv.Fixed).Normed)
		}
	}
}

func TestRandomConvolutionsBesideNorms(t *testing.T) {
	narrowing := convDraw{dtypes: halfTypes, groups: []int{1}, channels: []int{128, 384}, filters: []int{32, 64}, batches: []int{1, 3},
		sizes: [][]int{{3}, {700}, {13, 21}, {3, 5, 9}}, layouts: channelsLast, oneTap: true, plain: true}
	widening, pointwise := narrowing, hopperConv
	widening.channels, widening.filters, pointwise.oneTap = narrowing.filters, narrowing.channels, true
	for seed, family := range []struct {
		offer    func(*conv.Fixed) []jit.Variant
		draws    [2]convDraw // of a forward pass and of a data gradient
		finishes bool
	}{
		{(*conv.Fixed).Pointwise, [2]convDraw{pointwise, pointwise}, false},
		{(*conv.Fixed).Hopper, [2]convDraw{hopperConv, hopperConv}, false},
		{(*conv.Fixed).Normed, [2]convDraw{narrowing, widening}, true},
	} {
		r := seeded(uint64(seed), 7)
		for done := 0; done < 6; {
			c, multiprocessors := family.draws[done%2].draw(r, convKinds[done%2]), oneOf(r, 1, 4, 132)
			accumulates := c.key.Has(op.Accumulate)
			c.key, c.prepare, c.verify = withSums(c.key), exactNorm, requireSums
			c.key.Set(op.Accumulate, accumulates)
			if family.finishes {
				c.key = finishing(c.key, 1+r.IntN(2))
			}
			if n := len(offered(&c.key, multiprocessors, nil, family.offer)); n > 0 && c.key.Verify() == nil {
				checkLowering(t, fmt.Sprint(seed, done), c, multiprocessors, family.offer, r.IntN(n))
				done++
			}
		}
	}
}

func TestConvCheckSeesNormsAndGates(t *testing.T) {
	for _, kind := range convKinds[:2] {
		k := finishing(withSums(imageConv(2, 16, 5, 8, 1, 1).key(kind)), 2)
		k.Set(op.Accumulate, false)
		for _, damaged := range []op.Slot{op.Sums, op.Term, op.Signs, op.FinishedSigns} { // the first does not matter
			if !k.Operands[damaged].Present() {
				continue
			}
			prepare := func(f *fixture) {
				exactNorm(f)
				f.onCPU(&k)
				f.set(damaged, func(int) float64 { return 0 })
			}
			check(t, fmt.Sprint(kind, damaged), testCase{key: sampled(k, 64), prepare: prepare, verify: func(t *testing.T, f *fixture) {
				right := true
				for sample := range slices.Chunk(f.values(op.Index), 4) {
					right = right && math.Abs(sample[1]-sample[2]) <= 0.01*sample[3]
				}
				require.Equal(t, damaged == op.Sums, right)
			}})
		}
	}
}

// A thread's first value is a poor guess of the mean here, and the rest round alike.
func TestSumsOfAPlainBackground(t *testing.T) {
	k := withSums(imageConv(2, 8, 300, 8, 1, 1).key(op.ConvForward))
	k.Set(op.OnlySums, true)
	check(t, "float16", testCase{key: k, verify: requireSums, prepare: func(f *fixture) {
		f.set(op.Y, func(i int) float64 { return []float64{1000.5, 3}[jit.Bit(i%90000 == 89999)] })
	}, lower: func(l *Library, k *op.Key) (jit.Lowered, error) {
		b := l.NewBuilder("few threads")
		b.Library = &jit.Library{Info: l.Info}
		b.Info.Multiprocessors = 1
		lower(b, k)
		b.Library = l.Library
		return b.Finish()
	}})
}

// summedPasses returns the passes of a layer whose sums are given, and a testCase.prepare that gives the true ones.
func summedPasses(x op.Desc) (forward, backward op.Key, prepare func(*fixture)) {
	forward, _ = signedPasses(x)
	_, backward = normPasses(x, op.Identity, false)
	forward.Operands[op.Sums], backward.Operands[op.Sums] = nchw(op.Float64, 2, x.Shape[1]), nchw(op.Float64, 2, x.Shape[1])
	return forward, backward, func(f *fixture) {
		factor, plane := f.values(op.X), x.Len()/(x.Shape[0]*x.Shape[1])
		terms, sums := factor, make([]float64, 2*x.Shape[1])
		if f.key.Has(op.Gradient) {
			terms = f.values(op.DY)
		}
		for i, v := range terms {
			c := i / plane % x.Shape[1]
			sums[c], sums[x.Shape[1]+c] = sums[c]+v, sums[x.Shape[1]+c]+v*factor[i]
		}
		f.set(op.Sums, func(i int) float64 { return sums[i] })
	}
}

func withScaling(k op.Key) op.Key {
	channels := k.Operands[op.X].Shape[1]
	k.Operands[op.Scale], k.Operands[op.Shift] = nchw(op.Float32, channels), nchw(op.Float32, 2*channels)
	return k
}

// TestNormBesideItsNeighbours takes given sums, deferred norms and their readers through the kernels and the checker.
func TestNormBesideItsNeighbours(t *testing.T) {
	for i, shape := range [][]int{{8, 64, 14, 14}, {3, 264, 5, 9}} {
		x := nhwc(halfTypes[i], shape...)
		forward, backward, prepare := summedPasses(x)
		forward.Operands[op.Signs] = op.Desc{}
		backward.Set(op.AccumulateDW|op.AccumulateDB, i == 1)
		deferred := withScaling(normKey(x, op.Training|op.Deferred, op.Identity, op.W, op.Bias, op.Mean, op.InvStd, op.RunningMean, op.RunningVar, op.State))
		both := deferred
		both.Operands[op.Sums] = forward.Operands[op.Sums]
		slopes := backward
		slopes.Set(op.Deferred, true)
		slopes.Operands[op.DX], slopes.Operands[op.Scale], slopes.Operands[op.Shift] = op.Desc{}, nchw(op.Float32, 2, shape[1]), nchw(op.Float32, 2, 2*shape[1])
		for name, k := range map[string]op.Key{"deferred gradient": slopes.WithoutSums(), "deferred gradient with sums": slopes, "forward": forward, "backward": backward, "deferred": deferred, "deferred with sums": both,
			"scaled": withScaling(forward.WithoutSums()), "scaled with sums": withScaling(forward)} {
			require.Nil(t, k.Verify())
			c := testCase{key: k, scalars: normScalars}
			if k.HasSums() {
				c.prepare = prepare
			}
			check(t, fmt.Sprint(shape, name), c)
			if i > 0 {
				continue
			}
			c.key, c.lower = checkOf(k), inOrder(k, checkOf(k))
			if k.Has(op.Gradient) && !k.HasSums() { // the check then finds the statistics itself
				statistics := withScaling(normKey(x, op.Training|op.Deferred, op.Identity, op.Mean, op.InvStd))
				c.lower = inOrder(statistics, k, checkOf(k))
			}
			c.verify = func(t *testing.T, f *fixture) {
				judged := f.key
				judged.Operands[op.Y], judged.Operands[op.DX] = x, x
				for s, worst := range worstErrors(&judged, f.values(op.Index)) {
					require.Less(t, worst, 1.0, "operand %d", s)
				}
			}
			check(t, name+" checked", c)
		}
	}
}

func TestPoolWithMarks(t *testing.T) {
	for i, x := range []op.Desc{nhwc(op.BFloat16, 2, 64, 13, 18), nhwc(op.Float16, 3, 8, 8, 7), nchw(op.Float32, 2, 3, 9, 10)} {
		y := op.Dense(x.DType, x.Layout(), x.Shape[0], x.Shape[1], (x.Shape[2]+1)/2, (x.Shape[3]+1)/2)
		marks := y.Like(op.Uint8, x.Layout())
		forward := keyOf(op.Pool, op.Max, 0, operands{op.X: x, op.Y: y, op.Index: marks})
		forward.Kernel, forward.Stride, forward.Pad, forward.PadEnd = [3]int{1, 3, 3}, [3]int{1, 2, 2}, [3]int{0, 1, 1}, [3]int{0, 1, 1}
		backward := keyOf(op.Pool, op.Max, op.Gradient, operands{op.DX: x, op.DY: y, op.Index: marks})
		backward.Window = forward.Window
		if x.HasHalfVectors() {
			forward = withScaling(forward)
			forward.Set(op.Rectified, i == 0)
		}
		require.Nil(t, forward.Verify())
		check(t, fmt.Sprint(i, " forward"), testCase{key: forward, prepare: plant(op.X, 50, math.NaN(), math.Inf(1), math.Inf(-1), 1)})
		check(t, fmt.Sprint(i, " backward"), testCase{key: withOperandsOf(backward, forward), lower: inOrder(backward),
			prepare: func(f *fixture) {
				for _, s := range []op.Slot{op.X, op.Scale, op.Shift} {
					if forward.Operands[s].Present() {
						f.set(s, func(int) float64 { return f.rng.NormFloat64() })
					}
				}
				f.onCPU(&forward)
			},
			verify: func(t *testing.T, got *fixture) {
				want := newFixture(t, got.testCase)
				want.onCPU(&backward)
				got.requireNear(want)
			}})
	}
}
