package kernels

import (
	"maps"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/op"
)

// norm lowers a batch norm or a group norm. cuda/norm.cuh describes its steps and its fields.
type norm struct {
	*builder
	normTiling
	key                            *op.Key
	dtype                          op.DType
	frozen                         bool // the statistics are the running ones
	mean, invStd, partials, slopes driver.Arg
	dy                             op.Slot // from which to read the gradient
}

func (b *builder) batchNorm(k *op.Key) {
	if k.Has(op.Check) {
		b.checkBatchNorm(k)
		return
	}
	b.norm(k, 1, k.Operands[op.X].Shape[1], !k.Has(op.Training))
}

func (b *builder) groupNorm(k *op.Key) { b.norm(k, k.Operands[op.X].Shape[0], k.Groups, false) }

func (b *builder) norm(k *op.Key, batches, groups int, frozen bool) {
	n := norm{builder: b, key: k, dtype: k.Operands[op.X].DType, frozen: frozen, dy: op.DY,
		mean: operand(op.Mean), invStd: operand(op.InvStd)}
	if k.Operands[op.X].Len() == 0 {
		n.empty()
		return
	}
	n.normTiling = tileNorm(k, batches, groups, b.info.Multiprocessors)
	if k.Has(op.Gradient) {
		n.backward()
	} else {
		n.forward()
	}
}

func (n *norm) empty() {
	if !n.key.Has(op.Gradient) {
		if !n.frozen && n.has(op.State) {
			n.launch(launch{file: "norm_statistics.cu", name: "safednn_norm_count", grid: dim{1}, block: dim{1},
				defines: n.types(op.RunningMean, op.RunningVar)}, n.params()...)
		}
		return
	}
	if n.has(op.DW) && !n.key.Has(op.AccumulateDW) {
		n.set(operand(op.DW), 0, n.key.Operands[op.DW].Bytes())
	}
	if n.has(op.DBias) && !n.key.Has(op.AccumulateDB) {
		n.set(operand(op.DBias), 0, n.key.Operands[op.DBias].Bytes())
	}
}

func (n *norm) forward() {
	if !n.frozen {
		bytes := n.statistics() * op.Accumulator(n.dtype).Size()
		if !n.has(op.Mean) {
			n.mean = n.reserve(bytes)
		}
		if !n.has(op.InvStd) {
			n.invStd = n.reserve(bytes)
		}
		n.partials = n.reservePairs(n.batches * n.channels * n.shares)
		n.pass("moments", n.types())
		n.merge("statistics", n.statistics(), n.group*n.shares, n.types(op.RunningMean, op.RunningVar))
	}
	n.pass("forward", n.affine(defines{"RESIDUAL": n.has(op.Residual), "RELU": n.key.Fn == op.ReLU, "SIGNS": n.has(op.Signs)}))
}

func (n *norm) backward() {
	mask := "UNMASKED"
	switch {
	case n.has(op.Signs):
		mask = "FROM_SIGNS"
	case n.key.Fn == op.ReLU && n.has(op.Y):
		mask = "FROM_Y"
	case n.key.Fn == op.ReLU:
		mask = "FROM_X"
	}
	needsSums := n.has(op.DW) || n.has(op.DBias) || n.has(op.DX) && !n.frozen
	if needsSums || n.has(op.DResidual) {
		n.partials = n.reservePairs(n.batches * n.channels * n.shares)
		n.pass("sums", n.affine(defines{"MASK": mask, "RESIDUAL": n.has(op.DResidual)}))
	}
	if needsSums {
		n.slopes = n.reservePairs(n.statistics())
		n.merge("slopes", n.channels+n.statistics()*bit(n.batches*n.group > 1), max(n.batches, n.group)*n.shares, n.types(op.W, op.DW, op.DBias))
	}
	if n.has(op.DResidual) {
		n.dy, mask = op.DResidual, "UNMASKED" // one tensor to read, in place of DY and Y
	}
	if n.has(op.DX) {
		n.pass("backward", n.affine(defines{"MASK": mask, "ACCUMULATE": n.key.Has(op.Accumulate)}))
	}
}

func (n *norm) has(s op.Slot) bool { return n.key.Operands[s].Present() }

func (n *norm) reservePairs(count int) driver.Arg { return n.reserve(count * 2 * op.Float64.Size()) }

// pass launches a kernel that goes over the tensors.
func (n *norm) pass(step string, d defines) {
	d["VECTOR"], d["PLANES"], d["MIXED"] = n.vector, n.planes, n.mixed
	n.step(step, d, n.batches*n.tiles*n.parts, blockThreads)
}

// merge launches a kernel in which each job adds up at most that many partial sums.
func (n *norm) merge(step string, jobs, terms int, d defines) {
	const warp, termsPerThread, mostBlocks = 32, 2, 1 << 20
	n.step(step, d, min(jobs, mostBlocks), min(ceilDiv(terms, warp*termsPerThread)*warp, blockThreads))
}

func (n *norm) step(step string, d defines, blocks, threads int) {
	n.launch(launch{file: "norm_" + step + ".cu", name: "safednn_norm_" + step, defines: d,
		grid: dim{blocks}, block: dim{threads}}, n.params()...)
}

var normTypeMacros = [op.Slots]string{op.W: "WEIGHT_T", op.Bias: "BIAS_T", op.DW: "DWEIGHT_T", op.DBias: "DBIAS_T",
	op.RunningMean: "MEAN_T", op.RunningVar: "VAR_T"}

// types defines the dtypes of X and of some vectors. An absent one takes the usual dtype, to share a compilation.
func (n *norm) types(vectors ...op.Slot) defines {
	d := defines{"T": n.dtype}
	for _, s := range vectors {
		d[normTypeMacros[s]] = op.Accumulator(n.dtype)
		if n.has(s) {
			d[normTypeMacros[s]] = n.key.Operands[s].DType
		}
	}
	return d
}

// affine adds what cuda/norm_affine.cuh needs.
func (n *norm) affine(d defines) defines {
	maps.Copy(d, n.types(op.W, op.Bias, op.RunningMean, op.RunningVar))
	d["FROZEN"] = n.frozen
	return d
}

// params is the struct Params.
func (n *norm) params() []any {
	k := n.key
	var operands []any
	for _, s := range []op.Slot{op.X, op.Y, op.Residual, op.DX, n.dy, op.DResidual} {
		operands = append(operands, s, !k.Operands[s].Is(n.layout))
	}
	for _, s := range []op.Slot{op.W, op.Bias, op.DW, op.DBias, op.RunningMean, op.RunningVar, op.State, op.Signs} {
		operands = append(operands, optionalOperand(k, s))
	}
	return []any{operands, n.mean, n.invStd, n.partials, n.slopes, scalar(0), scalar(1),
		k.Has(op.Cumulative) && n.has(op.State), k.Has(op.AccumulateDW), k.Has(op.AccumulateDB),
		n.batches, n.channels, n.groups, n.group, n.shares, n.values, n.length, n.stride, n.inner, n.outer,
		n.rows, n.columns, n.pitch, n.run, n.width, n.depth, n.tiles, n.parts, n.steps}
}
