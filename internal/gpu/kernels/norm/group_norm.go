package norm

import (
	"cmp"
	"math"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/elementwise"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// Group lowers an op.GroupNorm.
func Group(b *jit.Builder, k *op.Key) {
	if groupInVectors(b, k) {
		return
	}
	x, y := &k.Operands[op.X], &k.Operands[op.Y]
	if !y.Present() || y.IsDense() {
		lower(b, k, x.Shape[0], k.Groups, false)
		return
	}
	// The kernels of batch norm write only dense tensors.
	dense, scratch := *k, b.Reserve(x.Bytes())
	dense.Operands[op.Y] = x.Like(y.DType, x.Layout())
	b.Redirect(map[op.Slot]driver.Arg{op.Y: scratch}, func() { Group(b, &dense) })
	elementwise.Cast(b, jit.Operand(op.Y), y, scratch, &dense.Operands[op.Y])
}

// pixelPitch returns the distance between the pixels of a sample, if their channels are whole aligned vectors of eight.
func pixelPitch(d *op.Desc) (pitch int, ok bool) {
	pitch, next := d.Strides[d.Rank-1], d.Strides[d.Rank-1]
	for axis := d.Rank - 1; axis >= 2; axis-- {
		if d.Strides[axis] != next {
			return 0, false
		}
		next *= d.Shape[axis]
	}
	return pitch, d.Rank > 2 && d.Strides[1] == 1 && d.Align == op.MaxAlign && (d.Shape[1]|pitch|d.Strides[0])%8 == 0
}

// groupInVectors lowers to group_norm.cu, and reports whether it could.
func groupInVectors(b *jit.Builder, k *op.Key) bool {
	const (
		threads, vector = 512, 8
		mostSteps       = 512 // of a thread, above which sums in float32 lose accuracy
		mostPixels      = 1 << 28
		mostChannels    = 1024 // which leaves room in shared memory
	)
	x, y := &k.Operands[op.X], &k.Operands[op.Y]
	if k.Has(op.Gradient) || x.DType.Size() != 2 || x.Len() == 0 {
		return false
	}
	samples, channels := x.Shape[0], x.Shape[1]
	pixels := x.Len() / (samples * channels)
	_, readable := pixelPitch(x)
	pitch, writable := pixelPitch(y)
	samplesOutermost := min(samples, pixels) == 1 || y.Strides[0] > pitch // as the epilogue counts its positions
	if !readable || !writable || !samplesOutermost || channels > mostChannels || samples > math.MaxUint16 || pixels > mostPixels {
		return false
	}
	// Every block of the second kernel reads all the partial moments, so the first has few.
	steps, resident := jit.CeilDiv(pixels, threads/(channels/vector)), max(b.Info.Multiprocessors/samples, 1)
	parts := max(min(resident, steps/4), 1)
	if steps > parts*mostSteps {
		return false
	}
	epilogue := b.Epilogue(k)
	kernel := jit.Launch{Sources: sources, File: "group_norm.cu", Name: "safednn_group_norm_moments", Generated: epilogue.Headers,
		Grid: jit.Dim{parts, samples}, Block: jit.Dim{threads},
		Defines: jit.Defines{"ELEMENT": x.DType, "CHANNELS": channels, "GROUPS": k.Groups, "THREADS": threads,
			"WEIGHT_T": cmp.Or(k.Operands[op.W].DType, op.Float32), "BIAS_T": cmp.Or(k.Operands[op.Bias].DType, op.Float32)}}
	params := jit.Fields{"x", op.X, "y", op.Y, "weight", jit.OptionalOperand(k, op.W), "bias", jit.OptionalOperand(k, op.Bias),
		"mean", jit.OptionalOperand(k, op.Mean), "invstd", jit.OptionalOperand(k, op.InvStd),
		"partials", b.Reserve(samples * parts * k.Groups * 2 * op.Float64.Size()), "parts", parts, "pixels", pixels,
		"y_pitch", pitch, "y_sample", y.Strides[0], "epsilon", jit.Scalar(0), "share", 1 / float64(pixels*channels/k.Groups), "epilogue", epilogue.Fields}
	b.Launch(kernel, params)
	kernel.Name, kernel.Grid[0] = "safednn_group_norm", min(resident, steps)
	b.Launch(kernel, params)
	return true
}
