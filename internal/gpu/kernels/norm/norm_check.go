package norm

import (
	"math"
	"slices"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// checkBatchNorm writes the [op.Sample] values of a batch norm.
func checkBatchNorm(b *jit.Builder, k *op.Key) {
	// The stages of norm_check.cu, and the number of its sums.
	const mean, variance, gradients, sample, sums = 0, 1, 2, 3, 9
	const threads, valuesPerThread = op.SamplesPerChannel, 16

	x, groups := &k.Operands[op.X], k.Axis/op.SamplesPerChannel
	if x.Len() == 0 || groups == 0 {
		b.Set(jit.Operand(op.Index), 0, k.Operands[op.Index].Bytes())
		return
	}
	values := x.Len() / x.Shape[1]
	plane := values / x.Shape[0]
	parts := min(jit.CeilDiv(values, threads*valuesPerThread), threads) // a thread reads one partial sum

	view := func(s op.Slot) jit.Fields {
		d := &k.Operands[s]
		strides := [3]int{0, 1, 0}
		switch {
		case d.Rank > 1 && d.Is(op.ChannelsFirst):
			strides = [3]int{x.Shape[1] * plane, plane, 1}
		case d.Rank > 1:
			strides = [3]int{x.Shape[1] * plane, 1, x.Shape[1]}
		}
		return jit.Fields{"data", jit.OptionalOperand(k, s), "narrow", d.DType == x.DType, "strides", strides, "roundoff", op.Roundoff(d.DType)}
	}
	params := jit.Fields{
		"x", view(op.X), "y", view(op.Y), "residual", view(op.Residual), "dx", view(op.DX), "dy", view(op.DY),
		"weight", view(op.W), "bias", view(op.Bias), "dweight", view(op.DW), "dbias", view(op.DBias),
		"running_mean", view(op.RunningMean), "running_var", view(op.RunningVar), "mean", view(op.Mean), "invstd", view(op.InvStd),
		"signs", jit.OptionalOperand(k, op.Signs), "scale", jit.OptionalOperand(k, op.Scale), "shift", jit.OptionalOperand(k, op.Shift),
		"given", jit.OptionalOperand(k, op.Sums), "samples", op.Index, "sums", b.Reserve(groups * sums * parts * op.Float64.Size()),
		"channels", x.Shape[1], "plane", plane, "values", values, "groups", groups, "parts", parts,
		"training", k.Has(op.Training), "gradient", k.Has(op.Gradient), "relu", k.Fn == op.ReLU,
		"epsilon", jit.Scalar(0), "roundoff", op.Roundoff(op.Accumulator(x.DType)), "seed", jit.Seed(),
	}

	run := func(stage, blocks int) {
		b.Launch(jit.Launch{Sources: sources, File: "norm_check.cu", Name: "safednn_norm_check", Defines: jit.Defines{"T": x.DType},
			Grid: jit.Dim{blocks, min(groups, math.MaxUint16), jit.CeilDiv(groups, math.MaxUint16)}, Block: jit.Dim{threads}},
			slices.Concat(params, jit.Fields{"stage", stage}))
	}
	if k.Has(op.Training) {
		run(mean, parts)
		run(variance, parts)
	}
	if k.Has(op.Gradient) {
		run(gradients, parts)
	}
	run(sample, 1)
}
