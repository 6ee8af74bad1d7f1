package conv

import (
	"fmt"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// sweepTile is a block's work in conv_sweep.cuh.
type sweepTile struct {
	rows, warpsH  int // of a warp, and down the tile
	ahead, blocks int
}

// isLargePlainLayer reports whether a layer has one group, no stride or dilation, a dtype for tensor cores, and planes
// that give every multiprocessor tiles of 16 by 16 that are not mostly empty.
func (c *Fixed) isLargePlainLayer() bool {
	k := &c.key
	return c.Info.Capability >= 80 && (c.in.DType.Size() == 2 || k.Has(op.TF32)) && k.Groups == 1 &&
		k.Stride == op.Unit.Stride && k.Dilation == op.Unit.Dilation &&
		min(c.out.Shape[3], c.out.Shape[4]) >= 8 && c.positions() >= 192*c.Info.Multiprocessors
}

// chunk returns the elements in 16 bytes.
func (c *Fixed) chunk() int { return op.MaxAlign / c.in.DType.Size() }

func (c *Fixed) fitsSweep() bool {
	f := &c.filter
	return c.isLargePlainLayer() && c.taps() >= 4 && max(f.Shape[2], f.Shape[3], f.Shape[4]) <= 3 && max(f.Shape[0], f.Shape[1]) <= 128 &&
		alignedRun(&c.in, 1) == c.chunk()
}

// ringBytes returns the size of a block's planes of In, with some channels.
func (c *Fixed) ringBytes(t sweepTile, channels int) int {
	return (t.ahead + 1) * c.extent(1, t.rows*t.warpsH, c.filter.Shape[3]) * c.extent(2, 16, c.filter.Shape[4]) * channels * c.in.DType.Size()
}

// shareSteps deals the steps out to at most some blocks, and returns the macros of conv_sweep.cuh and the blocks.
// With abreast, all stacks are cut at the same depths, so that neighbours find each other's halos in the L2 cache.
func (c *Fixed) shareSteps(t sweepTile, blocks int, abreast bool) (jit.Defines, int) {
	stacks := c.spatialTiles(thinTile{h: t.rows * t.warpsH, w: 16}) / c.out.Shape[2]
	period := c.extent(0, c.out.Shape[2], c.filter.Shape[2])
	share := jit.CeilDiv(stacks*period, blocks)
	if abreast && blocks >= stacks {
		share = jit.CeilDiv(period, blocks/stacks)
		period = jit.CeilDiv(period, share) * share
	}
	return jit.Defines{"TILE_H": t.rows, "WARPS_H": t.warpsH, "AHEAD": t.ahead, "BLOCKS": t.blocks, "PERIOD": period, "SHARE": share},
		jit.CeilDiv(stacks*period, share)
}

// Sweep offers the kernels on conv_sweep_forward.cuh. From 64 filters on, a matrix product has enough to do with each
// input that it reads.
func (c *Fixed) Sweep() []jit.Variant {
	f := &c.filter
	filters, channels := f.Shape[0], f.Shape[1]
	if !c.fitsSweep() || channels%(2*c.chunk()) != 0 || filters > 8 && filters%8 != 0 || filters >= 64 {
		return nil
	}
	pieces := jit.VectorFor(jit.CeilDiv(filters, 8), 2)
	widest := largestDivisor(jit.CeilDiv(filters, 8*pieces), 2)
	var variants []jit.Variant
	if c.Info.Capability == 90 && f.DType.Size() == 2 && pieces == 2 && f.Shape[2] == 3 {
		t := sweepTile{rows: 2, warpsH: 4, ahead: 1, blocks: 4 / widest}
		if filters == 16 && channels == 16 { // memory bounds it
			t = sweepTile{rows: 4, warpsH: 4, ahead: 2, blocks: 2}
		}
		variants = c.sweepVariant("sweep_hopper", t, pieces, widest)
	}
	for warpsK := widest; warpsK > 0 && len(variants) < 2; warpsK-- {
		variants = append(variants, c.sweepVariant("sweep", sweepTile{rows: 4, warpsH: 4, ahead: 1, blocks: (4 - pieces) / warpsK}, pieces, warpsK)...)
	}
	return variants
}

// sweepVariant returns a forward kernel with some pieces in a warp and some warps across, if it fits in shared memory.
func (c *Fixed) sweepVariant(kernel string, t sweepTile, pieces, warpsK int) []jit.Variant {
	f := &c.filter
	filters, channels := f.Shape[0], f.Shape[1]
	folded, waves, taps, width := filters <= 2 && f.Shape[2] > 1, 1, c.taps(), 8*pieces*warpsK
	if folded { // memory bounds it
		t.ahead, waves, taps = 2, 4, taps/f.Shape[2]
	}
	shared := c.ringBytes(t, channels) + width*channels*taps*f.DType.Size()
	t.blocks = min(t.blocks, c.resident(shared))
	if t.blocks == 0 {
		return nil
	}
	parts := jit.CeilDiv(filters, width)
	tuning, blocks := c.shareSteps(t, max(waves*t.blocks*c.Info.Multiprocessors/parts, 1), folded)
	tuning["TILE_N"], tuning["WARPS_K"], tuning["FOLDED"], tuning["FILTER_RUN"], tuning["SHARED"] = pieces, warpsK, folded, alignedRun(f, 0), shared
	return []jit.Variant{c.variant(kernel, fmt.Sprintf("%dx%dx16", width, t.rows*t.warpsH), jit.Dim{blocks, parts}, 32*t.warpsH*warpsK, tuning)}
}

// SweepWeight offers conv_sweep_weight.cu.
func (c *Fixed) SweepWeight() []jit.Variant {
	const warps, width = 4, 16
	f := &c.filter
	filters, channels, size := f.Shape[0], f.Shape[1], f.DType.Size()
	if !c.fitsSweep() || alignedRun(&c.out, 1) != c.chunk() || filters%width != 0 || channels%8 != 0 || f.Shape[2] == 1 && min(filters, channels) > 32 {
		return nil
	}
	warpsC := jit.VectorFor(channels/8, warps)
	t := sweepTile{rows: min(c.chunk(), 4*warpsC), warpsH: warps / warpsC, ahead: 4 / size}
	planes := c.ringBytes(t, 8*warpsC) + (t.ahead+f.Shape[2])*t.rows*t.warpsH*16*width*size
	shared := max(planes, op.MaxAlign*32*warps*f.Shape[3]*f.Shape[4])
	t.blocks = min(2, c.resident(shared))
	if t.blocks == 0 {
		return nil
	}
	roles, tiles := filters/width*channels/(8*warpsC), c.spatialTiles(thinTile{h: t.rows * t.warpsH, w: 16})
	tuning, parts := c.shareSteps(t, sliceCount(tiles, t.rows*size/2, t.blocks*c.Info.Multiprocessors/roles), false)
	tuning["WARPS_C"], tuning["SLICES"], tuning["SHARED"] = warpsC, parts, shared
	return []jit.Variant{c.variant("sweep_weight", fmt.Sprintf("%dx%dx16", 8*warpsC, t.rows*t.warpsH), jit.Dim{parts * roles}, 32*warps, tuning)}
}
