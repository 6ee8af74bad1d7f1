package conv

import (
	"fmt"
	"slices"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/gpu/kernels/norm"
	"github.com/safednn/safednn/internal/op"
)

// Normed offers conv_normed.cu, for a filter of one tap that finishes a batch norm and fits in shared memory.
func (c *Fixed) Normed() []jit.Variant {
	k, channels, filters := &c.key, c.in.Shape[1], c.out.Shape[1]
	samePositions := c.taps() == 1 && k.Stride == op.Unit.Stride && c.pad == [3]int{} && slices.Equal(c.in.Shape[2:5], c.out.Shape[2:5])
	if !k.FinishesNorm() || !c.fitsTensorCores() || !samePositions || !new(c.addend()).HasHalfVectors() || !c.out.HasHalfVectors() ||
		channels%128 != 0 || !slices.Contains([]int{32, 64, 128}, filters) || k.Operands[op.W].Align < op.MaxAlign {
		return nil
	}
	const warps = 8 // more of them, with fewer registers each, keep memory less busy
	gated := k.Operands[op.Factor].Present()
	shared := 2*channels*filters + 5*4*channels + warps*16*max(channels/8, 2*filters+16) + max(jit.Bit(gated)*warps*16*2*filters, 16)
	if shared > c.Info.SharedMemory {
		return nil
	}
	tiles := jit.CeilDiv(c.positions(), 16)
	blocks := min(jit.CeilDiv(tiles, warps), c.Info.Multiprocessors)
	shares := blocks * warps
	if !k.HasSums() || jit.CeilDiv(tiles, shares)*filters/16 > norm.LongestSum {
		shares = 0
	}
	return []jit.Variant{c.variant("normed", fmt.Sprintf("16x%d", filters), jit.Dim{blocks}, 32*warps, jit.Defines{
		"TILE_N": 4, "SHARED": shared, "SHARES": shares, "GATED": shares > 0 && gated,
		"TERM_SCALED": k.Operands[op.Scale].Shape[0] > 1, "RECTIFIES": k.Has(op.Rectified), "SIGNS": k.Operands[op.FinishedSigns].Present(),
	})}
}

// finishingFields returns those of a Finishing.
func finishingFields(k *op.Key) jit.Fields {
	return jit.Fields{"scale", op.Scale, "shift", op.Shift, "term", op.Term,
		"result", jit.OptionalOperand(k, op.Finished), "signs", jit.OptionalOperand(k, op.FinishedSigns)}
}
