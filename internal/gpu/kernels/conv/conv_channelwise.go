package conv

import (
	"slices"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// IsChannelwise reports whether the general lowering of k is the quick one, for a depthwise forward pass.
func IsChannelwise(k *op.Key) bool {
	const widest, farthest = 16, 1 << 10
	if k.Kind != op.ConvForward || k.Groups < 2 || k.Products() == 0 {
		return false
	}
	w := k.Operands[op.W].Volume()
	geometry := slices.Concat(k.Stride[:], k.Dilation[:], k.Pad[:])
	return w.Shape[1] == 1 && w.Shape[4] <= widest && slices.Max(geometry) <= farthest && slices.Min(geometry) >= 0 &&
		k.Operands[op.Y].Len() <= maxFixedIndex
}

func channelwise(b *jit.Builder, k *op.Key) {
	w, y := k.Operands[op.W].Volume(), k.Operands[op.Y].Volume()
	rows := 4
	if y.Shape[3] == 1 {
		rows = 1
	}
	var reaches []int
	for axis := range 3 {
		reaches = append(reaches, (y.Shape[2+axis]+rows)*k.Stride[axis]+w.Shape[2+axis]*k.Dilation[axis])
	}
	ix, epilogue, bands := b.Indexing(k, reaches...), b.Epilogue(k), jit.CeilDiv(y.Shape[3], rows)
	items, dense := y.Len()/y.Shape[3]*bands, withoutGaps(y)
	b.Launch(jit.Launch{
		Sources: sources, File: "conv_channelwise.cu", Name: "safednn_conv_channelwise", Generated: epilogue.Headers,
		Defines: ix.With(jit.Defines{"T": w.DType, "TAPS_W": w.Shape[4], "ROWS": rows, "LAST": !y.Is(op.ChannelsFirst)}),
		Grid:    jit.Dim{jit.CeilDiv(items, 256)}, Block: jit.Dim{256},
	}, append(convParams(k, convAddend(k), asArray), "items", items,
		"channels", ix.Divisor(y.Shape[1]), "planes", ix.Divisor(y.Shape[2]), "bands", ix.Divisor(bands), "columns", ix.Divisor(y.Shape[4]),
		"filters", ix.Divisor(y.Shape[1]/k.Groups),
		"dense", jit.Fields{"data", jit.Null(), "size", dense.Shape[:5], "stride", dense.Strides[:5]}, "epilogue", epilogue.Fields))
}
