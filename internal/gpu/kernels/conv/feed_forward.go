package conv

import (
	"cmp"
	"slices"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// FeedForward lowers an op.FeedForward.
func FeedForward(b *jit.Builder, k *op.Key) {
	const tileRows, chunk, mostTeams = 64, 64, 2
	if b.Info.Capability != 90 {
		b.Fail("a %v needs sm_90", k.Kind)
		return
	}
	x := &k.Operands[op.X]
	channels, hidden := x.Shape[1], k.Operands[op.W].Shape[0]
	rows, depth := x.Len()/channels, jit.VectorFor(channels, 64)
	tiles := jit.CeilDiv(rows, tileRows)
	teams, blocks := min(jit.CeilDiv(tiles, b.Resident(1)), mostTeams), min(tiles, b.Resident(1))
	stageBytes, otherBytes := 2*chunk*channels*x.DType.Size()+16, 8*hidden+4*channels
	stages := min(hidden/chunk, (b.Info.SharedMemory-otherBytes)/stageBytes)
	shared, epilogue := stages*stageBytes+otherBytes, b.Epilogue(k)
	epilogue.Headers["products.cuh"] = jit.RegisterProduct(x.DType, chunk)
	if channels != chunk {
		epilogue.Headers["products.cuh"] += jit.RegisterProduct(x.DType, channels)
	}
	weights := func(s op.Slot, rows, terms, boxRows, boxTerms int) jit.TensorMap {
		axes := []driver.MapAxis{{Size: terms, Stride: 1, Box: boxTerms}, {Size: rows, Stride: terms, Box: boxRows}}
		return jit.TensorMap{TensorMap: driver.TensorMap{Axes: axes}, Address: jit.Operand(s)}
	}
	optional := func(s op.Slot) driver.Arg { return jit.OptionalOperand(k, s) }
	b.Launch(jit.Launch{
		Sources: sources, File: "feed_forward_hopper.cu", Name: "safednn_feed_forward", Generated: epilogue.Headers,
		Grid: jit.Dim{blocks}, Block: jit.Dim{128 * teams}, Shared: shared,
		Maps: []jit.TensorMap{weights(op.W, hidden, channels, chunk, depth), weights(op.SecondW, channels, hidden, channels, chunk)},
		Defines: jit.Defines{"T": x.DType, "ACTIVATION": activation(k.Fn), "CHANNELS": channels, "HIDDEN": hidden, "DEPTH": depth,
			"TEAMS": teams, "STAGES": stages, "SHARED": shared,
			"NORM_T": cmp.Or(k.Operands[op.NormW].DType, x.DType), "NORMALIZES": k.Operands[op.NormW].Present(), "RESIDUAL": k.Operands[op.Residual].Present()},
	}, slices.Concat(twoLayerFields(k), jit.Fields{"residual", optional(op.Residual), "norm_weight", optional(op.NormW), "norm_bias", optional(op.NormBias),
		"eps", jit.Scalar(0), "rows", rows, "turns", jit.CeilDiv(tiles, blocks*teams), "epilogue", epilogue.Fields}))
}
