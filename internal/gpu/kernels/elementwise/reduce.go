package elementwise

import (
	"slices"

	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// Reduce lowers an op.Reduce whose sums are multiplied by scale, a kernel argument.
func Reduce(b *jit.Builder, k *op.Key, scale any) {
	a, out := &k.Operands[op.A], k.Operands[op.Out]
	if out.Len() == 0 {
		return
	}
	if sumsSmallPlanes(k) {
		reducePlanes(b, k, scale)
		return
	}
	f, order := newInputs(b, k), jit.MemoryOrder(a)
	f.width = jit.ViewWidth(a.DType, k.Operands[op.B].DType, k.Operands[op.C].DType)
	summed := order.Without(jit.LogicalOrder(&out)...)
	kept := order.Without(summed...)
	outputs, terms := out.Len(), summed.Size(a)
	columns := len(kept) > 0 && kept[0] == order[0]

	// A team's lanes each take a few steps at least, and blocks share the terms only to fill the GPU.
	const steps = 4
	teams, perStep := outputs, f.width
	order = slices.Concat(summed, kept)
	if columns {
		teams, perStep, order = jit.CeilDiv(outputs, f.width), 1, slices.Concat(kept, summed)
	}
	block, perBlock := b.TeamBlock(teams, jit.CeilDiv(terms, steps*perStep), !columns)
	blocks, round := jit.CeilDiv(teams, perBlock), block[1]*perStep*steps
	rounds := max(jit.CeilDiv(terms, round), 1)
	share := round * max(jit.CeilDiv(rounds, max(b.Resident(4)/blocks, 1)), min(rounds, 2))
	shares := max(jit.CeilDiv(terms, share), 1)

	whole := columns && outputs%f.width == 0 || !columns && (terms%f.width == 0 || outputs == 1)
	isPacked := func(s op.Slot) bool {
		return whole && (!k.Operands[s].Present() || order.Packing(&k.Operands[s], f.width) == jit.Packed)
	}
	partials := b.Reserve(jit.Bit(shares > 1) * outputs * shares * f.Number.Size())
	params := jit.Fields{"outputs", outputs, "terms", terms, "share", share, "shares", shares,
		"packs", isPacked(op.A), "all_packed", isPacked(op.A) && isPacked(op.B) && isPacked(op.C), "accumulate", k.Has(op.Accumulate),
		"scale", scale, "partials", partials, "out", f.View(op.Out, &out, kept, f.width), "in", f.fields(allIn(order))}
	pass := f.launch("reduce", jit.Defines{"TO": out.DType, "COLUMNS": columns})
	pass.Grid, pass.Block = jit.Dim{blocks, shares}, block
	b.Launch(pass, params)
	if shares > 1 {
		pass = pass.Then("safednn_reduce_finish")
		pass.Block, perBlock = b.TeamBlock(outputs, jit.CeilDiv(shares, steps), true)
		pass.Grid = jit.Dim{jit.CeilDiv(outputs, perBlock)}
		b.Launch(pass, params)
	}
}

// sumsSmallPlanes reports whether reduce_planes.cu takes a Reduce.
func sumsSmallPlanes(k *op.Key) bool {
	const mostPositions, mostChannels = 1024, 1 << 16
	a, out := &k.Operands[op.A], &k.Operands[op.Out]
	plain := k.Fn == op.Identity && !k.Has(op.Accumulate|op.Gradient) && !k.Operands[op.B].Present() && !k.Operands[op.C].Present()
	single := a.DType.IsFloat() && a.DType != op.Float64 && out.DType != op.Float64
	if !plain || !single || a.Rank < 3 || a.Len() == 0 || !a.Is(op.ChannelsLast) || a.Align < op.MaxAlign || !out.IsDense() {
		return false
	}
	return [2]int(out.Shape[:]) == [2]int(a.Shape[:]) && out.Len() == a.Shape[0]*a.Shape[1] && a.Len()/out.Len() <= mostPositions &&
		a.Shape[1]%8 == 0 && a.Shape[1] <= mostChannels && out.Len() <= jit.NarrowLimit
}

func reducePlanes(b *jit.Builder, k *op.Key, scale any) {
	const lanes, depth = 8, 32
	a, out := &k.Operands[op.A], &k.Operands[op.Out]
	packs, positions, ahead := a.Shape[1]*a.DType.Size()/op.MaxAlign, a.Len()/out.Len(), 8
	if positions <= 2*depth {
		ahead = 2
	}
	b.Launch(jit.Launch{
		Sources: sources, File: "reduce_planes.cu", Name: "safednn_reduce_planes", Defines: jit.Defines{"FROM": a.DType, "TO": out.DType, "AHEAD": ahead},
		Grid: jit.Dim{a.Shape[0], jit.CeilDiv(packs, lanes)}, Block: jit.Dim{lanes * depth},
	}, jit.Fields{"in", op.A, "out", op.Out, "packs", packs, "positions", positions, "scale", scale})
}
