package conv

import (
	"slices"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// Those of conv_expand.cu: the channels of a group, and the warps of a block.
const expandWidth, expandWarps = 32, 4

// expandTile is a block's outputs in conv_expand.cu, and the rows of a thread's patch.
type expandTile struct{ h, w, patchH int }

// Expand lowers an op.Expand for a GPU of some size. It needs sm_80.
func Expand(b *jit.Builder, k *op.Key, multiprocessors int) {
	x, y, shares := &k.Operands[op.X], &k.Operands[op.Y], k.MeanShares()
	t, groups := chooseExpandTile(k, multiprocessors, b.Info.SharedMemory), jit.CeilDiv(y.Shape[1], expandWidth)
	parts := groups // with no first layer they have no inputs in common
	if k.Operands[op.W].Present() {
		parts = expandParts(t.count(y), groups, multiprocessors)
	}
	fixed, shared := t.shared(k)
	blocks := 4
	if k.Operands[op.W].Shape[1] > 48 { // the first layer's weights need more registers
		blocks = 3
	}
	epilogue, count := b.Epilogue(k), shares.Shape[2]*shares.Shape[3]
	b.Launch(jit.Launch{
		Sources: sources, File: "conv_expand.cu", Name: "safednn_conv_expand", Generated: epilogue.Headers,
		Grid: jit.Dim{y.Shape[0] * parts, jit.CeilDiv(y.Shape[3], t.w), jit.CeilDiv(y.Shape[2], t.h)}, Block: jit.Dim{32 * expandWarps}, Shared: shared,
		Defines: jit.Defines{
			"T": y.DType, "SHARE": shares.DType, "ACTIVATION": activation(k.Fn), "INPUTS": k.Operands[op.W].Shape[1], "CHANNELS": y.Shape[1],
			"TAPS": k.Operands[op.SecondW].Shape[2], "STRIDE": k.Stride[1], "MEANS": k.Operands[op.Mean].Present(),
			"TILE_H": t.h, "TILE_W": t.w, "PATCH_H": t.patchH, "BLOCKS": blocks, "SHARED": fixed,
		},
	}, slices.Concat(twoLayerFields(k), jit.Fields{"means", jit.OptionalOperand(k, op.Mean),
		"in_h", x.Shape[2], "in_w", x.Shape[3], "out_h", y.Shape[2], "out_w", y.Shape[3], "pad_h", k.Pad[1], "pad_w", k.Pad[2],
		"shares", count, "share_scale", float64(count) / float64(y.Shape[2]*y.Shape[3]), "parts", parts, "epilogue", epilogue.Fields}))
}

// chooseExpandTile returns a large tile, which repeats less of the first layer, if there are enough of those to fill the GPU.
// The table's limits make the small one fit.
func chooseExpandTile(k *op.Key, multiprocessors, room int) expandTile {
	const side = op.ShareSide
	y, large := &k.Operands[op.Y], expandTile{2 * side, 2 * side, 2}
	if k.Stride[1] > 1 {
		large = expandTile{side, 2 * side, 1}
	}
	_, shared := large.shared(k)
	if y.Shape[3] > side && 2*shared <= room && large.count(y)*jit.CeilDiv(y.Shape[1], expandWidth) > multiprocessors {
		return large
	}
	return expandTile{side, side, 1}
}

// expandParts returns how many blocks share the groups of a tile. Each spends a third of a group's time on its inputs,
// and a lone block on a multiprocessor is no faster than two.
func expandParts(tiles, groups, multiprocessors int) int {
	duration := func(parts int) int {
		return max(jit.CeilDiv(tiles*parts, multiprocessors), 2) * (3*jit.CeilDiv(groups, parts) + 1)
	}
	best := 1
	for parts := 2; parts <= groups; parts++ {
		if duration(parts) < duration(best) {
			best = parts
		}
	}
	return best
}

func (t expandTile) count(y *op.Desc) int {
	return y.Shape[0] * jit.CeilDiv(y.Shape[2], t.h) * jit.CeilDiv(y.Shape[3], t.w)
}

// shared returns the bytes of the struct Shared before its inputs, and with them.
func (t expandTile) shared(k *op.Key) (fixed, all int) {
	x, inputs, taps := &k.Operands[op.X], k.Operands[op.W].Shape[1], k.Operands[op.SecondW].Shape[2]
	rows, columns, rowBytes := (t.h-1)*k.Stride[1]+taps, (t.w-1)*k.Stride[1]+taps, 32*jit.CeilDiv(inputs, 16)+16
	fixed = expandWidth * (2*rows*columns + rowBytes + 4*(taps*taps+2) + 4*expandWarps)
	return fixed, fixed + jit.Bit(inputs > 0)*rowBytes*min(rows, x.Shape[2])*min(columns, x.Shape[3])
}
