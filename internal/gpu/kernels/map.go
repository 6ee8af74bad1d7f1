package kernels

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// fnNames are the enumerators of Fn in the kernels.
var fnNames = [...]string{
	op.Identity: "IDENTITY", op.ReLU: "RELU", op.LeakyReLU: "LEAKY_RELU", op.ReLU6: "RELU6", op.Sigmoid: "SIGMOID",
	op.Tanh: "TANH", op.GELU: "GELU", op.SiLU: "SILU", op.Hardswish: "HARDSWISH", op.Hardsigmoid: "HARDSIGMOID",
	op.Fill: "FILL", op.Affine: "AFFINE", op.Subtract: "SUBTRACT", op.Multiply: "MULTIPLY", op.Divide: "DIVIDE",
	op.Fold: "FOLD", op.SquaredError: "SQUARED_ERROR", op.Logistic: "LOGISTIC", op.ArgMax: "ARGMAX",
	op.Nearest: "NEAREST", op.Linear: "LINEAR", op.Reflect: "REFLECT", op.Replicate: "REPLICATE", op.Circular: "CIRCULAR",
}

var inputSlots = [...]op.Slot{op.A, op.B, op.C}

// formula is the part that Map and Reduce share: the host's half of cuda/function.cuh.
type formula struct {
	indexing
	key     *op.Key
	number  op.DType // in which it computes
	width   int
	defines defines
}

func (b *builder) formula(k *op.Key) formula {
	f := formula{indexing: b.indexing(k), key: k, number: op.Float32}
	f.defines = f.with(defines{"FN": fnNames[k.Fn], "GRADIENT": k.Has(op.Gradient), "TO": k.Operands[op.Out].DType})
	var types []op.DType
	for i, macro := range []string{"TA", "TB", "TC"} {
		f.defines[macro] = "absent"
		if t := k.Operands[inputSlots[i]].DType; t != 0 {
			f.defines[macro], types = t, append(types, t)
		}
	}
	if k.Fn != op.ArgMax {
		types = append(types, k.Operands[op.Out].DType)
	}
	switch {
	case k.Kind == op.Map && !slices.ContainsFunc(types, op.DType.IsFloat):
		f.number = op.Int64
	case slices.ContainsFunc(types, func(t op.DType) bool { return t == op.Float64 || t == op.Int32 || t == op.Int64 }):
		f.number = op.Float64
	}
	if k.Kind == op.Reduce { // which stores single elements
		types = []op.DType{k.Operands[op.A].DType, k.Operands[op.B].DType, k.Operands[op.C].DType}
	}
	f.width = viewWidth(types...)
	f.defines["NUMBER"], f.defines["WIDTH"] = f.number, f.width
	return f
}

// inputs returns the words of Inputs, given the order of each.
func (f *formula) inputs(orders ...axisOrder) (words []any) {
	for i, s := range inputSlots {
		words = append(words, f.view(s, &f.key.Operands[s], orders[i], f.width))
	}
	return append(words, scalar(1), scalar(2))
}

func (b *builder) mapElements(k *op.Key) {
	out := &k.Operands[op.Out]
	f, order := b.formula(k), memoryOrder(out)
	f.defines["ACCUMULATE"] = k.Has(op.Accumulate)
	for i, s := range inputSlots {
		if t, ok := transposeOf(&k.Operands[s], order, f.width); ok {
			b.mapTiled(&f, i, &t)
			return
		}
	}
	b.launch(launch{file: "map.cu", name: "safednn_map", defines: f.defines}.cover(ceilDiv(out.Len(), f.width)),
		out.Len(), order.packing(out, f.width) == packed, f.view(op.Out, out, order, f.width), f.inputs(order, order, order))
}

// transpose sees an input as a batch of matrices whose transposes are the output.
type transpose struct {
	read, write side
	batch       axisOrder
}

// side is the axes along which either the input or the output is contiguous.
type side struct {
	axes       axisOrder
	size, tile int
}

