package conv

import (
	"fmt"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// Spread offers conv_spread.cu, for a data gradient whose windows cover its output once, as in a U-Net's upsampling.
// [NewFixed] takes no data gradient with a stride.
func Spread(l *jit.Library, k *op.Key) []jit.Variant {
	const mostChannels, threads, tileM = 128, 256, 2
	if k.Kind != op.ConvData || k.Stride == op.Unit.Stride || k.Dilation != op.Unit.Dilation || k.Pad != [3]int{} || k.HasPrologue() {
		return nil
	}
	forward := *k
	forward.Kind = op.ConvForward
	c := NewFixed(l, &forward)
	if c == nil {
		return nil
	}
	c.key.Kind = op.ConvData
	c = c.exchanged()
	for axis, taps := range c.filter.Shape[2:5] {
		if k.Stride[axis] != taps || c.in.Shape[2+axis]*taps != c.out.Shape[2+axis] {
			return nil
		}
	}
	channels, filters := c.in.Shape[1], c.out.Shape[1]
	if !c.fitsTensorCores() || alignedRun(&c.in, 1) < 8 || channels%16 != 0 || channels > mostChannels {
		return nil
	}
	pieces, blocks := jit.VectorFor(filters/8, 4), 2
	if channels <= 32 && pieces <= 2 && c.addedRegisters(1) == 0 {
		blocks = 4
	}
	roles := c.taps() * filters / (8 * pieces)
	crews := min(max(blocks*c.Info.Multiprocessors*threads/32/roles, 1), jit.CeilDiv(c.in.Len()/channels, 16*tileM))
	return []jit.Variant{c.variant("spread", fmt.Sprintf("%dx%d", 16*tileM, 8*pieces), jit.Dim{jit.CeilDiv(crews*roles*32, threads)}, threads,
		jit.Defines{"TILE_M": tileM, "TILE_N": pieces, "CREWS": crews, "BLOCKS": blocks})}
}
