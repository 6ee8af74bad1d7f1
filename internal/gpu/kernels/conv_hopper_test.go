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
	"github.com/safednn/safednn/internal/testing/subtest"
)

var hopperConv = convDraw{
	dtypes: halfTypes, groups: []int{1}, channels: []int{8, 24, 64, 136}, filters: []int{8, 40, 64, 144}, batches: []int{1, 3},
	sizes: [][]int{{3}, {700}, {7, 7}, {16, 24}, {13, 35}, {3, 5, 9}}, layouts: channelsLast,
}

// checkOnHopper checks each variant that an H100 with only some multiprocessors is offered.
func checkOnHopper(t *testing.T, c testCase, multiprocessors int) {
	checkOffered(t, c, multiprocessors, func(f *conv.Fixed) []jit.Variant {
		f.Info.SharedMemory = 227 << 10
		return f.Hopper()
	})
}

// On a few multiprocessors these go round their rings many times, with the tiles that real networks get.
func TestConvHopperOfTargetLayers(t *testing.T) {
	dilated := imageConv(1, 256, 19, 96, 3, 1).key(op.ConvForward)
	dilated.Dilation, dilated.Pad, dilated.PadEnd = [3]int{1, 12, 12}, [3]int{0, 12, 12}, [3]int{0, 12, 12}
	accumulated := imageConv(3, 256, 14, 128, 1, 1).key(op.ConvData)
	accumulated.Set(op.Accumulate, true)
	for _, k := range []op.Key{
		withBias(imageConv(3, 64, 28, 256, 1, 1).key(op.ConvForward), true),
		withBias(imageConv(3, 1024, 14, 256, 1, 1).key(op.ConvForward), false),
		withBias(imageConv(2, 64, 28, 64, 3, 1).key(op.ConvForward), true),
		withBias(imageConv(2, 192, 16, 128, 3, 1).key(op.ConvForward), false),
		withBias(imageConv(2, 16, 80, 32, 3, 2).key(op.ConvForward), false),
		imageConv(2, 64, 28, 64, 3, 1).key(op.ConvData), accumulated, dilated,
		convShape{op.BFloat16, op.ChannelsFirst, []int{300, 3, 2, 8, 8}, []int{128, 3, 2, 8, 8}, 8, 0}.key(op.ConvForward),
	} {
		checkOnHopper(t, testCase{key: k}, 2)
	}
}

// exactly gives a case inputs whose prologue rounds alike, however it is computed.
func exactly(c testCase) testCase {
	c.prepare = decomposed(c).prepare
	return c
}

func TestConvHopperPrologue(t *testing.T) {
	r := seeded(11, 1)
	for i, channels := range []int{8, 24, 72, 224} {
		k := withBias(imageConv(3, channels, 13, oneOf(r, 24, 128), 1, 1).key(op.ConvForward), false)
		x := part(nhwc(op.Float16, 3, channels+16, 13, 13), 1, 8, channels)
		factors := perChannel(x)
		if i%2 == 0 {
			factors.Strides[0] = channels
		} else {
			factors.DType = op.Float32
			k.Operands[op.Shift] = factors
			k.Set(op.Rectified, true)
		}
		k.Operands[op.X], k.Operands[op.Scale] = x, factors
		require.Nil(t, k.Verify())
		subtest.Run(t, fmt.Sprint(i), func(t *testing.T) { checkOnHopper(t, exactly(testCase{key: k}), 1) })
	}
}

// A tile's spare rows and channels read real inputs, which must reach no output.
func TestConvHopperConfinesInfinity(t *testing.T) {
	for _, s := range []convShape{imageConv(2, 24, 21, 24, 3, 1), imageConv(2, 24, 22, 24, 1, 2)} {
		checkOnHopper(t, testCase{key: s.key(op.ConvForward), prepare: func(f *fixture) {
			x := f.values(op.X)
			for i := 0; i < len(x); i += 1999 {
				x[i] = math.Inf(1)
			}
			f.set(op.X, func(i int) float64 { return x[i] })
		}}, 1)
	}
}

func TestConvHopperPhases(t *testing.T) {
	r := seeded(12, 1)
	for i := range 8 {
		stride, channels, filters := oneOf(r, 2, 3, 8), oneOf(r, 8, 24, 64), oneOf(r, 8, 72)
		s := convShape{halfTypes[i%2], op.ChannelsLast, []int{2, channels, 300 + r.IntN(8)}, []int{filters, channels, stride * (1 + r.IntN(3))}, stride, r.IntN(5)}
		if i == 0 {
			s.x, s.w = []int{2, channels, 9, 40}, []int{filters, channels, 3, 2 * stride}
		}
		k := s.key(op.ConvData)
		k.Stride[1] = 1
		c := testCase{key: withBias(k, i%2 == 0)}
		if i%4 == 1 {
			addExtras(r, &c.key)
			programs.AddEpilogue(r, &c.key, 2, false)
			c = decomposed(c)
		}
		checkVariant(t, fmt.Sprint(i), c, func(l *Library) jit.Variant {
			if l.Info.Capability != 90 {
				return jit.Variant{Name: "hopper"}
			}
			variants := conv.HopperPhases(l.Library, &c.key)
			return variants[i%len(variants)]
		})
	}
}
