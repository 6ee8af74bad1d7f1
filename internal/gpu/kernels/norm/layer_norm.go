package norm

import (
	"cmp"
	"slices"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

const (
	warpLanes = 32
	mostHeld  = 4 // packs of each input in a lane's registers
)

// matrices is the operands of a LayerNorm as rows of packs: the host's half of layer_norm.cu.
type matrices struct {
	jit.Indexing
	key           *op.Key
	rows, columns jit.AxisOrder
	count, packs  int  // of the rows, and in each
	width         int  // of a pack
	alongRows     bool // whether neighbours in memory share a row
}

func newMatrices(b *jit.Builder, k *op.Key) *matrices {
	x := &k.Operands[op.X]
	first, end := k.NormalizedAxes()
	m := &matrices{Indexing: b.Indexing(k), key: k, width: op.MaxAlign / x.DType.Size()}
	m.columns = slices.DeleteFunc(jit.LogicalOrder(x), func(axis int) bool { return axis < first || axis >= end })
	order := jit.MemoryOrder(x)
	m.rows = order.Without(m.columns...)
	m.alongRows = len(m.rows) == 0 || m.rows[0] != order[0]
	length := m.columns.Size(x)
	for _, s := range []op.Slot{op.X, op.Y, op.DY, op.DX, op.W, op.Bias} {
		if d := m.operand(s); d.Present() && (length%m.width != 0 || !m.inPacks(&d)) {
			m.width = 1
		}
	}
	m.count, m.packs = m.rows.Size(x), length/m.width
	return m
}

// operand returns a slot's description in the shape of X.
func (m *matrices) operand(s op.Slot) op.Desc {
	if s == op.W || s == op.Bias {
		return m.key.SpreadOverInput(s)
	}
	return m.key.Operands[s]
}

// inPacks reports whether each row of d is contiguous and aligned.
func (m *matrices) inPacks(d *op.Desc) bool {
	stride := 1
	for _, axis := range m.columns {
		if d.Strides[axis] != stride {
			return false
		}
		stride *= d.Shape[axis]
	}
	return jit.Aligned(d, m.width) && !slices.ContainsFunc(m.rows, func(axis int) bool { return d.Strides[axis]%m.width != 0 })
}

// matrix returns the fields of a Matrix.
func (m *matrices) matrix(s op.Slot) jit.Fields {
	d := m.operand(s)
	return jit.Fields{"data", jit.OptionalOperand(m.key, s), "rows", m.Walk(&d, m.rows), "columns", m.Walk(&d, m.columns)}
}

// teams returns the block, the number of rows in it, and the macro HELD.
func (m *matrices) teams(b *jit.Builder) (block jit.Dim, perBlock, held int) {
	lanes := jit.PowerOfTwo(jit.CeilDiv(m.packs, mostHeld))
	if m.width == 1 || lanes > jit.BlockThreads {
		block, perBlock = b.TeamBlock(m.count, jit.CeilDiv(m.packs, 2*mostHeld), m.alongRows)
		return block, perBlock, 0
	}
	// Four lanes read whole sectors. Few rows finish sooner with more lanes, in smaller blocks.
	lanes, threads := max(lanes, 4), jit.BlockThreads
	if m.count*lanes < b.Resident(1)*jit.BlockThreads {
		lanes = max(lanes, min(jit.PowerOfTwo(m.packs), warpLanes))
		threads = max(lanes, jit.BlockThreads/2)
	}
	return jit.Dim{1, lanes, threads / lanes}, threads / lanes, jit.CeilDiv(m.packs, lanes)
}

// Layer lowers an op.LayerNorm.
func Layer(b *jit.Builder, k *op.Key) {
	m, dtype := newMatrices(b, k), k.Operands[op.X].DType
	if m.packs == 0 {
		return
	}
	block, perBlock, held := m.teams(b)
	summed := k.Operands[op.DW].Present() || k.Operands[op.DBias].Present()
	inOnePass := summed && held > 0
	kernel := jit.Launch{Sources: sources, File: "layer_norm.cu", Name: "safednn_layer_norm",
		Grid: jit.Dim{jit.CeilDiv(m.count, perBlock)}, Block: block,
		Defines: m.With(jit.Defines{"ELEMENT": dtype, "WIDTH": m.width, "HELD": held, "GRADIENT": k.Has(op.Gradient), "SUMS": inOnePass,
			"TW":  cmp.Or(k.Operands[op.W].DType, k.Operands[op.DW].DType, dtype),
			"TDW": cmp.Or(k.Operands[op.DW].DType, k.Operands[op.W].DType, dtype),
			"TB":  cmp.Or(k.Operands[op.Bias].DType, k.Operands[op.DBias].DType, dtype)})}
	params := func(out op.Slot, statistics, partials driver.Arg) jit.Fields {
		return jit.Fields{"rows", m.count, "packs", m.packs, "eps", jit.Scalar(0), "share", 1 / float64(m.packs*m.width),
			"x", m.matrix(op.X), "out", m.matrix(out), "dy", m.matrix(op.DY), "weight", m.matrix(op.W), "bias", m.matrix(op.Bias),
			"statistics", statistics, "partials", partials}
	}
	if !k.Has(op.Gradient) {
		epilogue := b.Epilogue(k)
		kernel.Generated = epilogue.Headers
		b.Launch(kernel, append(params(op.Y, jit.Null(), jit.Null()), "epilogue", epilogue.Fields))
		return
	}
	kernel.Name = "safednn_layer_norm_gradient"
	switch {
	case inOnePass:
		groups := kernel.Grid[0] // of rows; every block gets about as many
		shares := jit.CeilDiv(groups, max(jit.CeilDiv(groups, b.Resident(2*jit.BlockThreads/(block[1]*block[2]))), 1))
		partials := m.reservePartials(b, shares)
		kernel.Grid[0] = shares
		b.Launch(kernel, params(op.DX, jit.Null(), partials))
		m.finishColumns(b, kernel, m.sums(shares, jit.Null(), partials), shares)
	case summed:
		statistics := b.Reserve(m.count * 4 * op.Accumulator(dtype).Size())
		b.Launch(kernel, params(op.DX, statistics, jit.Null()))
		m.sumColumns(b, kernel, statistics)
	default:
		b.Launch(kernel, params(op.DX, jit.Null(), jit.Null()))
	}
}

// leastSteps is the fewest terms of a column for a lane.
const leastSteps = 4

func (m *matrices) reservePartials(b *jit.Builder, shares int) driver.Arg {
	return b.Reserve(m.packs * m.width * shares * 2 * op.Accumulator(m.key.Operands[op.X].DType).Size())
}

// sums returns the fields of a Sums.
func (m *matrices) sums(shares int, statistics, partials driver.Arg) jit.Fields {
	k := m.key
	return jit.Fields{"rows", m.count, "packs", m.packs, "shares", shares,
		"add_weight", k.Has(op.AccumulateDW), "add_bias", k.Has(op.AccumulateDB), "x", m.matrix(op.X), "dy", m.matrix(op.DY),
		"statistics", statistics, "partials", partials, "dweight", jit.OptionalOperand(k, op.DW), "dbias", jit.OptionalOperand(k, op.DBias)}
}

// sumColumns adds the kernels that give the parameters' gradients in a pass of their own.
func (m *matrices) sumColumns(b *jit.Builder, kernel jit.Launch, statistics driver.Arg) {
	block, perBlock := b.TeamBlock(m.packs, jit.CeilDiv(m.count, leastSteps), !m.alongRows)
	blocks := jit.CeilDiv(m.packs, perBlock)
	shares := max(min(b.Resident(4)/blocks, m.count/(block[1]*leastSteps)), 1)
	params := m.sums(shares, statistics, m.reservePartials(b, shares))
	kernel.Name, kernel.Grid, kernel.Block = "safednn_layer_norm_sums", jit.Dim{blocks, shares}, block
	b.Launch(kernel, params)
	m.finishColumns(b, kernel, params, shares)
}

// finishColumns adds the kernel that sums the shares of each column.
func (m *matrices) finishColumns(b *jit.Builder, kernel jit.Launch, params jit.Fields, shares int) {
	length := m.packs * m.width
	block, perBlock := b.TeamBlock(length, max(jit.CeilDiv(shares, leastSteps), 1), true)
	kernel.Name, kernel.Grid, kernel.Block = "safednn_layer_norm_finish", jit.Dim{jit.CeilDiv(length, perBlock)}, block
	b.Launch(kernel, params)
}
