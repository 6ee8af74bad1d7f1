package conv

import (
	"slices"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// The sizes of conv_image.cu.
const (
	imageThreads, imageBlocks = 128, 4 // the second on a multiprocessor
	imageTileH, imageTileW    = 8, 16
	imageFilters              = 64
)

// imageTile returns the rows and columns of X under a tile of conv_image.cu, and the bytes of shared memory that it needs.
func imageTile(k *op.Key) (rows, columns, shared int) {
	const pixelBytes, offsetBytes = 8, 4
	w := k.Operands[op.W].Volume()
	rows = (imageTileH-1)*k.Stride[1] + (w.Shape[3]-1)*k.Dilation[1] + 1
	columns = (imageTileW-1)*k.Stride[2] + (w.Shape[4]-1)*k.Dilation[2] + 1
	taps := 4 * jit.CeilDiv(w.Shape[3]*w.Shape[4], 4)
	return rows, columns, taps*(imageFilters*pixelBytes+offsetBytes) + rows*columns*pixelBytes
}

// isImageLayer reports whether conv_image.cu takes k, as it does the first layer of most networks in half precision.
func isImageLayer(l *jit.Library, k *op.Key) bool {
	const farthest = 1 << 10
	if k.Kind != op.ConvForward || k.PreparesInput() || k.Operands[op.W].Rank != 4 || k.Products() == 0 || l.Info.Capability < 80 {
		return false
	}
	x, w, y := k.Operands[op.X].Volume(), k.Operands[op.W].Volume(), k.Operands[op.Y].Volume()
	geometry := slices.Concat(k.Stride[:], k.Dilation[:], k.Pad[:], w.Shape[2:5])
	if x.DType.Size() != 2 || x.Shape[1] > 4 || k.Groups > 1 || alignedRun(&y, 1) < 8 || k.Operands[convAddend(k)].Present() ||
		slices.Max(geometry) > farthest || slices.Min(geometry) < 0 {
		return false
	}
	_, _, shared := imageTile(k)
	longest := max(x.Shape[3], x.Shape[4], y.Shape[1], y.Shape[3], y.Shape[4])
	return shared <= maxStaticShared && longest <= maxFixedIndex/farthest && y.Len()/y.Shape[1] <= maxFixedIndex
}

func imageLayer(b *jit.Builder, k *op.Key) {
	y := k.Operands[op.Y].Volume()
	rows, columns, shared := imageTile(k)
	tiles := y.Shape[0] * jit.CeilDiv(y.Shape[3], imageTileH) * jit.CeilDiv(y.Shape[4], imageTileW)
	parts := jit.CeilDiv(y.Shape[1], imageFilters)
	epilogue, dense := b.Epilogue(k), withoutGaps(y)
	b.Launch(jit.Launch{
		Sources: sources, File: "conv_image.cu", Name: "safednn_conv_image", Generated: epilogue.Headers,
		Defines: jit.Defines{"T": y.DType, "CHANNELS": k.Operands[op.X].Shape[1]}, Shared: shared,
		Grid: jit.Dim{min(tiles, jit.CeilDiv(imageBlocks*b.Info.Multiprocessors, parts)), parts}, Block: jit.Dim{imageThreads},
	}, append(convParams(k, op.Residual, asArray), "rows", rows, "columns", columns, "dense", dense.Strides[:5], "epilogue", epilogue.Fields))
}
