package kernels

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/safednn/safednn/internal/gpu/kernels/conv"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/testing/programs"
)

func TestEpilogueInsideAConvolution(t *testing.T) {
	for seed, family := range convFamilies {
		r := seeded(uint64(seed), 4)
		for done := 0; done < 6 && family.kinds[0] != op.ConvWeight; {
			c, multiprocessors := family.draw(r, family.kinds[done%len(family.kinds)]), oneOf(r, 1, 4, 132)
			if !c.key.TakesEpilogue() {
				continue
			}
			addExtras(r, &c.key)
			if out := &c.key.Operands[c.key.Kind.Output()]; c.same == nil && r.IntN(2) == 0 { // a part of a concatenation
				*out = part(op.Dense(out.DType, out.Layout(), resized(out.Dims(), 1, out.Shape[1]+oneOf(r, 8, 8, 10))...), 1, 8, out.Shape[1])
			} else if done%2 == 0 {
				c.key.Operands[op.Own] = *out
				if c.same != nil {
					c.same = map[op.Slot]op.Slot{op.Own: op.Residual}
				}
			}
			programs.AddEpilogue(r, &c.key, 1+r.IntN(4), false)
			if n := len(offered(&c.key, multiprocessors, nil, family.offer)); n > 0 {
				i := r.IntN(n)
				checkVariant(t, fmt.Sprint(family.name, done), decomposed(c), func(l *Library) jit.Variant { return offered(&c.key, multiprocessors, l, family.offer)[i] })
				done++
			}
		}
	}
}

func TestEpilogueInsideANorm(t *testing.T) {
	r := seeded(10, 1)
	for i := range 18 {
		x := op.Dense(floatList[i/3%4], op.Layout(r.IntN(2)), 3, oneOf(r, 6, 32), 9, oneOf(r, 7, 8))
		k := normKey(x, 0, op.Identity, op.Y, op.W, op.Bias, op.RunningMean, op.RunningVar)
		k.Operands[op.Y] = oneOf(r, x, x, x, x.Like(x.DType, 1-x.Layout()))
		switch i % 3 {
		case 1:
			k = asGroupNorm(k, 2)
		case 2:
			k = keyOf(op.LayerNorm, 0, op.OneAxis, operands{op.X: x, op.Y: oneOf(r, x, x, anyView(r, x.DType, x.Dims()...))})
			k.Axis = 1
		}
		// The choice has no rounding of its own, so the usual tolerance holds.
		k.Operands[op.Extra], k.Operands[op.Extra+1] = oneOf(r, x, perChannel(x)), anyInput(r, op.Float32, x.Dims()...)
		k.Epilogue = op.NewEpilogue(x.DType, op.Step{Fn: op.Maximum, In: [3]op.Source{op.Head, op.FromSlot(op.Extra)}, DType: x.DType},
			op.Step{Fn: op.Minimum, In: [3]op.Source{op.FromStep(0), op.FromSlot(op.Extra + 1)}, DType: x.DType})
		require.Nil(t, k.Verify())
		check(t, fmt.Sprint(i), testCase{key: k, scalars: normScalars, lower: widthFor(i)})
	}
}

// convNeXtLayers returns ConvNeXt-T's depthwise layers, and the linear ones after them, with a function as the epilogue.
func convNeXtLayers(batch, shrink int, fn op.Fn) (keys []op.Key) {
	for stage := range 4 {
		channels, size := 96<<stage, max(56>>stage/shrink, 7)
		depthwise := convShape{op.Float16, op.ChannelsLast, []int{batch, channels, size, size}, []int{channels, 1, 7, 7}, 1, 3}
		linear := linearConv(op.Float16, batch*size*size, channels, 4*channels/shrink)
		linear.Epilogue = op.NewEpilogue(op.Float16, op.Step{Fn: fn, In: [3]op.Source{op.Head}, DType: op.Float16})
		keys = append(keys, withBias(depthwise.key(op.ConvForward), false), linear)
	}
	return keys
}

func TestConvVariantsOfConvNeXt(t *testing.T) {
	for _, k := range convNeXtLayers(3, 4, op.Abs) {
		for _, multiprocessors := range []int{1, 132} {
			c := testCase{key: k}
			if k.Epilogue.Present() {
				c = decomposed(c)
			}
			checkOffered(t, c, multiprocessors, (*conv.Fixed).Variants)
		}
	}
	checkOffered(t, testCase{key: withBias(convShape{op.Float16, op.ChannelsLast, []int{2, 3, 96, 96}, []int{96, 3, 4, 4}, 4, 0}.key(op.ConvForward), false)},
		1, func(c *conv.Fixed) []jit.Variant { return append(c.PackedStem(), c.Stem()...) })
}

// BenchmarkConvTiles is BenchmarkConvVariants for every tile of the depthwise and matrix kernels, also those that
// the tuner is not offered.
func BenchmarkConvTiles(b *testing.B) {
	s := newTestStream(b)
	keys := append(convNeXtLayers(1, 1, op.GELU), convNeXtLayers(32, 1, op.GELU)...)
	for _, l := range [][4]int{{96, 112, 3, 2}, {144, 56, 3, 1}, {240, 28, 5, 1}, {672, 14, 5, 2}} { // EfficientNet-B0
		shape := convShape{op.Float16, op.ChannelsLast, []int{32, l[0], l[1], l[1]}, []int{l[0], 1, l[2], l[2]}, l[3], l[2] / 2}
		keys = append(keys, withBias(shape.key(op.ConvForward), false))
	}
	tiles := func(k *op.Key) []jit.Variant {
		c := conv.NewFixed(gpu.Library, k)
		return slices.Concat(c.Depthwise(), c.MMA(), c.Pointwise(), c.Gemm())
	}
	var compiling errgroup.Group
	largest := 0
	for _, k := range keys {
		largest = max(largest, k.Operands[op.X].Bytes(), k.Operands[op.Y].Bytes())
		for _, v := range tiles(&k) {
			compiling.Go(func() error {
				_, err := v.Build()
				return err
			})
		}
	}
	require.NoError(b, compiling.Wait())
	var call op.Op
	fill := s.filler()
	for _, slot := range []op.Slot{op.X, op.W, op.Y, op.Bias} {
		call.Ptr[slot] = s.alloc(largest)
		fill(call.Ptr[slot], new(nchw(op.Float16, largest/2)))
	}
	for _, k := range keys {
		for _, v := range tiles(&k) {
			b.Run(convName(&k)+"/"+v.Name, func(b *testing.B) {
				lowered, err := v.Build()
				require.NoError(b, err)
				(&testStream{b, s.stream}).timeGraph(b, jit.Bind(nil, &call), lowered.Steps, 20)
			})
		}
	}
}
