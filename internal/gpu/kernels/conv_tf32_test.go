package kernels

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/conv"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

func TestConvTF32Hopper(t *testing.T) {
	r := seeded(20, 1)
	in, out := oneOf(r, 64, 128, 192), oneOf(r, 64, 128)
	for _, s := range []convShape{
		{op.Float32, op.ChannelsLast, []int{1 + r.IntN(3), in, 8 + r.IntN(30), 8 + r.IntN(30)}, []int{out, in, 3, 3}, 1, r.IntN(2)},
		{op.Float32, op.ChannelsLast, []int{2, 64, 19, 21}, []int{64, 64, 3, 3}, 1, 1},
		{op.Float32, op.ChannelsLast, []int{1, 128, 9, 7}, []int{64, 128, 3, 2}, 1, 0},
		{op.Float32, op.ChannelsLast, []int{1, 64, 3, 8, 32}, []int{128, 64, 2, 3, 3}, 1, 1},
	} {
		c := allowTF32(testCase{key: s.key(op.ConvWeight)})
		checkVariant(t, convName(&c.key), c, func(l *Library) jit.Variant {
			fixed := conv.NewFixed(l.Library, &c.key)
			fixed.Info = driver.Info{Capability: 90, Multiprocessors: 4, SharedMemory: 227 << 10} // so that a block takes several tiles
			v := fixed.TF32Weight()[0]
			require.Contains(t, v.Name, "hopper")
			return v
		})
	}
}
