package classes

import (
	"cmp"
	"math"
	"slices"

	"github.com/safednn/safednn/internal/gpu/kernels/elementwise"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// rowSet is operands as rows along one axis: the host's half of rows.cuh.
type rowSet struct {
	jit.Indexing
	key           *op.Key
	axis          int
	order         jit.AxisOrder // of the rows
	count, length int
	grid, block   jit.Dim
}

// rowSet gives each row of an operand a team.
func newRowSet(b *jit.Builder, k *op.Key, s op.Slot, axis int) rowSet {
	const perLane = 8
	d := &k.Operands[s]
	order := jit.MemoryOrder(d)
	r := rowSet{Indexing: b.Indexing(k), key: k, axis: axis, order: order.Without(axis), length: d.Shape[axis]}
	r.count = r.order.Size(d)
	block, perBlock := b.TeamBlock(r.count, jit.CeilDiv(r.length, perLane), slices.Index(order, axis) == 0)
	r.grid, r.block = jit.Dim{jit.CeilDiv(r.count, perBlock)}, block
	return r
}

// rows returns the fields of Rows.
func (r *rowSet) rows(s op.Slot) jit.Fields {
	d := &r.key.Operands[s]
	return jit.Fields{"data", jit.OptionalOperand(r.key, s), "stride", d.Strides[r.axis], "walk", r.Walk(d, r.order)}
}

// inPacks reports whether each row of an operand is whole, aligned packs of a width.
func (r *rowSet) inPacks(s op.Slot, width int) bool {
	d := &r.key.Operands[s]
	return d.Strides[r.axis] == 1 && r.length%width == 0 && jit.Aligned(d, width) &&
		!slices.ContainsFunc(r.order, func(axis int) bool { return d.Strides[axis]%width != 0 })
}

// holdRows gives the rows of X and Y teams that keep them in registers, if they can, and sets the macros for that.
func (r *rowSet) holdRows(d jit.Defines) {
	const held, shortest = 4, 32 // packs of a lane, and of a row
	width := op.MaxAlign / r.key.Operands[op.X].DType.Size()
	packs := r.length / width
	lanes := jit.PowerOfTwo(jit.CeilDiv(packs, held))
	if packs < shortest || lanes > jit.BlockThreads || !r.inPacks(op.X, width) || !r.inPacks(op.Y, width) {
		return
	}
	perBlock := jit.BlockThreads / lanes
	r.grid, r.block = jit.Dim{jit.CeilDiv(r.count, perBlock)}, jit.Dim{1, lanes, perBlock}
	d["WIDTH"], d["HELD"] = width, held
}

// Softmax lowers an op.Softmax.
func Softmax(b *jit.Builder, k *op.Key) {
	in, out := op.X, op.Y
	if k.Has(op.Gradient) {
		in, out = op.Y, op.DX
	}
	r := newRowSet(b, k, in, k.Axis)
	d := r.With(jit.Defines{"ELEMENT": k.Operands[in].DType, "LOGARITHM": k.Has(op.Logarithm), "GRADIENT": k.Has(op.Gradient), "HELD": 0})
	if !k.Has(op.Gradient) {
		r.holdRows(d)
	}
	b.Launch(jit.Launch{Sources: sources, File: "softmax.cu", Name: "safednn_softmax", Defines: d, Grid: r.grid, Block: r.block},
		jit.Fields{"rows", r.count, "length", r.length, "in", r.rows(in), "out", r.rows(out), "dy", r.rows(op.DY)})
}

// CrossEntropy lowers an op.CrossEntropy.
func CrossEntropy(b *jit.Builder, k *op.Key) {
	x, labels := &k.Operands[op.X], k.Operands[op.Index].Insert(1)
	r := newRowSet(b, k, op.X, 1)
	elementwise.Scan(b, k, op.Index, 0, r.length, jit.Scalar(0), jit.Null())
	weightBlocks := jit.Bit(k.Has(op.Averaged)) * min(max(jit.CeilDiv(r.count, jit.BlockThreads), 1), jit.BlockThreads)
	lossBlocks := min(r.grid[0], b.Resident(16))
	params := jit.Fields{"rows", r.count, "classes", r.length, "weight_blocks", weightBlocks, "loss_blocks", lossBlocks,
		"ignored", jit.Scalar(0), "smoothing", jit.Scalar(1), "weight_sums", b.Reserve(8 * weightBlocks), "loss_sums", b.Reserve(8 * lossBlocks),
		"loss", op.Y, "dy", jit.OptionalOperand(k, op.DY), "weights", jit.OptionalOperand(k, op.W), "labels", op.Index, "label_walk", r.Walk(&labels, r.order),
		"x", r.rows(op.X), "dx", r.rows(op.DX)}
	d := r.With(jit.Defines{"ELEMENT": x.DType, "TI": labels.DType, "TW": cmp.Or(k.Operands[op.W].DType, x.DType)})
	pass := jit.Launch{Sources: sources, File: "entropy.cu", Name: "safednn_entropy", Defines: d, Grid: jit.Dim{lossBlocks}, Block: r.block}
	b.Launch(pass.Then("safednn_entropy_weights").Cover(weightBlocks*jit.BlockThreads), params)
	b.Launch(pass, params)
	b.Launch(pass.Then("safednn_entropy_finish"), params)
}

// Embedding lowers an op.Embedding.
func Embedding(b *jit.Builder, k *op.Key) {
	index, table := &k.Operands[op.Index], &k.Operands[op.W]
	if k.Has(op.Gradient) {
		table = &k.Operands[op.DW]
	}
	ix, order := b.Indexing(k), jit.LogicalOrder(index)
	indices := jit.Fields{"count", index.Len(), "limit", table.Shape[0], "data", op.Index, "walk", ix.Walk(index, order)}
	kernel := jit.Launch{Sources: sources, File: "embedding.cu", Name: "safednn_embedding",
		Defines: ix.With(jit.Defines{"ELEMENT": table.DType, "TI": index.DType, "GRADIENT": k.Has(op.Gradient)})}
	if !k.Has(op.Gradient) {
		y, width := &k.Operands[op.Y], op.MaxAlign/table.DType.Size()
		if table.Shape[1]%width != 0 || !jit.Aligned(table, width) || !jit.Aligned(y, width) {
			width = 1
		}
		kernel.Defines["WIDTH"] = width
		elementwise.Scan(b, k, op.Index, 0, table.Shape[0], math.NaN(), jit.Null())
		b.Launch(kernel.Cover(y.Len()/width),
			jit.Fields{"indices", indices, "width", ix.Divisor(table.Shape[1] / width), "table", op.W, "y", op.Y})
		return
	}
	dy := &k.Operands[op.DY]
	if dy.Len() == 0 {
		return
	}
	kernel.Defines["ELEMENT"] = dy.DType
	// A half type gathers in a float32 copy, so that it is rounded once.
	wide, sums := table.Like(op.Accumulator(table.DType), op.ChannelsFirst), jit.Operand(op.DW)
	if wide.DType != table.DType {
		sums = b.Reserve(wide.Bytes())
		elementwise.Cast(b, sums, &wide, jit.Operand(op.DW), table)
	}
	kernel.Name = "safednn_embedding_gradient"
	b.Launch(kernel.Cover(min(table.Shape[0], b.Resident(4))*jit.BlockThreads),
		jit.Fields{"indices", indices, "width", table.Shape[1], "skipped", jit.Scalar(0), "table", sums,
			"dy", op.DY, "stride", dy.Strides[dy.Rank-1], "walk", ix.Walk(dy, order)})
	if wide.DType != table.DType {
		elementwise.Cast(b, jit.Operand(op.DW), table, sums, &wide)
	}
}
