package verify

import (
	"math"
	"unsafe"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/plan"
	"github.com/safednn/safednn/internal/gpu/queue"
	"github.com/safednn/safednn/internal/op"
)

const (
	maxSamples = 4096
	minSamples = 256
	// sampleWork bounds the products that the reference recomputes, so long sums get fewer samples.
	sampleWork = 1 << 31
)

// results is what the checker's kernels write.
type results struct {
	samples   [maxSamples]op.Sample
	sums      channelSums
	nonFinite [op.Slots]int64 // for each operand that was scanned, the first position that is not finite, or -1

	fetched [op.Slots - op.Own][maxSamples]float64 // the operands of an epilogue, at the samples
}

// isOutput reports whether a slot is one that the checker poisons and scans.
func isOutput(o *op.Op, s op.Slot) bool {
	return o.Operands[s].DType.IsFloat() && o.Writes(s) && s != op.RunningMean && s != op.RunningVar
}

// poison fills the outputs with NaN, or those that are added to with old or with zeros.
func (r *runner) poison(old uintptr) {
	o := r.call
	for s := range op.Slots {
		added := s == op.DX && o.Has(op.Accumulate) || s == op.DW && o.Has(op.AccumulateDW) || s == op.DBias && o.Has(op.AccumulateDB)
		switch d := &o.Operands[s]; {
		case !isOutput(o, s):
		case old != 0 && s == o.OwnOutput():
			r.copy(d, o.Ptr[s], old)
		case added || r.zero:
			r.fill(d, o.Ptr[s], 0)
		default:
			r.fill(d, o.Ptr[s], math.NaN())
		}
	}
}

// poisonWorkspace sets every bit, which is NaN in each float type. An output that is staged there would
// otherwise keep the right values of an earlier run.
func (r *runner) poisonWorkspace(p *plan.Plan, workspace uintptr) {
	if r.err == nil && p.Workspace > 0 {
		set := driver.Step{Kind: driver.StepSet, Args: []driver.Arg{{Add: uint64(workspace)}, {Add: 0xff}, {Add: uint64(p.Workspace)}}}
		if r.zero {
			set.Args[1].Add = 0
		}
		r.err = r.on.Run(r.call, &queue.Program{Code: driver.NewProgram(set)}, 0)
	}
}

func sampleCount(k *op.Key) int {
	if k.Kind == op.BatchNorm {
		x := &k.Operands[op.X]
		channels := min(x.Shape[1], maxSamples/op.SamplesPerChannel, max(sampleWork/8/(x.Len()/x.Shape[1]), 1))
		return channels * op.SamplesPerChannel
	}
	return min(max(sampleWork/k.Terms(), minSamples), maxSamples, k.Operands[k.Kind.Output()].Len())
}

// inspect scans the outputs, or else the inputs, recomputes the samples, and waits for the results.
// Scanning the inputs, it leaves out what a convolution adds, so that the samples' scales are those of its sums.
func (r *runner) inspect(old uintptr, outputs bool) *results {
	c := r.call
	one := op.Dense(op.Int64, op.ChannelsFirst, 1)
	one.Align = 8
	for s := range op.Extra {
		if d := &c.Operands[s]; d.DType.IsFloat() && isOutput(c, s) == outputs {
			o := r.begin(op.Scan, op.Identity, op.X, d, c.Ptr[s])
			o.Operands[op.Index], o.Ptr[op.Index] = one, r.results+unsafe.Offsetof(results{}.nonFinite)+8*uintptr(s)
			r.run(o)
		}
	}
	check := op.Op{Key: c.WithoutEpilogue(), Args: c.Args}
	check.Flags |= op.Check
	check.Axis, check.Seed = sampleCount(&c.Key), 1
	check.Operands[op.Index], check.Ptr[op.Index] = op.Dense(op.Float64, op.ChannelsFirst, check.Axis, 4), r.results
	if c.Kind.IsConv() {
		check.Set(op.Accumulate|op.InPlace, false)
		if old != 0 {
			check.Operands[op.Residual], check.Ptr[op.Residual] = c.Operands[c.Kind.Output()], old
		}
		if !outputs {
			check.Operands[op.Bias], check.Operands[op.Residual] = op.Desc{}, op.Desc{}
		}
	}
	r.run(&check)
	if outputs {
		r.sumAgain()
	}
	size := unsafe.Offsetof(results{}.fetched)
	for s := op.Own; s < op.Slots; s++ {
		if !c.Operands[s].Present() {
			continue
		}
		start := unsafe.Offsetof(results{}.fetched) + uintptr(s-op.Own)*unsafe.Sizeof(results{}.fetched[0])
		o := r.begin(op.Scan, op.Identity, op.X, &c.Operands[s], c.Ptr[s])
		o.Flags, o.Axis = op.Check, check.Axis
		o.Operands[op.State], o.Ptr[op.State] = check.Operands[op.Index], r.results
		o.Operands[op.Index], o.Ptr[op.Index] = op.Dense(op.Float64, op.ChannelsFirst, check.Axis), r.results+start
		o.Operands[op.Index].Align = 8
		r.run(o)
		size = start + unsafe.Sizeof(results{}.fetched[0])
	}
	if r.listed != nil {
		return nil
	}

	fetch := driver.Step{Kind: driver.StepCopy, Args: []driver.Arg{{Add: uint64(r.address)}, {Add: uint64(r.results)}, {Add: uint64(size)}}}
	if r.err == nil {
		r.err = r.on.Run(c, &queue.Program{Code: driver.NewProgram(fetch)}, 0)
	}
	if r.err == nil {
		r.err = r.on.Drain(c)
	}
	return (*results)(unsafe.Pointer(&r.pinned[0]))
}

// informative reports whether the caller's inputs are finite, and varied enough for a wrong plan to show.
func (r *runner) informative() bool {
	c, got := r.call, r.inspect(0, false)
	for s := range op.Extra {
		if r.err != nil || c.Operands[s].DType.IsFloat() && !isOutput(c, s) && got.nonFinite[s] >= 0 {
			return false
		}
	}
	samples, telling := got.samples[:sampleCount(&c.Key)], 0
	for i, s := range samples {
		if s.Scale > 0 && (c.Kind.IsConv() || i > 0 && s.Want != samples[i-1].Want) {
			telling++
		}
	}
	return 4*telling > len(samples)
}

// firstNonFinite returns the first output that holds NaN or an infinity, or op.Slots.
func (r *results) firstNonFinite(o *op.Op) op.Slot {
	for s := range op.Slots {
		if isOutput(o, s) && r.nonFinite[s] >= 0 {
			return s
		}
	}
	return op.Slots
}
