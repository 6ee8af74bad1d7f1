package kernels

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/testing/programs"
)

var convKinds = []op.Kind{op.ConvForward, op.ConvData, op.ConvWeight}

// convShape is a convolution with one stride and padding for all axes.
type convShape struct {
	dtype       op.DType
	layout      op.Layout
	x, w        []int
	stride, pad int
}

func (s convShape) key(kind op.Kind) op.Key {
	k := op.Key{Kind: kind, Window: op.Unit, Groups: s.x[1] / s.w[1]}
	y := []int{s.x[0], s.w[0]}
	for i, size := range s.x[2:] {
		axis := i + 5 - len(s.x)
		k.Kernel[axis], k.Stride[axis], k.Pad[axis], k.PadEnd[axis] = s.w[2+i], s.stride, s.pad, s.pad
		y = append(y, (size+2*s.pad-s.w[2+i])/s.stride+1)
	}
	for slot, shape := range map[op.Slot][]int{op.X: s.x, op.W: s.w, op.Y: y} {
		k.Operands[slot] = op.Dense(s.dtype, s.layout, shape...)
	}
	return k
}

// withBias adds a bias, and with fused a residual and ReLU too.
func withBias(k op.Key, fused bool) op.Key {
	out := k.Operands[k.Kind.Output()]
	k.Operands[op.Bias] = op.Dense(out.DType, op.ChannelsFirst, out.Shape[1])
	if fused {
		k.Operands[op.Residual], k.Fn = out, op.ReLU
	}
	return k
}

// convDraw bounds the random convolutions of a test.
type convDraw struct {
	dtypes                    []op.DType
	groups, channels, filters []int // the last two for each group
	batches                   []int
	sizes                     [][]int // of Y's spatial axes
	layouts                   []op.Layout
	unaligned, oneTap         bool
	plain                     bool // with no stride or dilation, mostly three taps, and TF32
}

func oneOf[T any](r *rand.Rand, values ...T) T { return values[r.IntN(len(values))] }

// draw returns a convolution with random geometry and extras, whose sizes need not agree with its padding.
func (d *convDraw) draw(r *rand.Rand, kind op.Kind) testCase {
	k := op.Key{Kind: kind, Window: op.Unit, Groups: oneOf(r, d.groups...)}
	dtype, n, c, filters := oneOf(r, d.dtypes...), oneOf(r, d.batches...), oneOf(r, d.channels...), oneOf(r, d.filters...)
	sizes := oneOf(r, d.sizes...)
	x, w, y := []int{n, c * k.Groups}, []int{filters * k.Groups, c}, append([]int{n, filters * k.Groups}, sizes...)
	for i, size := range sizes {
		axis := i + 3 - len(sizes)
		taps, stride, dilation, pad := oneOf(r, 1, 2, 3, 3, 5), oneOf(r, 1, 1, 1, 2, 3), oneOf(r, 1, 1, 2), oneOf(r, 0, 1, 1, 2, 6)
		if d.oneTap {
			taps = 1
		}
		if d.plain {
			taps, stride, dilation = min(taps, 3), 1, 1
		}
		k.Kernel[axis], k.Stride[axis], k.Dilation[axis], k.Pad[axis], k.PadEnd[axis] = taps, stride, dilation, pad, pad
		x = append(x, max((size-1)*stride+(taps-1)*dilation+1-2*pad+oneOf(r, 0, 0, 0, -2, 1, 4), 2))
		w = append(w, taps)
	}
	describe := func(s op.Slot, shape ...int) {
		k.Operands[s] = op.Dense(dtype, oneOf(r, d.layouts...), shape...)
		if d.unaligned && r.IntN(3) == 0 {
			k.Operands[s].Align = uint8(max(dtype.Size(), oneOf(r, 2, 4, 8)))
		}
	}
	describe(op.X, x...)
	describe(op.W, w...)
	describe(op.Y, y...)
	out := k.Operands[kind.Output()]
	if kind != op.ConvWeight && r.IntN(2) == 0 {
		describe(op.Bias, out.Shape[1])
	}
	var same map[op.Slot]op.Slot
	switch extra := r.IntN(4); {
	case extra == 0:
		k.Set(op.Accumulate, true)
	case kind == op.ConvWeight:
	case extra == 1:
		describe(op.Residual, out.Dims()...)
	case extra == 2:
		k.Operands[op.Residual], same = out, map[op.Slot]op.Slot{kind.Output(): op.Residual}
	}
	if kind != op.ConvWeight && !k.Has(op.Accumulate) {
		k.Fn = oneOf(r, op.Identity, op.ReLU)
	}
	if d.plain && dtype == op.Float32 {
		return allowTF32(testCase{key: k, same: same})
	}
	return testCase{key: k, same: same}
}

// allowTF32 gives a case the float32 values just below those of TF32, so rounding costs no accuracy and truncating would show.
func allowTF32(c testCase) testCase {
	c.key.Set(op.TF32, true)
	c.prepare = func(f *fixture) {
		for _, s := range []op.Slot{op.X, op.W, op.Y} {
			if values := f.values(s); s != f.key.Kind.Output() {
				f.set(s, func(i int) float64 {
					return float64(math.Float32frombits(math.Float32bits(float32(values[i]))&^0x1fff - 1))
				})
			}
		}
	}
	return c
}

var (
	bothLayouts = []op.Layout{op.ChannelsFirst, op.ChannelsLast}
	anyConv     = convDraw{
		dtypes: floatList, groups: []int{1, 1, 2, 3}, channels: []int{1, 2, 5}, filters: []int{1, 3, 4}, batches: []int{1, 2, 3},
		sizes: [][]int{{1}, {45}, {1100}, {1, 1}, {9, 14}, {3, 1, 4}, {4, 5, 6}}, layouts: bothLayouts, unaligned: true,
	}
)

