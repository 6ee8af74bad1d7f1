package kernels

import (
	"cmp"
	"math"
	"slices"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/op"
)

// rowSet is operands as rows along one axis: the host's half of cuda/rows.cuh.
type rowSet struct {
	indexing
	key           *op.Key
	axis          int
	order         axisOrder // of the rows
	count, length int
	grid, block   dim
}

// rowSet gives each row of an operand a team.
func (b *builder) rowSet(k *op.Key, s op.Slot, axis int) rowSet {
	const perLane = 8
	d := &k.Operands[s]
	order := memoryOrder(d)
	r := rowSet{indexing: b.indexing(k), key: k, axis: axis, order: order.without(axis), length: d.Shape[axis]}
	r.count = r.order.size(d)
	block, perBlock := b.teamBlock(r.count, ceilDiv(r.length, perLane), slices.Index(order, axis) == 0)
	r.grid, r.block = dim{ceilDiv(r.count, perBlock)}, block
	return r
}

// rows returns the words of Rows.
func (r *rowSet) rows(s op.Slot) []any {
	d := &r.key.Operands[s]
	return []any{optionalOperand(r.key, s), d.Strides[r.axis], r.walk(d, r.order)}
}

func (b *builder) softmax(k *op.Key) {
	in, out := op.X, op.Y
	if k.Has(op.Gradient) {
		in, out = op.Y, op.DX
	}
	r := b.rowSet(k, in, k.Axis)
	d := r.with(defines{"ELEMENT": k.Operands[in].DType, "LOGARITHM": k.Has(op.Logarithm), "GRADIENT": k.Has(op.Gradient)})
	b.launch(launch{file: "softmax.cu", name: "safednn_softmax", defines: d, grid: r.grid, block: r.block},
		r.count, r.length, r.rows(in), r.rows(out), r.rows(op.DY))
}

func (b *builder) crossEntropy(k *op.Key) {
	x, labels := &k.Operands[op.X], k.Operands[op.Index].Insert(1)
	r := b.rowSet(k, op.X, 1)
	b.scan(k, op.Index, r.length, scalar(0), 0)
	weightBlocks := bit(k.Has(op.Averaged)) * min(max(ceilDiv(r.count, blockThreads), 1), blockThreads)
	lossBlocks := min(r.grid[0], b.resident(16))
	params := []any{r.count, r.length, weightBlocks, lossBlocks, scalar(0), scalar(1), b.reserve(8 * weightBlocks), b.reserve(8 * lossBlocks),
		op.Y, optionalOperand(k, op.W), op.Index, r.walk(&labels, r.order), r.rows(op.X), r.rows(op.DX)}
	d := r.with(defines{"ELEMENT": x.DType, "TI": labels.DType, "TW": cmp.Or(k.Operands[op.W].DType, x.DType)})
	pass := launch{file: "entropy.cu", name: "safednn_entropy", defines: d, grid: dim{lossBlocks}, block: r.block}
	b.launch(pass.then("safednn_entropy_weights").cover(weightBlocks*blockThreads), params...)
	b.launch(pass, params...)
	b.launch(pass.then("safednn_entropy_finish"), params...)
}

func (b *builder) embedding(k *op.Key) {
	index, table := &k.Operands[op.Index], &k.Operands[op.W]
	if k.Has(op.Gradient) {
		table = &k.Operands[op.DW]
	}
	ix, order := b.indexing(k), logicalOrder(index)
	indices := []any{index.Len(), table.Shape[0], op.Index, ix.walk(index, order)}
	kernel := launch{file: "embedding.cu", name: "safednn_embedding",
		defines: ix.with(defines{"ELEMENT": table.DType, "TI": index.DType, "GRADIENT": k.Has(op.Gradient)})}
	if !k.Has(op.Gradient) {
		y, width := &k.Operands[op.Y], op.MaxAlign/table.DType.Size()
		if table.Shape[1]%width != 0 || !aligned(table, width) || !aligned(y, width) {
			width = 1
		}
		kernel.defines["WIDTH"] = width
		b.scan(k, op.Index, table.Shape[0], math.NaN(), 0)
		b.launch(kernel.cover(y.Len()/width), indices, ix.divisor(table.Shape[1]/width), op.W, op.Y)
		return
	}
	dy := &k.Operands[op.DY]
	if dy.Len() == 0 {
		return
	}
	// A half type gathers in a float32 copy, so that it is rounded once.
	wide, sums := table.Like(op.Accumulator(table.DType), op.ChannelsFirst), operand(op.DW)
	if wide.DType != table.DType {
		sums = b.reserve(wide.Bytes())
		b.cast(sums, &wide, operand(op.DW), table)
	}
	kernel.name = "safednn_embedding_gradient"
	b.launch(kernel.cover(min(table.Shape[0], b.resident(4))*blockThreads),
		indices, table.Shape[1], scalar(0), sums, op.DY, dy.Strides[dy.Rank-1], ix.walk(dy, order))
	if wide.DType != table.DType {
		b.cast(operand(op.DW), table, sums, &wide)
	}
}

// cast copies between any two addresses, by lowering a Map and redirecting its operands.
func (b *builder) cast(to driver.Arg, toDesc *op.Desc, from driver.Arg, fromDesc *op.Desc) {
	k, first := op.Key{Kind: op.Map, Fn: op.Identity}, len(b.lowered.Steps)
	k.Operands[op.Out], k.Operands[op.A] = *toDesc, *fromDesc
	b.mapElements(&k)
	for _, step := range b.lowered.Steps[first:] {
		for i, arg := range step.Args {
			switch arg {
			case operand(op.Out):
				step.Args[i] = to
			case operand(op.A):
				step.Args[i] = from
			}
		}
	}
}
