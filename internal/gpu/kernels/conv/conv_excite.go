package conv

import (
	"cmp"
	"slices"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// Excite lowers an op.Excite.
func Excite(b *jit.Builder, k *op.Key) {
	const threads = 256
	x, y, epilogue := &k.Operands[op.X], &k.Operands[op.Y], b.Epilogue(k)
	b.Launch(jit.Launch{
		Sources: sources, File: "conv_excite.cu", Name: "safednn_conv_excite", Generated: epilogue.Headers,
		Grid: jit.Dim{x.Shape[0] * jit.CeilDiv(y.Shape[1], threads)}, Block: jit.Dim{threads},
		Defines: jit.Defines{"T": y.DType, "FROM": x.DType, "ACTIVATION": activation(k.Fn),
			"CHANNELS": x.Shape[1], "HIDDEN": k.Operands[op.W].Shape[0], "OUTPUTS": y.Shape[1], "THREADS": threads},
	}, slices.Concat(twoLayerFields(k), jit.Fields{"positions", x.Len() / x.Shape[0] / x.Shape[1], "epilogue", epilogue.Fields}))
}

// twoLayerFields are those with which the Params of conv_excite.cu and conv_expand.cu begin.
func twoLayerFields(k *op.Key) jit.Fields {
	return jit.Fields{"in", op.X, "first", jit.OptionalOperand(k, op.W), "first_bias", jit.OptionalOperand(k, op.Bias),
		"second", op.SecondW, "second_bias", jit.OptionalOperand(k, op.SecondBias), "out", op.Y}
}

// activation returns the macro ACTIVATION of activation.cuh.
func activation(fn op.Fn) string {
	formula := fn.Formula(false)
	return cmp.Or(formula.Half, formula.CUDA)
}