func TestConvDirect(t *testing.T) {
	r := seeded(1, 1)
	for i := range 240 {
		check(t, fmt.Sprint(i), anyConv.draw(r, convKinds[i%3]))
	}
}

func TestConvDirectEmpty(t *testing.T) {
	for name, shapes := range map[string][3][]int{
		"batch":    {{0, 5, 6, 8}, {3, 5, 5, 6}, {0, 3, 2, 3}},
		"channels": {{2, 0, 6}, {3, 0, 3}, {2, 3, 4}},
		"filters":  {{2, 3, 6}, {0, 3, 3}, {2, 0, 4}},
		"input":    {{2, 3, 0}, {4, 3, 3}, {2, 4, 2}},
		"output":   {{2, 3, 2}, {4, 3, 3}, {2, 4, 0}},
	} {
		for _, kind := range convKinds {
			k := op.Key{Kind: kind, Window: op.Unit, Groups: 1}
			for i, s := range []op.Slot{op.X, op.W, op.Y} {
				k.Operands[s] = op.Dense(op.Float32, op.ChannelsFirst, shapes[i]...)
			}
			copy(k.Kernel[5-len(shapes[1]):], shapes[1][2:])
			if kind != op.ConvWeight {
				k = withBias(k, false)
			}
			check(t, fmt.Sprint(name, kind), testCase{key: k})
		}
	}
}

// sampled returns the check of a convolution.
func sampled(k op.Key, samples int) op.Key {
	k.Set(op.Check, true)
	k.Axis, k.Operands[op.Index] = samples, op.Dense(op.Float64, op.ChannelsFirst, samples, 4)
	return k
}

func TestConvCheck(t *testing.T) {
	r := seeded(2, 1)
	for i := range 60 {
		k := anyConv.draw(r, convKinds[i%3]).key
		if k.Has(op.Accumulate) {
			k.Operands[op.Residual] = k.Operands[k.Kind.Output()]
		}
		check(t, fmt.Sprint(i), testCase{key: sampled(k, oneOf(r, 7, 48)), verify: verifyConvSamples})
	}
}

// verifyConvSamples compares samples with the CPU's convolution in float64, of the operands and of their squares.
func verifyConvSamples(t *testing.T, f *fixture) {
	out := f.key.Kind.Output()
	recompute := func(fn op.Fn, power float64) []float64 {
		c := testCase{key: f.key}
		c.key.Set(op.Check, false)
		c.key.Fn, c.key.Operands[op.Index] = fn, op.Desc{}
		for s, d := range c.key.Operands {
			if d.Present() {
				c.key.Operands[s] = d.Like(op.Float64, op.ChannelsFirst)
			}
		}
		exact := newFixture(t, &c)
		for s := range op.Slots {
			if c.key.Operands[s].Present() {
				values := f.values(s)
				exact.set(s, func(i int) float64 { return math.Pow(values[i], power) })
			}
		}
		if c.key.Has(op.Accumulate) {
			old := exact.values(op.Residual)
			exact.set(out, func(i int) float64 { return old[i] })
		}
		exact.onCPU(&c.key)
		return exact.values(out)
	}
	got, want, squares, samples := f.values(out), recompute(f.key.Fn, 1), recompute(op.Identity, 2), f.values(op.Index)
	for i := range f.key.Axis {
		at := op.SamplePosition(i, f.key.Axis, len(got), f.call(&f.key, 0).Seed)
		require.InDeltaSlice(t, []float64{float64(at), got[at], want[at], math.Sqrt(squares[at])}, samples[4*i:4*i+4], 1e-10, "sample %d", i)
	}
}

func TestConvChannelwise(t *testing.T) {
	r, depthwise := seeded(3, 1), anyConv
	depthwise.dtypes, depthwise.groups, depthwise.channels = []op.DType{op.Float16, op.Float32}, []int{2, 7, 40}, []int{1}
	for i := range 24 {
		check(t, fmt.Sprint(i), depthwise.draw(r, op.ConvForward))
	}
}

func TestConvImage(t *testing.T) {
	r, ampere := seeded(4, 1), card{sm: 80, shared: 163 << 10}.library(1)
	images := convDraw{
		dtypes: []op.DType{op.Float16, op.BFloat16}, groups: []int{1}, channels: []int{1, 3, 3, 4}, filters: []int{8, 40, 64, 72},
		batches: []int{1, 3}, sizes: [][]int{{1, 1}, {9, 14}, {16, 32}, {21, 35}}, layouts: bothLayouts, unaligned: true,
	}
	for taken := 0; taken < 24; {
		c := images.draw(r, op.ConvForward)
		if !ampere.BeatsHeuristics(&c.key) {
			continue
		}
		if out := &c.key.Operands[op.Y]; taken%4 == 0 { // with an epilogue, as a part of a concatenation
			addExtras(r, &c.key)
			*out = part(op.Dense(out.DType, op.ChannelsLast, resized(out.Dims(), 1, out.Shape[1]+8)...), 1, 8, out.Shape[1])
			programs.AddEpilogue(r, &c.key, 1+r.IntN(4), false)
			c = decomposed(c)
		}
		check(t, fmt.Sprint(taken), c)
		taken++
	}
	stem := convShape{op.Float16, op.ChannelsLast, []int{7, 3, 224, 224}, []int{64, 3, 7, 7}, 2, 3} // each block has several tiles
	check(t, "stem", testCase{key: withBias(stem.key(op.ConvForward), false)})
}
