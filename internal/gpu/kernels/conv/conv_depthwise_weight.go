package conv

import (
	"fmt"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// DepthwiseWeight offers conv_depthwise_weight.cu, for filters with enough taps to keep tensor cores busy.
func (c *Fixed) DepthwiseWeight() []jit.Variant {
	const warps, blocks, fewestTaps, widest = 2, 6, 15, 7
	f := &c.filter
	if c.Info.Capability < 80 || !c.isDepthwise() || c.key.Stride != op.Unit.Stride || c.key.Dilation != op.Unit.Dilation ||
		c.taps() < fewestTaps || max(f.Shape[3], f.Shape[4]) > widest || min(alignedRun(&c.in, 1), alignedRun(&c.out, 1)) < 8 {
		return nil
	}
	patchW, down, across := 7, 7, 2
	if max(c.out.Shape[3], c.out.Shape[4]) <= 8 {
		patchW, down, across = 2, 4, 4
	}
	tile, parts := thinTile{h: 2 * down, w: patchW * across}, jit.CeilDiv(c.out.Shape[1], 8*warps)
	tiles := c.spatialTiles(tile)
	shares := jit.CeilDiv(tiles, jit.CeilDiv(tiles, max(blocks*c.Info.Multiprocessors/parts, 1)))
	return []jit.Variant{c.variant("depthwise_weight", fmt.Sprintf("%dx%d", tile.h, tile.w), jit.Dim{shares * parts}, 32*warps,
		jit.Defines{"PATCH_W": patchW, "PATCHES_H": down, "PATCHES_W": across, "BLOCKS": blocks, "SLICES": shares})}
}
