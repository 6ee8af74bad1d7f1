package kernels

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/conv"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

var (
	halfTypes    = []op.DType{op.Float16, op.BFloat16}
	narrowTypes  = []op.DType{op.Float32, op.Float32, op.Float16, op.BFloat16}
	channelsLast = []op.Layout{op.ChannelsLast}
)

// convFamilies are the kernels for one shape, each with convolutions that it often takes.
var convFamilies = []struct {
	name  string
	offer func(*conv.Fixed) []jit.Variant
	kinds []op.Kind
	convDraw
}{
	{"thin", (*conv.Fixed).Thin, convKinds[:2], thinConv},
	{"thin_weight", (*conv.Fixed).ThinWeight, convKinds[2:], thinConv},
	{"dot", (*conv.Fixed).Dot, convKinds[:2], convDraw{
		dtypes: narrowTypes, groups: []int{1, 1, 2}, channels: []int{1, 6, 16, 40}, filters: []int{1, 6, 8}, batches: []int{1, 3},
		sizes: [][]int{{1}, {2}, {3, 4}, {2, 2, 3}}, layouts: bothLayouts, unaligned: true,
	}},
	{"mma", (*conv.Fixed).MMA, convKinds[:1], convDraw{
		dtypes: halfTypes, groups: []int{1}, channels: []int{8, 24, 64}, filters: []int{8, 48, 64}, batches: []int{1, 2},
		sizes: [][]int{{3}, {7, 7}, {9, 13}, {2, 3, 4}}, layouts: append(slices.Repeat(channelsLast, 3), op.ChannelsFirst), unaligned: true,
	}},
	{"pointwise", (*conv.Fixed).Pointwise, convKinds[:2], convDraw{
		dtypes: halfTypes, groups: []int{1}, channels: []int{8, 24, 64, 96, 136}, filters: []int{8, 48, 64, 160}, batches: []int{1, 3},
		sizes: [][]int{{700}, {16, 16}, {13, 21}, {3, 5, 9}}, layouts: channelsLast, unaligned: true, oneTap: true,
	}},
	{"gemm", (*conv.Fixed).Gemm, convKinds[:1], convDraw{
		dtypes: halfTypes, groups: []int{1}, channels: []int{8, 24, 64, 192}, filters: []int{8, 72, 128, 160}, batches: []int{1, 2},
		sizes: [][]int{{3}, {128}, {7, 7}, {9, 19}, {2, 3, 4}}, layouts: channelsLast, unaligned: true,
	}},
	{"depthwise", (*conv.Fixed).Depthwise, convKinds[:2], convDraw{
		dtypes: halfTypes, groups: []int{2, 12, 32, 40, 96}, channels: []int{1}, filters: []int{1}, batches: []int{1, 3},
		sizes: [][]int{{40}, {7, 7}, {11, 19}, {2, 5, 9}}, layouts: channelsLast, unaligned: true,
	}},
	{"depthwise_weight", (*conv.Fixed).DepthwiseWeight, convKinds[2:], convDraw{
		dtypes: halfTypes, groups: []int{8, 40, 96}, channels: []int{1}, filters: []int{1}, batches: []int{1, 3},
		sizes: [][]int{{7, 7}, {11, 19}, {30, 16}, {2, 5, 9}}, layouts: channelsLast,
	}},
	{"stem", (*conv.Fixed).Stem, convKinds[:2], convDraw{
		dtypes: halfTypes, groups: []int{1}, channels: []int{1, 3, 4, 8}, filters: []int{2, 8, 48, 64}, batches: []int{1, 3},
		sizes: [][]int{{40}, {11, 19}, {18, 32}, {2, 5, 9}}, layouts: bothLayouts, unaligned: true,
	}},
	{"stem_packed", (*conv.Fixed).PackedStem, convKinds[:2], convDraw{
		dtypes: halfTypes, groups: []int{1}, channels: []int{1, 2, 3, 3, 8}, filters: []int{2, 8, 48, 64}, batches: []int{1, 3},
		sizes: [][]int{{600}, {11, 19}, {18, 32}, {2, 17, 9}}, layouts: append(slices.Repeat(channelsLast, 3), op.ChannelsFirst), unaligned: true,
	}},
	{"stem_weight", (*conv.Fixed).StemWeight, convKinds[2:], convDraw{
		dtypes: halfTypes, groups: []int{1}, channels: []int{1, 3, 3, 4, 7}, filters: []int{16, 48, 64, 96}, batches: []int{1, 3},
		sizes: [][]int{{11, 19}, {18, 32}, {35, 17}, {2, 17, 9}}, layouts: bothLayouts, unaligned: true,
	}},
	{"sweep", (*conv.Fixed).Sweep, convKinds[:2], plainConv([]int{1, 8, 16, 32, 48}, []int{1, 2, 3, 8, 16, 32}, channelsLast)},
	{"sweep_weight", (*conv.Fixed).SweepWeight, convKinds[2:], plainConv([]int{8, 16, 24, 32}, []int{16, 32}, channelsLast)},
	{"taps", (*conv.Fixed).Taps, convKinds[:2], plainConv([]int{1, 1, 3, 16}, []int{1, 3, 8, 16, 32}, bothLayouts)},
	{"taps_weight", (*conv.Fixed).TapsWeight, convKinds[2:], plainConv([]int{1, 1, 3, 16}, []int{1, 3, 8, 16, 32}, bothLayouts)},
	{"hopper", (*conv.Fixed).Hopper, convKinds[:2], hopperConv},
}

