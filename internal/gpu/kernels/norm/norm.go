package norm

import (
	"maps"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// norm lowers a batch norm or a group norm. norm.cuh describes its steps and its fields.
type norm struct {
	*jit.Builder
	normTiling
	key                            *op.Key
	dtype                          op.DType
	frozen                         bool // the statistics are the running ones
	mean, invStd, partials, slopes driver.Arg
	dy                             op.Slot // from which to read the gradient
}

// Batch lowers an op.BatchNorm, or its check.
func Batch(b *jit.Builder, k *op.Key) {
	if k.Has(op.Check) {
		checkBatchNorm(b, k)
		return
	}
	lower(b, k, 1, k.Operands[op.X].Shape[1], !k.Has(op.Training))
}

func lower(b *jit.Builder, k *op.Key, batches, groups int, frozen bool) {
	n := norm{Builder: b, key: k, dtype: k.Operands[op.X].DType, frozen: frozen, dy: op.DY,
		mean: jit.Operand(op.Mean), invStd: jit.Operand(op.InvStd)}
	if k.Operands[op.X].Len() == 0 {
		n.empty()
		return
	}
	n.normTiling = tileNorm(k, batches, groups, b.Info.Multiprocessors)
	if k.Has(op.Gradient) {
		n.backward()
	} else {
		n.forward()
	}
}

func (n *norm) empty() {
	if !n.key.Has(op.Gradient) {
		if !n.frozen && n.has(op.State) {
			n.Launch(jit.Launch{Sources: sources, File: "norm_statistics.cu", Name: "safednn_norm_count", Grid: jit.Dim{1}, Block: jit.Dim{1},
				Defines: n.affine(jit.Defines{})}, n.params())
		}
		return
	}
	if n.has(op.DW) && !n.key.Has(op.AccumulateDW) {
		n.Set(jit.Operand(op.DW), 0, n.key.Operands[op.DW].Bytes())
	}
	if n.has(op.DBias) && !n.key.Has(op.AccumulateDB) {
		n.Set(jit.Operand(op.DBias), 0, n.key.Operands[op.DBias].Bytes())
	}
}

func (n *norm) forward() {
	if !n.frozen {
		bytes := n.statistics() * op.Accumulator(n.dtype).Size()
		if !n.has(op.Mean) {
			n.mean = n.Reserve(bytes)
		}
		if !n.has(op.InvStd) {
			n.invStd = n.Reserve(bytes)
		}
	}
	switch {
	case !n.frozen && !n.has(op.Sums):
		n.partials = n.reservePairs(n.batches * n.channels * n.shares)
		n.pass("moments", n.types())
		n.merge("statistics", n.statistics(), n.group*n.shares, n.affine(jit.Defines{}))
	case n.key.Has(op.Deferred):
		n.merge("statistics", n.statistics(), 1, n.affine(jit.Defines{}))
	}
	source := "FROM_STATISTICS"
	if n.has(op.Sums) {
		source = "FROM_SUMS"
	}
	if n.has(op.Y) {
		n.pass("forward", n.affine(jit.Defines{"RESIDUAL": n.has(op.Residual), "RELU": n.key.Fn == op.ReLU, "SIGNS": n.has(op.Signs),
			"SOURCE": source, "SCALED": n.has(op.Scale)}))
	}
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
	deferred := n.key.Has(op.Deferred)
	needsSums := !n.has(op.Sums) && (n.has(op.DW) || n.has(op.DBias) || n.has(op.DX) && !n.frozen || deferred)
	if needsSums || n.has(op.DResidual) {
		n.partials = n.reservePairs(n.batches * n.channels * n.shares)
		n.pass("sums", n.affine(jit.Defines{"MASK": mask, "RESIDUAL": n.has(op.DResidual)}))
	}
	if needsSums || deferred {
		n.slopes = n.reservePairs(n.statistics())
		n.merge("slopes", n.channels+n.statistics()*jit.Bit(n.batches*n.group > 1), max(n.batches, n.group)*n.shares*jit.Bit(needsSums), n.types(op.W, op.DW, op.DBias))
	}
	if n.has(op.DResidual) {
		n.dy, mask = op.DResidual, "UNMASKED" // one tensor to read, in place of DY and Y
	}
	if n.has(op.DX) {
		d := n.types(op.DW, op.DBias)
		d["MASK"], d["ACCUMULATE"], d["SUMMED"] = mask, n.key.Has(op.Accumulate), n.has(op.Sums)
		n.pass("backward", n.affine(d))
	}
}

func (n *norm) has(s op.Slot) bool { return n.key.Operands[s].Present() }

func (n *norm) reservePairs(count int) driver.Arg { return n.Reserve(count * 2 * op.Float64.Size()) }

// pass launches a kernel that goes over the tensors.
func (n *norm) pass(step string, d jit.Defines) {
	d["VECTOR"], d["PLANES"], d["MIXED"] = n.vector, n.planes, n.mixed
	n.step(step, d, n.batches*n.tiles*n.parts, jit.BlockThreads)
}

// merge launches a kernel in which each job adds up at most that many partial sums.
func (n *norm) merge(step string, jobs, terms int, d jit.Defines) {
	const warp, termsPerThread, mostBlocks = 32, 2, 1 << 20
	n.step(step, d, min(jobs, mostBlocks), min(jit.CeilDiv(max(terms, 1), warp*termsPerThread)*warp, jit.BlockThreads))
}

func (n *norm) step(step string, d jit.Defines, blocks, threads int) {
	kernel, params := jit.Launch{Sources: sources, File: "norm_" + step + ".cu", Name: "safednn_norm_" + step, Defines: d,
		Grid: jit.Dim{blocks}, Block: jit.Dim{threads}}, n.params()
	if step == "forward" {
		epilogue := n.Epilogue(n.key)
		kernel.Generated, params = epilogue.Headers, append(params, "epilogue", epilogue.Fields)
	}
	n.Launch(kernel, params)
}

var normTypeMacros = [op.Slots]string{op.W: "WEIGHT_T", op.Bias: "BIAS_T", op.DW: "DWEIGHT_T", op.DBias: "DBIAS_T",
	op.RunningMean: "MEAN_T", op.RunningVar: "VAR_T"}

// types defines the dtypes of X and of some vectors. An absent one takes the usual dtype, to share a compilation.
func (n *norm) types(vectors ...op.Slot) jit.Defines {
	d := jit.Defines{"T": n.dtype}
	for _, s := range vectors {
		d[normTypeMacros[s]] = op.Accumulator(n.dtype)
		if n.has(s) {
			d[normTypeMacros[s]] = n.key.Operands[s].DType
		}
	}
	return d
}

// affine adds what norm_affine.cuh needs.
func (n *norm) affine(d jit.Defines) jit.Defines {
	maps.Copy(d, n.types(op.W, op.Bias, op.RunningMean, op.RunningVar))
	d["FROZEN"] = n.frozen
	return d
}

// params is the struct Params.
func (n *norm) params() jit.Fields {
	k := n.key
	tensor := func(s op.Slot) jit.Fields {
		return jit.Fields{"data", s, "transposed", !k.Operands[s].Is(n.layout)}
	}
	optional := func(s op.Slot) driver.Arg { return jit.OptionalOperand(k, s) }
	return jit.Fields{
		"x", tensor(op.X), "y", tensor(op.Y), "residual", tensor(op.Residual),
		"dx", tensor(op.DX), "dy", tensor(n.dy), "dresidual", tensor(op.DResidual),
		"weight", optional(op.W), "bias", optional(op.Bias), "dweight", optional(op.DW), "dbias", optional(op.DBias),
		"running_mean", optional(op.RunningMean), "running_var", optional(op.RunningVar), "seen", optional(op.State), "signs", optional(op.Signs),
		"mean", n.mean, "invstd", n.invStd, "scale", optional(op.Scale), "shift", optional(op.Shift), "sums", optional(op.Sums),
		"partials", n.partials, "slopes", n.slopes, "epsilon", jit.Scalar(0), "momentum", jit.Scalar(1),
		"deferred", k.Has(op.Deferred), "cumulative", k.Has(op.Cumulative) && n.has(op.State),
		"accumulate_dweight", k.Has(op.AccumulateDW), "accumulate_dbias", k.Has(op.AccumulateDB),
		"batches", n.batches, "channels", n.channels, "groups", n.groups, "group", n.group, "shares", n.shares,
		"values", n.values, "length", n.length, "stride", n.stride, "inner", n.inner, "outer", n.outer,
		"tiling", jit.Fields{"rows", n.rows, "columns", n.columns, "pitch", n.pitch, "run", n.run,
			"width", n.width, "depth", n.depth, "tiles", n.tiles, "parts", n.parts, "steps", n.steps},
		"reporter", jit.Reporter(),
	}
}
