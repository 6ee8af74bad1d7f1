package kernels

import (
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/op"
)

// convPasses are the endings of the kernels' names.
var convPasses = map[op.Kind]string{op.ConvForward: "forward", op.ConvData: "data", op.ConvWeight: "weight"}

// conv lowers a convolution, or its check, to kernels that take every size at run time.
func (b *builder) conv(k *op.Key) {
	pass, outputs := convPasses[k.Kind], k.Operands[k.Kind.Output()].Len()
	if k.Has(op.Check) {
		b.convCheck(k, pass, outputs)
		return
	}
	// A weight gradient has few outputs and long sums, so it is cut into slices until its threads fill a GPU.
	const threads, shortestSlice = 1 << 19, 64
	partial, slices := driver.Arg{}, 1
	if k.Kind == op.ConvWeight && outputs > 0 {
		slices = max(min(threads/outputs, k.Terms()/shortestSlice), 1)
	}
	if slices > 1 {
		partial = b.reserveSlices(k, slices)
	}
	b.launch(launch{
		file: "conv_direct.cu", name: "safednn_conv_direct_" + pass, defines: defines{"T": k.Operands[op.W].DType},
		grid: dim{min(ceilDiv(outputs*slices, 256), 1<<20)}, block: dim{256},
	}, convArgs(k, convAddend(k)), partial, slices)
	if slices > 1 {
		b.sumSlices(k, partial, slices)
	}
}

func (b *builder) convCheck(k *op.Key, pass string, outputs int) {
	if outputs == 0 {
		b.set(operand(op.Index), 0, k.Operands[op.Index].Bytes())
		return
	}
	warps := min(k.Terms()/1024+1, 16)
	b.launch(launch{
		file: "conv_check.cu", name: "safednn_conv_check_" + pass, defines: defines{"T": k.Operands[op.W].DType},
		grid: dim{k.Axis}, block: dim{32 * warps},
	}, convArgs(k, op.Residual), op.Index, seed())
}

// reserveSlices returns room for partial weight gradients, each laid out like W.
func (b *builder) reserveSlices(k *op.Key, slices int) driver.Arg {
	w := &k.Operands[op.W]
	return b.reserve(slices * w.Len() * op.Accumulator(w.DType).Size())
}

// sumSlices finishes a weight gradient from its partial sums.
func (b *builder) sumSlices(k *op.Key, partial driver.Arg, slices int) {
	w, sharers := &k.Operands[op.W], min(ceilDiv(slices, 8), 32)
	across := max(8/sharers, 1) * 32
	b.launch(launch{
		file: "conv_slices.cu", name: "safednn_conv_slices", defines: defines{"T": w.DType},
		grid: dim{ceilDiv(w.Len(), across)}, block: dim{across, sharers},
	}, op.W, partial, w.Len(), slices, k.Has(op.Accumulate))
}

// convAddend returns the operand, perhaps absent, that is added to a convolution's result.
func convAddend(k *op.Key) op.Slot {
	if k.Has(op.Accumulate) {
		return k.Kind.Output()
	}
	return op.Residual
}

// convArgs are the words with which the Params of conv_direct.cu and conv_check.cu begin.
func convArgs(k *op.Key, addend op.Slot) []any {
	var args []any
	for _, s := range []op.Slot{op.X, op.W, op.Y, addend} {
		var d op.Desc
		if k.Operands[s].Present() {
			d = k.Operands[s].Volume()
		}
		args = append(args, optionalOperand(k, s), d.Shape[:5], d.Strides[:5])
	}
	return append(args, optionalOperand(k, op.Bias), k.Stride, k.Pad, k.Dilation, k.Groups, k.Fn == op.ReLU)
}

// optionalOperand is an operand's address, or null if the key lacks it, whatever the call holds in its slot.
func optionalOperand(k *op.Key, s op.Slot) driver.Arg {
	if !k.Operands[s].Present() {
		return driver.Arg{}
	}
	return operand(s)
}
