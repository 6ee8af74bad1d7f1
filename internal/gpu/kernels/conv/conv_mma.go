package conv

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// fitsTensorCores reports whether the kernels on conv_mma.cuh can run.
func (c *Fixed) fitsTensorCores() bool {
	return c.Info.Capability >= 80 && c.in.DType.Size() == 2 && c.key.Groups == 1 && c.out.Shape[1]%8 == 0
}

// MMA offers conv_mma.cu, for problems too small to fill the GPU with cuDNN's large tiles.
func (c *Fixed) MMA() []jit.Variant {
	const largest = 1 << 30 // products
	if !c.fitsTensorCores() || alignedRun(&c.in, 1) < 8 || alignedRun(&c.filter, 1) < 8 || c.key.Products() > largest {
		return nil
	}
	type tile struct{ m, n, blocks, waves, cost int }
	var tiles []tile
	for _, size := range [][2]int{{2, 4}, {1, 4}, {2, 8}, {2, 2}, {4, 4}, {1, 2}, {1, 8}, {2, 1}, {1, 1}} {
		if t := (tile{m: size[0], n: size[1]}); c.out.Shape[1]%(8*t.n) == 0 {
			t.blocks = jit.CeilDiv(c.positions(), 16*t.m) * c.out.Shape[1] / (8 * t.n)
			t.waves = jit.CeilDiv(t.blocks, c.Info.Multiprocessors)
			t.cost = t.waves * (2*t.m + t.n) // the reads of the busiest multiprocessor
			tiles = append(tiles, t)
		}
	}
	slices.SortStableFunc(tiles, func(a, b tile) int { return cmp.Compare(a.cost, b.cost) })

	var variants []jit.Variant
	for _, t := range tiles[:min(len(tiles), maxConvVariants)] {
		resident := min(t.waves, 8)
		warps, depth, rounds := c.splitTerms(t.m, t.n, resident)
		variants = append(variants, c.variant("mma", fmt.Sprintf("%dx%d, %d warps", 16*t.m, 8*t.n, warps), jit.Dim{t.blocks}, 32*warps,
			jit.Defines{"TILE_M": t.m, "TILE_N": t.n, "DEPTH": depth, "ROUNDS": rounds, "BLOCKS": resident}))
	}
	return variants
}

// splitTerms shares out the steps of 32 terms among the warps of a block of m by n pieces, so that some blocks fit on
// a multiprocessor together. Each round waits for memory once, and each warp's sums pass through shared memory.
func (c *Fixed) splitTerms(m, n, resident int) (warps, depth, rounds int) {
	const roundCost, spareRegisters = 8, 28
	channels := c.filter.Shape[1]
	steps, best := jit.CeilDiv(c.taps()*channels, 32), math.MaxInt
	warps, depth, rounds = 1, 1, steps
	for w := 1; w <= min(24, maxStaticShared/(512*m*n)); w++ {
		registers := min(512/jit.CeilDiv(w*resident, 4)&^7, 255) - spareRegisters - 4*m*n - jit.CeilDiv(2*m, w)*c.inputRegisters(2*n)
		for d := 1; d <= 8 && d*(4*(2*m+n)+c.factorRegisters(2*m)) <= registers; d++ {
			r := jit.CeilDiv(steps, w*d)
			if cost := 4*r*(roundCost+d) + w*m*n/2; cost < best && (channels%32 != 0 || channels%(32*d) == 0) {
				best, warps, depth, rounds = cost, w, d, r
			}
		}
	}
	return warps, depth, rounds
}

// factorRegisters returns those that hold the prologue's factors for eight channels of some positions.
func (c *Fixed) factorRegisters(positions int) int {
	scale, shift := &c.key.Operands[op.Scale], &c.key.Operands[op.Shift]
	if c.out.Shape[0] == 1 || scale.Strides[0] == 0 && shift.Strides[0] == 0 {
		positions = 1
	}
	return positions * 2 * (scale.DType.Size() + shift.DType.Size())
}
