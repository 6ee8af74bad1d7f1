package kernels

import (
	"cmp"
	"fmt"
	"math"
	"slices"
)

// fitsTensorCores reports whether the kernels on conv_mma.cuh can run.
func (c *fixedConv) fitsTensorCores() bool {
	return c.info.Capability >= 80 && c.in.DType.Size() == 2 && c.key.Groups == 1 && c.out.Shape[1]%8 == 0
}

// mma offers conv_mma.cu, for problems too small to fill the GPU with cuDNN's large tiles.
func (c *fixedConv) mma() []Variant {
	const largest = 1 << 30 // products
	if !c.fitsTensorCores() || alignedRun(&c.in, 1) < 8 || alignedRun(&c.filter, 1) < 8 || c.key.Products() > largest {
		return nil
	}
	type tile struct{ m, n, blocks, waves, cost int }
	var tiles []tile
	for _, size := range [][2]int{{2, 4}, {1, 4}, {2, 8}, {2, 2}, {4, 4}, {1, 2}, {1, 8}, {2, 1}, {1, 1}} {
		if t := (tile{m: size[0], n: size[1]}); c.out.Shape[1]%(8*t.n) == 0 {
			t.blocks = ceilDiv(c.positions(), 16*t.m) * c.out.Shape[1] / (8 * t.n)
			t.waves = ceilDiv(t.blocks, c.info.Multiprocessors)
			t.cost = t.waves * (2*t.m + t.n) // the reads of the busiest multiprocessor
			tiles = append(tiles, t)
		}
	}
	slices.SortStableFunc(tiles, func(a, b tile) int { return cmp.Compare(a.cost, b.cost) })

	var variants []Variant
	for _, t := range tiles[:min(len(tiles), maxConvVariants)] {
		resident := min(t.waves, 8)
		warps, depth, rounds := c.splitTerms(t.m, t.n, resident)
		variants = append(variants, c.variant("mma", fmt.Sprintf("%dx%d, %d warps", 16*t.m, 8*t.n, warps), dim{t.blocks}, 32*warps,
			defines{"TILE_M": t.m, "TILE_N": t.n, "DEPTH": depth, "ROUNDS": rounds, "BLOCKS": resident}))
	}
	return variants
}

// splitTerms shares out the steps of 32 terms among the warps of a block of m by n pieces, so that some blocks fit on
// a multiprocessor together. Each round waits for memory once, and each warp's sums pass through shared memory.
func (c *fixedConv) splitTerms(m, n, resident int) (warps, depth, rounds int) {
	const roundCost, spareRegisters = 8, 28
	channels := c.filter.Shape[1]
	steps, best := ceilDiv(c.taps()*channels, 32), math.MaxInt
	warps, depth, rounds = 1, 1, steps
	for w := 1; w <= min(24, maxStaticShared/(512*m*n)); w++ {
		registers := min(512/ceilDiv(w*resident, 4)&^7, 255) - spareRegisters - 4*m*n
		for d := 1; d <= 8 && 4*d*(2*m+n) <= registers; d++ {
			r := ceilDiv(steps, w*d)
			if cost := 4*r*(roundCost+d) + w*m*n/2; cost < best && (channels%32 != 0 || channels%(32*d) == 0) {
				best, warps, depth, rounds = cost, w, d, r
			}
		}
	}
	return warps, depth, rounds
}

