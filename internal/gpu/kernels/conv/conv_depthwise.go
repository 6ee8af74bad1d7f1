package conv

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
)

// depthwiseTile is a thread's work in conv_depthwise.cu, with what follows from it.
type depthwiseTile struct {
	c, h, w                   int
	lanes, threads, count     int // of a block, and the blocks in the grid
	ahead, resident, duration int // the last is an estimate, only to compare tiles
}

// isDepthwise reports whether each channel of a half type has a filter of its own, of one plane.
func (c *Fixed) isDepthwise() bool {
	f := &c.filter
	return c.in.DType.Size() == 2 && c.key.Groups > 1 && f.Shape[0]*f.Shape[1]*f.Shape[2] == 1 && c.out.Len() <= 2*maxFixedIndex
}

// Depthwise offers conv_depthwise.cu, the most promising tiles first.
func (c *Fixed) Depthwise() (variants []jit.Variant) {
	const mostTaps, mostVariants = 128, 8
	if !c.isDepthwise() || c.taps() > mostTaps || c.filter.Align < 4 {
		return nil
	}
	var tiles []depthwiseTile
	for channels := 2; channels <= min(alignedRun(&c.in, 1), alignedRun(&c.out, 1)); channels *= 2 {
		for _, h := range []int{1, 2, 4} {
			for _, w := range []int{2, 4, 7, 8, 14} {
				if t, ok := c.depthwiseTile(channels, min(h, c.out.Shape[3]), min(w, c.out.Shape[4])); ok {
					tiles = append(tiles, t)
				}
			}
		}
	}
	slices.SortStableFunc(tiles, func(a, b depthwiseTile) int { return cmp.Compare(a.duration, b.duration) })
	for _, t := range tiles {
		variants = append(variants, c.variant("depthwise", fmt.Sprintf("%dx%dx%d", t.c, t.h, t.w), jit.Dim{t.count}, t.threads,
			jit.Defines{"TILE_C": t.c, "TILE_H": t.h, "TILE_W": t.w, "LANES": t.lanes, "AHEAD": t.ahead, "BLOCKS": t.resident}))
	}
	variants = distinctVariants(variants)
	return variants[:min(len(variants), mostVariants)]
}

// depthwiseTile completes a tile, unless it overflows the registers or its unrolled code would be too long.
func (c *Fixed) depthwiseTile(channels, h, w int) (depthwiseTile, bool) {
	const threads, mostProducts, spareRegisters = 128, 3000, 28
	t, all := depthwiseTile{c: channels, h: h, w: w}, c.out.Shape[1]
	// A block takes whole sectors of a position if it can.
	t.lanes = min(all&-all, 16*channels, 64) / channels
	if all%16 != 0 {
		t.lanes = largestDivisor(all/channels, 64/channels)
	}
	t.threads = threads / t.lanes * t.lanes
	t.count = jit.CeilDiv(c.spatialTiles(thinTile{h: h, w: w}), t.threads/t.lanes) * all / (t.lanes * channels)
	waves := jit.CeilDiv(t.count, c.Info.Multiprocessors)

	tapsH, tapsW := c.filter.Shape[3], c.filter.Shape[4]
	rows, columns, products := c.extent(1, h, tapsH), c.extent(2, w, tapsW), channels*h*w*c.taps()
	rowRegisters := columns * channels / 2
	held := channels*(h*w+min(h, tapsH)*tapsW) + rowRegisters + w*c.addedRegisters(channels) + spareRegisters
	for t.resident = min(waves, 4); t.resident >= min(waves, 2); t.resident-- {
		t.ahead = min((min(512/t.resident&^7, 248)-held)/rowRegisters, rows+1)
		if t.ahead >= 2 {
			break
		}
	}
	// Each of a multiprocessor's four schedulers runs one warp of each block. A lone warp stalls about half the time.
	instructions := products + rows*columns*(3+channels) + c.taps()*channels*3/2 + h*w*(4+2*channels) + 100
	t.duration = instructions * (waves + 1)
	if t.resident < min(waves, 3) {
		t.duration += t.duration / 8
	}
	return t, t.ahead >= 2 && products <= mostProducts
}
