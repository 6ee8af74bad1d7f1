package kernels

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/gpu/kernels/conv"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/testing/programs"
)

// volumeLayers returns each pass of case F3's layers in TF32, and of some of a U-Net's, in channels-last.
func volumeLayers(size []int) []op.Key {
	keys := f3Passes(op.ChannelsLast, size[0], size[1], size[2])
	for i := range keys {
		keys[i].Set(op.TF32, true)
	}
	for _, c := range [][2]int{{1, 16}, {32, 16}} {
		s := convShape{op.BFloat16, op.ChannelsLast, append([]int{1, c[0]}, size...), []int{c[1], c[0], 3, 3, 3}, 1, 1}
		keys = append(keys, withBias(s.key(op.ConvForward), false), s.key(op.ConvData), s.key(op.ConvWeight))
	}
	return keys
}

func TestThinVolumesRunOnTensorCores(t *testing.T) {
	for _, k := range volumeLayers([]int{5, 17, 20}) {
		offer := func(c *conv.Fixed) []jit.Variant {
			if k.Kind == op.ConvWeight {
				return append(c.SweepWeight(), c.TapsWeight()...)
			}
			return append(c.Sweep(), c.Taps()...)
		}
		c := testCase{key: k}
		if k.Has(op.TF32) {
			c = allowTF32(c)
			k.Set(op.TF32, false)
			require.Empty(t, offered(&k, 3, nil, offer), "without the policy")
		}
		checkOffered(t, c, 3, offer)
	}
}

func TestNoThinVolumesWeightGradientMeetsAnUnreadInput(t *testing.T) {
	for _, k := range volumeLayers([]int{5, 17, 20}) {
		if k.Kind != op.ConvWeight {
			continue
		}
		for pad, unread := range map[int]int{1: 21, -1: 0} { // the last column, or the first
			k.Pad[2], k.Operands[op.X] = pad, op.Dense(k.Operands[op.X].DType, op.ChannelsLast, resized(k.Operands[op.X].Dims(), 4, 22+jit.Bit(pad < 0))...)
			c := testCase{key: k, prepare: func(f *fixture) {
				for _, s := range []op.Slot{op.X, op.Y} {
					f.set(s, func(i int) float64 {
						if s == op.X && i%f.key.Operands[s].Shape[4] == unread {
							return math.Inf(1)
						}
						return f.awkward(op.Float16, false)
					})
				}
			}}
			if variants := offered(&k, 3, nil, (*conv.Fixed).Variants); len(variants) > 0 {
				checkVariant(t, fmt.Sprint(convName(&k), pad), c, func(l *Library) jit.Variant { return offered(&c.key, 3, l, (*conv.Fixed).Variants)[0] })
			}
		}
	}
}

func TestConvSpread(t *testing.T) {
	r := seeded(6, 1)
	for i := range 12 {
		stride, filters, channels := oneOf(r, 2, 2, 3), oneOf(r, 8, 16, 24, 64), oneOf(r, 16, 32, 48, 128)
		s := convShape{oneOf(r, halfTypes...), op.ChannelsLast, []int{oneOf(r, 1, 3), filters}, []int{channels, filters}, stride, 0}
		for _, size := range oneOf(r, []int{700}, []int{9, 13}, []int{3, 4, 5}) {
			s.x, s.w = append(s.x, size*stride), append(s.w, stride)
		}
		c := testCase{key: withBias(s.key(op.ConvData), i%3 == 1)}
		if out := &c.key.Operands[op.X]; i%3 == 2 { // a part of a concatenation
			addExtras(r, &c.key)
			*out = part(op.Dense(out.DType, out.Layout(), resized(out.Dims(), 1, 2*filters)...), 1, filters, filters)
			programs.AddEpilogue(r, &c.key, 1+r.IntN(2), false)
			c = decomposed(c)
		}
		checkVariant(t, fmt.Sprint(i), c, func(l *Library) jit.Variant {
			if l.Info.Capability < 80 {
				require.Empty(t, l.Specialized(&c.key))
				return jit.Variant{Name: "spread"}
			}
			return conv.Spread(l.Library, &c.key)[0]
		})
	}
}
