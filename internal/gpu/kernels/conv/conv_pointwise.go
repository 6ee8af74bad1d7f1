package conv

import (
	"fmt"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/gpu/kernels/norm"
	"github.com/safednn/safednn/internal/op"
)

// Pointwise offers conv_pointwise.cu, for filters of one tap whose time goes into moving their operands.
func (c *Fixed) Pointwise() []jit.Variant {
	const (
		weightRegisters = 128
		ridge           = 72 // the products that the tensor cores manage while memory moves a byte
	)
	channels, filters, residual := c.filter.Shape[1], c.out.Shape[1], c.addend()
	gated := c.key.Operands[op.Factor].Present()
	added := jit.Bit(c.key.Operands[convAddend(&c.key)].Present()) + jit.Bit(gated)
	if !c.fitsTensorCores() || c.taps() > 1 || !c.out.IsDense() ||
		min(alignedRun(&c.in, 1), alignedRun(&c.out, 1), alignedRun(&residual, 1)) < 8 {
		return nil
	}
	pieceRegisters := 4 * jit.CeilDiv(channels, 32)
	if 2*pieceRegisters > weightRegisters || channels*filters > ridge*2*(channels+filters+added*filters) ||
		c.positions() < 32*c.Info.Multiprocessors {
		return nil
	}
	pieces := 4
	for filters%(8*pieces) != 0 || pieces*pieceRegisters > weightRegisters {
		pieces /= 2
	}
	type tuning struct{ warps, blocks, stageBytes, stages int }
	choices := []tuning{{8, 2, 24 << 10, 4}, {8, 1, 48 << 10, 3}, {4, 4, 12 << 10, 4}}
	if pieces*pieceRegisters > weightRegisters/2 { // which leaves registers for only eight warps
		choices = []tuning{{8, 1, 32 << 10, 4}, {4, 2, 24 << 10, 4}, {8, 1, 64 << 10, 3}}
	}
	var variants []jit.Variant
	for _, t := range choices {
		warpsK := largestDivisor(filters/(8*pieces), t.warps)
		warpsM, width := t.warps/warpsK, warpsK*8*pieces
		rowBytes := 2 * (32*jit.CeilDiv(channels, 32) + added*width)
		tileM := largestDivisor(4, t.stageBytes/(16*warpsM*rowBytes))
		rows := 16 * warpsM * tileM
		stages := min(t.stages, ((c.Info.SharedMemory+reservedShared)/t.blocks-reservedShared)/(rows*rowBytes))
		walkers := min(jit.CeilDiv(c.positions(), rows), t.blocks*c.Info.Multiprocessors/(filters/width))
		if stages < 2 || walkers == 0 {
			continue
		}
		shares := walkers * warpsM
		if !c.key.HasSums() || jit.CeilDiv(c.positions(), 8*shares) > norm.LongestSum {
			shares = 0
		}
		variants = append(variants, c.variant("pointwise", fmt.Sprintf("%dx%d, %d warps, %d stages", rows, width, warpsK*warpsM, stages),
			jit.Dim{filters / width, walkers}, 32*warpsK*warpsM, jit.Defines{
				"TILE_M": tileM, "TILE_N": pieces, "WARPS_K": warpsK, "STAGES": stages, "BLOCKS": t.blocks, "WALKERS": walkers,
				"SHARED": stages * rows * rowBytes, "SHARES": shares, "GATED": gated,
			}))
	}
	return distinctVariants(variants)
}
