package elementwise

import (
	"slices"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// Map lowers an op.Map, with its epilogue, to one kernel.
func Map(b *jit.Builder, k *op.Key) {
	out := &k.Operands[op.Out]
	in, order := newInputs(b, k), jit.MemoryOrder(out)
	in.width = jit.ViewWidth(append(in.streamed(), out.DType)...)
	for i, s := range in.Inputs {
		if t, ok := transposeOf(&k.Operands[s], order, in.width); ok {
			mapTiled(b, in, i, &t)
			return
		}
	}
	packs := order.Packing(out, in.width) == jit.Packed
	if k.Epilogue.Present() && packs && out.Len()%in.width == 0 {
		mapChain(b, in, order)
		return
	}
	b.Launch(in.launch("map", jit.Defines{"ACCUMULATE": k.Has(op.Accumulate)}).Cover(jit.CeilDiv(out.Len(), in.width)),
		jit.Fields{"n", out.Len(), "packs", packs, "out", in.View(op.Out, out, order, in.width), "in", in.fields(allIn(order))})
}

// mapChain compiles for the form of the operands too. A plain Map does not, so that a new shape seldom makes it wait.
func mapChain(b *jit.Builder, in *inputs, order jit.AxisOrder) {
	out, program := &in.key.Operands[op.Out], b.Epilogue(in.key)
	passes, packs := 1+jit.Bit(len(in.streamed()) <= 2), out.Len()/in.width
	threads := packs
	if packs > b.Resident(4)*jit.BlockThreads { // more than fill the GPU
		threads = min(jit.CeilDiv(packs, passes*jit.BlockThreads)*jit.BlockThreads, packs)
	}
	defines := jit.Defines{"WIDTH": in.width, "PASSES": passes, "OUT_FORM": order.OperandForm(out)}
	b.Launch(jit.Launch{Sources: sources, File: "map_chain.cu", Name: "safednn_map_chain", Defines: defines, Generated: program.Headers}.Cover(threads),
		jit.Fields{"packs", packs, "threads", threads, "out", in.FusedOperand(op.Out, out, order), "program", program.Fields})
}

// Epilogue applies the epilogue of an operation other than a Map, in place on its finished output.
func Epilogue(b *jit.Builder, k *op.Key) {
	m, out := k.EpilogueAsMap(), jit.Operand(k.Kind.Output())
	b.Redirect(map[op.Slot]driver.Arg{op.A: out, op.Out: out}, func() { Map(b, &m) })
}

// Prologue stores a convolution's input, after its prologue, at an address.
func Prologue(b *jit.Builder, k *op.Key, to driver.Arg) {
	m, addresses := k.PrologueAsMap(), map[op.Slot]driver.Arg{op.Out: to}
	for slot, from := range op.PrologueSlots {
		addresses[slot] = jit.Operand(from)
	}
	b.Redirect(addresses, func() { Map(b, &m) })
}

// transpose sees an input as a batch of matrices whose transposes are the output.
type transpose struct {
	read, write side
	batch       jit.AxisOrder
}

// side is the axes along which either the input or the output is contiguous.
type side struct {
	axes       jit.AxisOrder
	size, tile int
}

// transposeOf reports whether in lies across the output's order, with matrices large enough to be worth tiles.
func transposeOf(in *op.Desc, order jit.AxisOrder, width int) (transpose, bool) {
	room := 2 * jit.BlockThreads * width // the elements of a tile
	start := slices.IndexFunc(order, func(axis int) bool { return in.Strides[axis] == 1 })
	if start < 1 || in.Strides[order[0]] <= 1 || in.Len() == 0 {
		return transpose{}, false
	}
	t := transpose{write: side{axes: order[:start], size: order[:start].Size(in)}, read: side{size: 1}}
	for t.batch = order[start:]; len(t.batch) > 0 && in.Strides[t.batch[0]] == t.read.size; t.batch = t.batch[1:] {
		t.read.axes = append(t.read.axes, t.batch[0])
		t.read.size *= in.Shape[t.batch[0]]
	}
	// A short side that is no multiple of the width is kept whole, so that packs can run on from row to row.
	awkward := func(s side) bool { return s.size%width != 0 && s.size <= room/(2*width) }
	fit := func(s side, limit int) int {
		if s.size <= limit {
			return s.size
		}
		return limit / width * width
	}
	switch {
	case awkward(t.write):
		t.write.tile = t.write.size
	case awkward(t.read):
		t.write.tile = fit(t.write, room/t.read.size)
	default:
		t.write.tile = fit(t.write, 8*width)
	}
	t.read.tile = fit(t.read, room/t.write.tile)
	t.write.tile = fit(t.write, room/t.read.tile)
	return t, t.read.size*t.write.size >= room/4
}

func mapTiled(b *jit.Builder, f *inputs, turned int, t *transpose) {
	in, out := &f.key.Operands[f.Inputs[turned]], &f.key.Operands[op.Out]
	reading, writing := slices.Concat(t.read.axes, t.write.axes, t.batch), slices.Concat(t.write.axes, t.read.axes, t.batch)
	orderOf := func(s op.Slot) jit.AxisOrder {
		if s == f.Inputs[turned] {
			return reading
		}
		return writing
	}

	blocks, sides := t.batch.Size(out), []jit.Fields{}
	for _, s := range []side{t.read, t.write} {
		tiles := jit.CeilDiv(s.size, s.tile)
		blocks, sides = blocks*tiles, append(sides, jit.Fields{"size", s.size, "tile", f.Divisor(s.tile), "tiles", f.Divisor(tiles)})
	}
	packs := func(s side, order jit.AxisOrder, d *op.Desc) bool {
		whole := s.size%f.width == 0 || s.tile == s.size && t.read.size*t.write.size%f.width == 0
		return whole && order.Packing(d, f.width) == jit.Packed
	}
	defines := jit.Defines{
		"TURNED": jit.InputName(turned), "TT": jit.InputType(in.DType), "ACCUMULATE": f.key.Has(op.Accumulate),
		"READ_PACKS": packs(t.read, reading, in), "WRITE_PACKS": packs(t.write, writing, out),
	}
	skew := f.width * jit.Bit(t.read.tile%2 == 0)
	b.Launch(f.launch("map_tiled", defines).Cover(blocks*jit.BlockThreads),
		jit.Fields{"read", sides[0], "write", sides[1], "skew", skew, "out", f.View(op.Out, out, writing, f.width), "in", f.fields(orderOf)})
}

// Cast copies between any two addresses, by lowering a Map and redirecting its operands.
func Cast(b *jit.Builder, to driver.Arg, toDesc *op.Desc, from driver.Arg, fromDesc *op.Desc) {
	k := op.Key{Kind: op.Map, Fn: op.Identity}
	k.Operands[op.Out], k.Operands[op.A] = *toDesc, *fromDesc
	b.Redirect(map[op.Slot]driver.Arg{op.Out: to, op.A: from}, func() { Map(b, &k) })
}
