package kernels

import (
	"math"

	"github.com/safednn/safednn/internal/op"
)

// checkBatchNorm writes the [op.Sample] values of a batch norm.
func (b *builder) checkBatchNorm(k *op.Key) {
	// The stages of cuda/norm_check.cu, and the number of its sums.
	const mean, variance, gradients, sample, sums = 0, 1, 2, 3, 9
	const threads, valuesPerThread = op.SamplesPerChannel, 16

	x, groups := &k.Operands[op.X], k.Axis/op.SamplesPerChannel
	if x.Len() == 0 || groups == 0 {
		b.set(operand(op.Index), 0, k.Operands[op.Index].Bytes())
		return
	}
	values := x.Len() / x.Shape[1]
	plane := values / x.Shape[0]
	parts := min(ceilDiv(values, threads*valuesPerThread), threads) // a thread reads one partial sum

	var args []any
	for _, s := range []op.Slot{op.X, op.Y, op.Residual, op.DX, op.DY, op.W, op.Bias, op.DW, op.DBias,
		op.RunningMean, op.RunningVar, op.Mean, op.InvStd} {
		d := &k.Operands[s]
		strides := [3]int{0, 1, 0}
		switch {
		case d.Rank > 1 && d.Is(op.ChannelsFirst):
			strides = [3]int{x.Shape[1] * plane, plane, 1}
		case d.Rank > 1:
			strides = [3]int{x.Shape[1] * plane, 1, x.Shape[1]}
		}
		args = append(args, optionalOperand(k, s), d.DType == x.DType, strides, op.Roundoff(d.DType))
	}
	args = append(args, optionalOperand(k, op.Signs), op.Index, b.reserve(groups*sums*parts*op.Float64.Size()), x.Shape[1], plane, values, groups, parts,
		k.Has(op.Training), k.Has(op.Gradient), k.Fn == op.ReLU, scalar(0), op.Roundoff(op.Accumulator(x.DType)), seed())

	run := func(stage, blocks int) {
		b.launch(launch{file: "norm_check.cu", name: "safednn_norm_check", defines: defines{"T": x.DType},
			grid: dim{blocks, min(groups, math.MaxUint16), ceilDiv(groups, math.MaxUint16)}, block: dim{threads}}, args, stage)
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