func plainConv(channels, filters []int, layouts []op.Layout) convDraw {
	return convDraw{
		dtypes: narrowTypes, groups: []int{1}, channels: channels, filters: filters, batches: []int{1, 2},
		sizes: [][]int{{19, 35}, {5, 9, 17}, {9, 16, 16}, {3, 21, 12}}, layouts: layouts, unaligned: true, plain: true,
	}
}

var thinConv = convDraw{
	dtypes: narrowTypes, groups: []int{1, 1, 3}, channels: []int{1, 2, 3, 8}, filters: []int{1, 3, 4, 16}, batches: []int{1, 2},
	sizes: [][]int{{70}, {600}, {8, 12}, {13, 22}, {3, 5, 8}, {4, 6, 7}}, layouts: bothLayouts, unaligned: true,
}

// offered returns a family's variants for a GPU of some size. A small one makes small problems loop like large ones.
func offered(k *op.Key, multiprocessors int, l *Library, offer func(*conv.Fixed) []jit.Variant) []jit.Variant {
	builds := new(jit.Library)
	if l != nil {
		builds = l.Library
	}
	c := conv.NewFixed(builds, k)
	if c == nil {
		return nil
	}
	c.Info = driver.Info{Capability: 90, Multiprocessors: multiprocessors, SharedMemory: 99 << 10}
	return offer(c)
}

// checkVariant compares one variant with the CPU, and with a second run of itself. A case with an epilogue
// brings its own comparison.
func checkVariant(t *testing.T, name string, c testCase, variant func(*Library) jit.Variant) {
	c.lower = func(l *Library, k *op.Key) (jit.Lowered, error) {
		v := variant(l)
		tensorCores := []string{"mma", "gemm", "pointwise", "stem", "tf32", "sweep", "taps", "spread", "depthwise weight"}
		needsAmpere := slices.ContainsFunc(tensorCores, func(family string) bool { return strings.HasPrefix(v.Name, family) })
		if l.Info.Capability < 80 && needsAmpere || l.Info.Capability != 90 && strings.Contains(v.Name, "hopper") {
			return l.Lower(k)
		}
		return v.Build()
	}
	if c.key.Epilogue.Present() {
		check(t, name, c)
		return
	}
	c.verify = func(t *testing.T, got *fixture) {
		want := newFixture(t, got.testCase)
		lowered, err := got.lower(gpu, &got.key)
		require.NoError(t, err)
		require.True(t, bytes.Equal(got.data, newTestStream(t).execute(want, lowered).data), "a second run gave other bits")
		want.onCPU(&got.key)
		got.requireNear(want)
	}
	check(t, name, c)
}

// checkOffered checks every variant that a family offers, of which there must be some.
func checkOffered(t *testing.T, c testCase, multiprocessors int, offer func(*conv.Fixed) []jit.Variant) {
	variants := offered(&c.key, multiprocessors, nil, offer)
	require.NotEmpty(t, variants, convName(&c.key))
	for i, v := range variants {
		checkVariant(t, convName(&c.key)+","+v.Name, c, func(l *Library) jit.Variant { return offered(&c.key, multiprocessors, l, offer)[i] })
	}
}