// stem offers conv_stem.cu, for a network's first layer.
func (c *fixedConv) stem() []Variant {
	const threads, weightRegisters = 128, 104
	filters, steps := c.out.Shape[1], ceilDiv(c.taps(), 4)
	if !c.fitsTensorCores() || c.filter.Shape[1] > 4 || c.filter.Shape[2] > 1 || c.taps() > threads || filters > 1<<16 {
		return nil
	}
	pieces := 4
	for filters%(8*pieces) != 0 || 2*steps*pieces > weightRegisters {
		pieces /= 2
	}
	type tile struct{ rows, warpsK, blocks int }
	choices := []tile{{16, 2, 2}, {8, 2, 3}, {8, 1, 3}}
	if !c.largeStem() {
		choices = []tile{{8, 1, 2}, {4, 1, 3}, {8, 2, 2}}
	}
	var variants []Variant
	for _, t := range choices {
		t.rows, t.warpsK = min(t.rows, c.out.Shape[3]), largestDivisor(filters/(8*pieces), t.warpsK)
		// A tile passes through registers, and the limit also keeps it and the weights within maxStaticShared.
		if c.extent(1, t.rows, c.filter.Shape[3]) > 13*(threads/c.extent(2, 16, c.filter.Shape[4])) {
			continue
		}
		channels := t.warpsK * 8 * pieces
		variants = append(variants, c.variant("stem", fmt.Sprintf("%dx%dx16", channels, t.rows), c.stemGrid(t.rows, channels, t.blocks), threads,
			defines{"TILE_N": pieces, "TILE_H": t.rows, "WARPS_K": t.warpsK, "BLOCKS": t.blocks}))
	}
	return distinctVariants(variants)
}

// largeStem reports whether each block of a stem kernel visits several tiles.
func (c *fixedConv) largeStem() bool { return c.positions() >= 512*c.info.Multiprocessors }

// stemGrid gives each multiprocessor some blocks, whose tiles have some rows and channels.
func (c *fixedConv) stemGrid(rows, channels, blocks int) dim {
	parts := c.out.Shape[1] / channels
	return dim{min(c.spatialTiles(thinTile{h: rows, w: 16}), max(blocks*c.info.Multiprocessors/parts, 1)), parts}
}

// packedStem offers conv_stem_packed.cu, which spends no products on a fourth channel and no registers on staging.
func (c *fixedConv) packedStem() []Variant {
	const threads, weightRegisters = 128, 160
	in, filters := &c.in, c.out.Shape[1]
	channels := in.Shape[1]
	alignedRows := in.Strides[4] == channels && in.Shape[4]*channels%8 == 0 && in.Align >= 16
	if !c.fitsTensorCores() || !c.largeStem() || channels > 4 || !alignedRows || c.key.Stride[2]*channels%2 != 0 || c.key.Dilation[2] > 1 ||
		c.filter.Shape[2] > 1 || alignedRun(&c.out, 1) < 8 || filters > 1<<16 || c.key.Operands[convAddend(&c.key)].Present() {
		return nil
	}
	shift := -c.pad[2] * channels & 7
	steps := ceilDiv(ceilDiv(shift%2+c.filter.Shape[4]*channels, 2)*c.filter.Shape[3], 8)
	chunks := ceilDiv(shift+c.extent(2, 16, c.filter.Shape[4])*channels, 8)
	pitch := ceilDiv(4*chunks+8, 16)*16 - 8 // an odd multiple of eight words puts four rows in different banks
	pieces, rows := min(filters&-filters/8, 4), min(16, c.out.Shape[3])
	var variants []Variant
	for spans := largestDivisor(filters/(8*pieces), 2); spans > 0; spans-- {
		width, registers := spans*8*pieces, spans*pieces*2*steps
		shared := 4*(width*(8*steps+1)+2*c.extent(1, rows, c.filter.Shape[3])*pitch) + 16
		if registers > weightRegisters || max(8*steps, chunks) > threads || shared > maxStaticShared {
			continue
		}
		blocks := 2 + bit(registers <= weightRegisters/2)
		variants = append(variants, c.variant("stem_packed", fmt.Sprintf("%dx%dx16", width, rows), c.stemGrid(rows, width, blocks), threads,
			defines{"TILE_N": pieces, "TILE_H": rows, "SPANS": spans, "PITCH": pitch, "BLOCKS": blocks}))
	}
	return variants
}
