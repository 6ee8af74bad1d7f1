package conv

import (
	"fmt"
	"slices"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
)

// tapsRows is the height of a tile in conv_taps.cuh.
const tapsRows = 16

// fitsTaps reports whether conv_taps.cuh takes a layer. Each of some threads fetches at most one input of a row.
func (c *Fixed) fitsTaps(threads int) bool {
	const mostTerms, mostTaps = 32, 5
	f := &c.filter
	return c.isLargePlainLayer() && c.out.Shape[1]%8 == 0 && c.out.Shape[1] <= 1<<16 && c.out.Strides[1] == 1 &&
		f.Shape[1]*c.taps() <= mostTerms && max(f.Shape[3], f.Shape[4]) <= mostTaps && f.Shape[1]*f.Shape[2]*c.extent(2, 16, f.Shape[4]) <= threads
}

// Taps offers conv_taps.cu.
func (c *Fixed) Taps() []jit.Variant {
	const warps = 4
	if !c.fitsTaps(32 * warps) {
		return nil
	}
	pieces := jit.VectorFor(c.out.Shape[1]/8, 4)
	parts, blocks := c.out.Shape[1]/(8*pieces), 4+2*jit.Bit(pieces == 1)
	return []jit.Variant{c.variant("taps", fmt.Sprintf("%dx%dx16", 8*pieces, tapsRows),
		jit.Dim{min(c.spatialTiles(thinTile{h: tapsRows, w: 16}), jit.CeilDiv(blocks*c.Info.Multiprocessors, parts)), parts}, 32*warps,
		jit.Defines{"TILE_H": tapsRows / warps, "TILE_N": pieces, "BLOCKS": blocks})}
}

// TapsWeight offers conv_taps_weight.cu. A layer with fewer filters than channels has the gradient of its transpose,
// which multiplies every input, and so is not for a layer whose first windows leave some out.
func (c *Fixed) TapsWeight() []jit.Variant {
	const warps, blocks = 8, 4
	if c.out.Shape[1] < c.in.Shape[1] && slices.Min(c.pad[:]) >= 0 {
		c = c.transposed()
	}
	if !c.fitsTaps(32 * warps) {
		return nil
	}
	pieces := jit.VectorFor(c.out.Shape[1]/8, 2)
	parts := c.out.Shape[1] / (8 * pieces)
	shares := sliceCount(c.spatialTiles(thinTile{h: tapsRows, w: 16}), 2*tapsRows/warps, blocks*c.Info.Multiprocessors/parts)
	return []jit.Variant{c.variant("taps_weight", fmt.Sprintf("%dx%dx16", 8*pieces, tapsRows), jit.Dim{shares, parts}, 32*warps,
		jit.Defines{"TILE_H": tapsRows / warps, "TILE_N": pieces, "BLOCKS": blocks, "SLICES": shares, "FILTER_START": c.filterStart})}
}