// transposeOf reports whether in lies across the output's order, with matrices large enough to be worth tiles.
func transposeOf(in *op.Desc, order axisOrder, width int) (transpose, bool) {
	room := 2 * blockThreads * width // the elements of a tile
	start := slices.IndexFunc(order, func(axis int) bool { return in.Strides[axis] == 1 })
	if start < 1 || in.Strides[order[0]] <= 1 || in.Len() == 0 {
		return transpose{}, false
	}
	t := transpose{write: side{axes: order[:start], size: order[:start].size(in)}, read: side{size: 1}}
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

func (b *builder) mapTiled(f *formula, turned int, t *transpose) {
	in, out := &f.key.Operands[inputSlots[turned]], &f.key.Operands[op.Out]
	f.defines["TURNED"], f.defines["TT"] = "abc"[turned:turned+1], in.DType
	reading, writing := slices.Concat(t.read.axes, t.write.axes, t.batch), slices.Concat(t.write.axes, t.read.axes, t.batch)
	orders := []axisOrder{writing, writing, writing}
	orders[turned] = reading

	blocks, sides := t.batch.size(out), []any{}
	for _, s := range []side{t.read, t.write} {
		tiles := ceilDiv(s.size, s.tile)
		blocks, sides = blocks*tiles, append(sides, s.size, f.divisor(s.tile), f.divisor(tiles))
	}
	packs := func(s side, order axisOrder, d *op.Desc) bool {
		whole := s.size%f.width == 0 || s.tile == s.size && t.read.size*t.write.size%f.width == 0
		return whole && order.packing(d, f.width) == packed
	}
	f.defines["READ_PACKS"], f.defines["WRITE_PACKS"] = packs(t.read, reading, in), packs(t.write, writing, out)
	skew := f.width * bit(t.read.tile%2 == 0)
	b.launch(launch{file: "map_tiled.cu", name: "safednn_map_tiled", defines: f.defines}.cover(blocks*blockThreads),
		sides, skew, f.view(op.Out, out, writing, f.width), f.inputs(orders...))
}

// reduce lowers a Reduce whose sums are multiplied by scale, a kernel argument.
func (b *builder) reduce(k *op.Key, scale any) {
	a, out := &k.Operands[op.A], k.Operands[op.Out]
	if out.Len() == 0 {
		return
	}
	f, order := b.formula(k), memoryOrder(a)
	summed := order.without(logicalOrder(&out)...)
	kept := order.without(summed...)
	outputs, terms := out.Len(), summed.size(a)
	columns := len(kept) > 0 && kept[0] == order[0]

	// A team's lanes each take a few steps at least, and blocks share the terms only to fill the GPU.
	const steps = 4
	teams, perStep := outputs, f.width
	if order = slices.Concat(summed, kept); columns {
		teams, perStep, order = ceilDiv(outputs, f.width), 1, slices.Concat(kept, summed)
	}
	block, perBlock := b.teamBlock(teams, ceilDiv(terms, steps*perStep), !columns)
	blocks, round := ceilDiv(teams, perBlock), block[1]*perStep*steps
	rounds := max(ceilDiv(terms, round), 1)
	share := round * max(ceilDiv(rounds, max(b.resident(4)/blocks, 1)), min(rounds, 2))
	shares := max(ceilDiv(terms, share), 1)

	whole := columns && outputs%f.width == 0 || !columns && (terms%f.width == 0 || outputs == 1)
	isPacked := func(s op.Slot) bool {
		return whole && (!k.Operands[s].Present() || order.packing(&k.Operands[s], f.width) == packed)
	}
	f.defines["COLUMNS"], f.defines["FIND_MAXIMUM"] = columns, k.Fn == op.ArgMax
	partials := b.reserve(bit(shares > 1) * outputs * shares * f.number.Size() * (1 + 3*bit(k.Fn == op.ArgMax)))
	params := []any{outputs, terms, share, shares, isPacked(op.A), isPacked(op.A) && isPacked(op.B) && isPacked(op.C),
		k.Has(op.Accumulate), scale, partials, f.view(op.Out, &out, kept, f.width), f.inputs(order, order, order)}
	pass := launch{file: "reduce.cu", name: "safednn_reduce", defines: f.defines, grid: dim{blocks, shares}, block: block}
	b.launch(pass, params...)
	if shares > 1 {
		pass = pass.then("safednn_reduce_finish")
		pass.block, perBlock = b.teamBlock(outputs, ceilDiv(shares, steps), true)
		pass.grid = dim{ceilDiv(outputs, perBlock)}
		b.launch(pass, params...)
	}
}

func (b *builder) random(k *op.Key) {
	out := &k.Operands[op.Out]
	ix, order := b.indexing(k), memoryOrder(out)
	d := ix.with(defines{"ELEMENT": out.DType, "NORMAL": k.Fn == op.Normal})
	b.launch(launch{file: "random.cu", name: "safednn_random", defines: d}.cover(out.Len()),
		out.Len(), seed(), scalar(0), scalar(1), op.Out, ix.walk(out, order), ix.logicalWalk(out, order))
}

func (b *builder) dropout(k *op.Key) {
	const width = 4 // what one block of Philox decides
	x, y := &k.Operands[op.X], &k.Operands[op.Y]
	ix, order := b.indexing(k), memoryOrder(y)
	d := ix.with(defines{"ELEMENT": y.DType, "WIDTH": width})
	b.launch(launch{file: "dropout.cu", name: "safednn_dropout", defines: d}.cover(ceilDiv(y.Len(), width)),
		y.Len(), order.packing(y, width) == packed, scalar(0), op.State,
		ix.view(op.X, x, order, width), ix.view(op.Y, y, order, width), ix.logicalWalk(y, order))
}

// scan looks in an operand for the first float that is not finite, or integer that is neither in [0, limit) nor
// ignored. It stores the position at result or, if that is null, reports it. The last two are kernel arguments.
func (b *builder) scan(k *op.Key, s op.Slot, limit int, ignored, result any) {
	const steps = 4 // for a thread, before a second block pays for a second launch
	x := &k.Operands[s]
	ix, order, width := b.indexing(k), memoryOrder(x), viewWidth(x.DType)
	blocks := min(max(ceilDiv(x.Len(), blockThreads*width*steps), 1), b.resident(32))
	params := []any{x.Len(), order.packing(x, width) == packed, blocks, limit, ignored, b.reserve(bit(blocks > 1) * blocks * 8), result,
		reporter(), ix.view(s, x, order, width), ix.logicalWalk(x, order), ix.walk(x, logicalOrder(x))}
	pass := launch{file: "scan.cu", name: "safednn_scan", defines: ix.with(defines{"ELEMENT": x.DType, "WIDTH": width})}
	b.launch(pass.cover(blocks*blockThreads), params...)
	if blocks > 1 {
		b.launch(pass.then("safednn_scan_finish"), params...)
	}
}
