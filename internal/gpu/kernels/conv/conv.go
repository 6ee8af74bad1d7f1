package conv

import (
	"cmp"
	"maps"
	"strings"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// convPasses are the endings of the kernels' names.
var convPasses = map[op.Kind]string{op.ConvForward: "forward", op.ConvData: "data", op.ConvWeight: "weight"}

// forPass returns the macros of a file that has a kernel for each pass.
func forPass(k *op.Key) jit.Defines {
	return jit.Defines{"T": k.Operands[op.W].DType, "PASS_" + strings.ToUpper(convPasses[k.Kind]): true}
}

// BeatsHeuristics reports whether [Lower] gives a better first plan than cuDNN's first choice. That can take 60 times as
// long as the tuned plan for a 3-D depthwise layer, and 7 times for a network's first.
func BeatsHeuristics(l *jit.Library, k *op.Key) bool {
	return IsChannelwise(k) && k.Operands[op.W].Rank == 5 || isImageLayer(l, k)
}

// Lower lowers a convolution, or its check, to kernels that take every size at run time.
func Lower(b *jit.Builder, k *op.Key) {
	pass, outputs := convPasses[k.Kind], k.Operands[k.Kind.Output()].Len()
	if k.Has(op.Check) {
		check(b, k, pass, outputs)
		return
	}
	if isImageLayer(b.Library, k) {
		imageLayer(b, k)
		return
	}
	if IsChannelwise(k) {
		channelwise(b, k)
		return
	}
	// A weight gradient has few outputs and long sums, so it is cut into slices until its threads fill a GPU.
	const threads, shortestSlice = 1 << 19, 64
	partial, slices := driver.Arg{}, 1
	if k.Kind == op.ConvWeight && outputs > 0 {
		slices = max(min(threads/outputs, k.Terms()/shortestSlice), 1)
	}
	if slices > 1 {
		partial = reserveSlices(b, k, slices)
	}
	prologue, epilogue, dense := b.Prologue(k), b.Epilogue(k), withoutGaps(k.Operands[k.Kind.Output()].Volume())
	maps.Copy(epilogue.Headers, prologue.Headers)
	b.Launch(jit.Launch{
		Sources: sources, File: "conv_direct.cu", Name: "safednn_conv_direct_" + pass, Defines: forPass(k),
		Grid: jit.Dim{min(jit.CeilDiv(outputs*slices, 256), 1<<20)}, Block: jit.Dim{256}, Generated: epilogue.Headers,
	}, append(convParams(k, convAddend(k), byName), "partial", partial, "slices", slices, "dense", byName(dense.Strides[:5]),
		"prologue", prologue.Fields, "epilogue", epilogue.Fields))
	if slices > 1 {
		sumSlices(b, k, partial, slices)
	}
}

// withoutGaps returns the dense tensor whose axes lie in the order of d's. Its offsets are an epilogue's positions.
func withoutGaps(d op.Desc) op.Desc {
	stride := 1
	for _, axis := range jit.MemoryOrder(&d) {
		d.Strides[axis] = stride
		stride *= d.Shape[axis]
	}
	return d
}

func check(b *jit.Builder, k *op.Key, pass string, outputs int) {
	if outputs == 0 {
		b.Set(jit.Operand(op.Index), 0, k.Operands[op.Index].Bytes())
		return
	}
	warps, dtype := min(k.Terms()/1024+1, 16), k.Operands[op.W].DType
	defines := forPass(k)
	defines["SCALE_T"], defines["SHIFT_T"] = cmp.Or(k.Operands[op.Scale].DType, dtype), cmp.Or(k.Operands[op.Shift].DType, dtype)
	vectors := func(s op.Slot) jit.Fields {
		return jit.Fields{"data", jit.OptionalOperand(k, s), "stride", k.Operands[s].Strides[:2]}
	}
	b.Launch(jit.Launch{
		Sources: sources, File: "conv_check.cu", Name: "safednn_conv_check_" + pass, Defines: defines,
		Grid: jit.Dim{k.Axis}, Block: jit.Dim{32 * warps},
	}, append(convParams(k, op.Residual, asArray), "samples", op.Index, "seed", jit.Seed(), "signs", jit.OptionalOperand(k, op.Signs),
		"scale", vectors(op.Scale), "shift", vectors(op.Shift), "rectified", k.Has(op.Rectified),
		"norm", finishingFields(k), "norm_rows", k.Operands[op.Scale].Shape[0], "roundoff", op.Roundoff(dtype)))
}

// reserveSlices returns room for partial weight gradients, each laid out like W.
func reserveSlices(b *jit.Builder, k *op.Key, slices int) driver.Arg {
	w := &k.Operands[op.W]
	return b.Reserve(slices * w.Len() * op.Accumulator(w.DType).Size())
}

// sumSlices finishes a weight gradient from its partial sums.
func sumSlices(b *jit.Builder, k *op.Key, partial driver.Arg, slices int) {
	w, sharers := &k.Operands[op.W], min(jit.CeilDiv(slices, 8), 32)
	across := max(8/sharers, 1) * 32
	b.Launch(jit.Launch{
		Sources: sources, File: "conv_slices.cu", Name: "safednn_conv_slices", Defines: jit.Defines{"T": w.DType},
		Grid: jit.Dim{jit.CeilDiv(w.Len(), across)}, Block: jit.Dim{across, sharers},
	}, jit.Fields{"weights", op.W, "partial", partial, "count", w.Len(), "slices", slices, "accumulate", k.Has(op.Accumulate)})
}

// convAddend returns the operand, perhaps absent, that is added to a convolution's result.
func convAddend(k *op.Key) op.Slot {
	if k.Has(op.Accumulate) {
		return k.Kind.Output()
	}
	return op.Residual
}

// convParams are the fields with which the Params of conv_direct.cu, conv_channelwise.cu and conv_check.cu begin.
// They differ in how they hold one number for each axis.
func convParams(k *op.Key, addend op.Slot, axes func([]int) any) jit.Fields {
	tensor := func(s op.Slot) jit.Fields {
		var d op.Desc
		if k.Operands[s].Present() {
			d = k.Operands[s].Volume()
		}
		return jit.Fields{"data", jit.OptionalOperand(k, s), "size", axes(d.Shape[:5]), "stride", axes(d.Strides[:5])}
	}
	return jit.Fields{"x", tensor(op.X), "w", tensor(op.W), "y", tensor(op.Y), "residual", tensor(addend), "bias", jit.OptionalOperand(k, op.Bias),
		"stride", axes(k.Stride[:]), "pad", axes(k.Pad[:]), "dilation", axes(k.Dilation[:]), "groups", k.Groups, "relu", k.Fn == op.ReLU}
}

func asArray(values []int) any { return values }

// byName returns a Spatial of three values, or a Point of five.
func byName(values []int) any {
	names := []string{"n", "c", "d", "h", "w"}[5-len(values):]
	var fields jit.Fields
	for i, v := range values {
		fields = append(fields, names[i], v)
	}
	return fields
}
