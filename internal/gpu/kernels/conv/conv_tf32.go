package conv

import (
	"fmt"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// TF32Weight offers the kernels on conv_tf32.cuh. cuDNN's engines for this pass read their inputs again for each tap.
func (c *Fixed) TF32Weight() []jit.Variant {
	const (
		mostTaps = 9 // at one depth, whose sums fit in registers
		rows     = 8
	)
	k, f := &c.key, &c.filter
	filters, channels, taps := f.Shape[0], f.Shape[1], f.Shape[3]*f.Shape[4]
	if c.Info.Capability < 80 || f.DType != op.Float32 || !k.Has(op.TF32) || k.Groups > 1 || taps == 1 || taps > mostTaps ||
		max(k.Stride[1], k.Stride[2], k.Dilation[1], k.Dilation[2]) > 1 || c.out.Shape[3] < rows*3/4 ||
		min(alignedRun(&c.in, 1), alignedRun(&c.out, 1)) < 4 || f.Strides[1] != 1 || filters%32 != 0 || channels%16 != 0 {
		return nil
	}
	variants := c.tf32Hopper(rows)
	for _, t := range []struct{ k, c int }{{2, 2}, {2, 4}, {4, 2}} {
		t.k, t.c = jit.VectorFor(filters/32, t.k), jit.VectorFor(channels/16, t.c)
		for _, widest := range []int{16, 8, 4} {
			columns := jit.CeilDiv(c.out.Shape[4], jit.CeilDiv(c.out.Shape[4], widest))
			shared := 8 * (rows*(columns*32*t.k+8) + (rows-1+f.Shape[3])*((columns+f.Shape[4]-1)*16*t.c+8))
			blocks := 8 / (t.k * t.c) // the registers allow eight warps
			if blocks > c.resident(shared) {
				continue
			}
			roles, tiles := filters/(32*t.k)*channels/(16*t.c)*f.Shape[2], c.spatialTiles(thinTile{h: rows, w: columns})
			parts := sliceCount(tiles, columns, blocks*c.Info.Multiprocessors/roles)
			variants = append(variants, c.variant("tf32_weight", fmt.Sprintf("%dx%d, %d columns", 32*t.k, 16*t.c, columns), jit.Dim{roles * parts}, 32*t.k*t.c,
				jit.Defines{"WARPS_K": t.k, "WARPS_C": t.c, "TILE_W": columns, "SLICES": parts, "BLOCKS": blocks, "SHARED": shared}))
			break
		}
	}
	return distinctVariants(variants)
}

// tf32Hopper offers conv_tf32_hopper.cu, for a layer that conv_tf32.cuh takes.
func (c *Fixed) tf32Hopper(rows int) []jit.Variant {
	const side, warpgroup, stageAlignment = 64, 128, 128
	f := &c.filter
	if c.Info.Capability != 90 || f.Shape[0]%side != 0 || f.Shape[1]%side != 0 || f.Shape[3] != 3 || c.out.Shape[4] < rows*3/4 {
		return nil
	}
	columns := jit.CeilDiv(c.out.Shape[4], jit.CeilDiv(c.out.Shape[4], 16))
	stage := 4 * (rows*columns*side + c.extent(1, rows, f.Shape[3])*(c.extent(2, columns, f.Shape[4])*side+8))
	shared := 2 * jit.CeilDiv(stage, stageAlignment) * stageAlignment
	if c.resident(shared) == 0 {
		return nil
	}
	roles := f.Shape[0] / side * f.Shape[1] / side * f.Shape[2]
	parts := sliceCount(c.spatialTiles(thinTile{h: rows, w: columns}), columns, c.Info.Multiprocessors/roles)
	return []jit.Variant{c.variant("tf32_hopper", fmt.Sprintf("%d columns", columns), jit.Dim{roles * parts}, warpgroup*f.Shape[3],
		jit.Defines{"TILE_W": columns, "SLICES": parts, "SHARED": shared})}
}