func TestConvVariants(t *testing.T) {
	for seed, family := range convFamilies {
		r := seeded(uint64(seed), 3)
		for done := 0; done < 14; {
			c, multiprocessors := family.draw(r, family.kinds[done%len(family.kinds)]), oneOf(r, 1, 4, 132)
			if n := len(offered(&c.key, multiprocessors, nil, family.offer)); n > 0 {
				i := r.IntN(n)
				checkVariant(t, fmt.Sprint(family.name, done), c, func(l *Library) jit.Variant { return offered(&c.key, multiprocessors, l, family.offer)[i] })
				done++
			}
		}
	}
}

func TestNoTiledWeightGradientMeetsAnUnreadInput(t *testing.T) {
	r, taken := seeded(1, 2), 0
	for range 3000 {
		k := thinConv.draw(r, op.ConvWeight).key
		if len(offered(&k, 132, nil, (*conv.Fixed).Variants)) == 0 {
			continue
		}
		taken++
		x, w, y := k.Operands[op.X].Volume(), k.Operands[op.W].Volume(), k.Operands[op.Y].Volume()
		for axis, size := range x.Shape[2:5] {
			read := make([]bool, size)
			for output := range y.Shape[2+axis] + 16 {
				for tap := range w.Shape[2+axis] {
					if at := output*k.Stride[axis] + tap*k.Dilation[axis] - k.Pad[axis]; at >= 0 && at < size {
						require.True(t, output < y.Shape[2+axis] || read[at], "%s: input %d of axis %d", convName(&k), at, axis)
						read[at] = true
					}
				}
			}
		}
	}
	require.Greater(t, taken, 500)
	for _, k := range append(f3Passes(op.ChannelsFirst, 140, 248, 248), imageConv(128, 3, 224, 64, 7, 2).key(op.ConvWeight)) {
		require.NotEmpty(t, offered(&k, 132, nil, (*conv.Fixed).Variants), convName(&k))
	}
}

// f3Passes returns the nine passes of case F3's network on a volume.
func f3Passes(layout op.Layout, d, h, w int) []op.Key {
	var keys []op.Key
	for _, c := range [][2]int{{1, 8}, {8, 16}, {16, 1}} {
		s := convShape{op.Float32, layout, []int{1, c[0], d, h, w}, []int{c[1], c[0], 3, 3, 3}, 1, 1}
		keys = append(keys, withBias(s.key(op.ConvForward), false), s.key(op.ConvData), s.key(op.ConvWeight))
	}
	return keys
}

func imageConv(n, c, size, filters, taps, stride int) convShape {
	return convShape{op.Float16, op.ChannelsLast, []int{n, c, size, size}, []int{filters, c, taps, taps}, stride, taps / 2}
}

func linearConv(dtype op.DType, n, c, filters int) op.Key {
	return withBias(convShape{dtype, op.ChannelsFirst, []int{n, c, 1}, []int{filters, c, 1}, 1, 0}.key(op.ConvForward), false)
}

var passNames = map[op.Kind]string{op.ConvForward: "forward", op.ConvData: "data", op.ConvWeight: "weight"}

func convName(k *op.Key) string {
	x := &k.Operands[op.X]
	return fmt.Sprintf("%s,%v,%v,x=%v,w=%v,stride=%d", passNames[k.Kind], x.DType, x.Layout(), x.Dims(), k.Operands[op.W].Dims(), k.Stride[2])
}

// The layers that the variants are made for must get some, and every one of them must be right.
func TestConvVariantsOfTargetLayers(t *testing.T) {
	keys := append(f3Passes(op.ChannelsFirst, 3, 10, 12),
		withBias(imageConv(1, 3, 40, 64, 7, 2).key(op.ConvForward), true),
		withBias(imageConv(1, 512, 7, 32, 3, 1).key(op.ConvForward), true),
		convShape{op.Float16, op.ChannelsFirst, []int{1, 64, 8, 8}, []int{64, 64, 1, 1}, 1, 0}.key(op.ConvForward),
		linearConv(op.BFloat16, 1, 2048, 40), linearConv(op.Float32, 5, 300, 4400))
	for _, k := range keys {
		checkOffered(t, testCase{key: k}, 132, (*conv.Fixed).Variants)
	}
}

// pointwiseLayers returns ResNet-50's layers of one tap that bandwidth bounds, and two of their data gradients.
func pointwiseLayers(batch, shrink int) []op.Key {
	var keys []op.Key
	for _, l := range [][4]int{ // channels, size, filters, and whether there is a residual
		{64, 56, 256, 1}, {128, 28, 512, 1}, {256, 14, 1024, 1}, {64, 56, 256}, {64, 56, 64}, {256, 56, 64}, {256, 56, 128}, {512, 28, 128},
	} {
		k := withBias(imageConv(batch, l[0], l[1]/shrink, l[2], 1, 1).key(op.ConvForward), l[3] == 1)
		k.Fn = op.ReLU
		keys = append(keys, k)
	}
	accumulated := imageConv(batch, 256, 56/shrink, 64, 1, 1).key(op.ConvData)
	accumulated.Set(op.Accumulate, true)
	return append(keys, imageConv(batch, 64, 56/shrink, 256, 1, 1).key(op.ConvData), accumulated)
}

func TestConvPointwiseOfTargetLayers(t *testing.T) {
	for _, k := range pointwiseLayers(3, 2) {
		checkOffered(t, testCase{key: k}, jit.CeilDiv(k.Operands[op.Y].Shape[1], 256), (*conv.Fixed).Pointwise)
	}
}

func TestConvStemWeightOfTargetLayers(t *testing.T) {
	for _, s := range []convShape{imageConv(2, 3, 72, 64, 7, 2), imageConv(2, 3, 48, 16, 3, 2), imageConv(2, 3, 32, 64, 3, 1), imageConv(2, 3, 80, 64, 11, 4)} {
		checkOffered(t, testCase{key: s.key(op.ConvWeight)}, 1, (*conv.Fixed).StemWeight)
	}
}

func tf32Gradient(s convShape) op.Key {
	k := s.key(op.ConvWeight)
	k.Set(op.TF32, true)
	return k
}

func TestConvTF32Weight(t *testing.T) {
	r := seeded(5, 1)
	draws := convDraw{
		dtypes: []op.DType{op.Float32}, groups: []int{1}, channels: []int{16, 48, 64}, filters: []int{32, 64, 128}, batches: []int{1, 2},
		sizes: [][]int{{6, 1}, {7, 7}, {17, 9}, {8, 35}, {2, 9, 5}}, layouts: append(slices.Repeat(channelsLast, 5), op.ChannelsFirst), unaligned: true,
	}
	for done := 0; done < 14; {
		c, multiprocessors := allowTF32(draws.draw(r, op.ConvWeight)), oneOf(r, 1, 4, 132)
		if n := len(offered(&c.key, multiprocessors, nil, (*conv.Fixed).TF32Weight)); n > 0 {
			i := r.IntN(n)
			checkVariant(t, fmt.Sprint(done), c, func(l *Library) jit.Variant { return offered(&c.key, multiprocessors, l, (*conv.Fixed).TF32Weight)[i] })
			done++
		}
	}
}

func TestConvTF32WeightNeedsThePolicy(t *testing.T) {
	k := tf32Gradient(convShape{op.Float32, op.ChannelsLast, []int{1, 256, 128, 128}, []int{256, 256, 3, 3}, 1, 1})
	require.NotEmpty(t, offered(&k, 132, nil, (*conv.Fixed).Variants))
	k.Set(op.TF32, false)
	require.Empty(t, offered(&k, 132, nil, (*conv.Fixed).Variants))
}

// The packed stem reads elements beside each window, which must not reach its output.
func TestConvPackedStemConfinesNaN(t *testing.T) {
	for _, s := range []convShape{imageConv(2, 3, 72, 64, 7, 2), imageConv(2, 3, 48, 32, 3, 2), imageConv(2, 3, 48, 8, 5, 2)} {
		k := withBias(s.key(op.ConvForward), false)
		k.Fn = op.ReLU
		checkOffered(t, testCase{key: k, prepare: func(f *fixture) {
			x := f.values(op.X)
			for i := 0; i < len(x); i += 997 {
				x[i] = math.NaN()
			}
			f.set(op.X, func(i int) float64 { return x[i] })
		}}, 1, (*conv.Fixed).PackedStem)
	}
}
