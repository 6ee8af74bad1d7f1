package planner

import (
	"errors"
	"math"
	"slices"
	"unsafe"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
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
	nonFinite [op.Slots]int64 // for each operand that was scanned, the first position that is not finite, or -1
}

// verify runs a plan on the trial and reports whether it was checked, and whether it may be used.
// Where scratch does not fit it may be used unchecked, and its calls are checked instead.
func (s *search) verify(p *plan) (checked, ok bool) {
	o := &s.call
	if !s.checks(&o.Key) {
		return false, true
	}
	if !s.prepare() {
		return false, errors.Is(s.trial.err, errs.ErrOutOfMemory)
	}
	err := s.withWorkspace(p, func(workspace uintptr) error {
		r := s.runner(s.queue, o)
		r.poison(s.trial.old)
		r.poisonWorkspace(p, workspace)
		if r.err == nil {
			r.err = s.queue.Run(o, &p.Program, workspace)
		}
		got := r.inspect(s.trial.old, true)
		if r.err != nil {
			return r.err
		}
		if err := judge(o, p, got, true); err != nil {
			return s.reject(o, p, err)
		}
		if p.Kernels == nil {
			p.Kernels, _ = s.queue.KernelNames(o, &p.Program, workspace) // reports do without them
		}
		return nil
	})
	if errors.Is(err, errs.ErrOutOfMemory) && errs.As(err).Memory != nil {
		return false, true
	}
	if err != nil {
		s.drop(p.Name, p.Workspace, err)
	}
	return true, err == nil
}

func (p *Planner) reject(o *op.Op, c *plan, why *errs.Error) error {
	p.rejected.Add(1)
	p.config.Logger.Warn("rejected by the checker", "plan", c.Name, "reason", why.Message, "operation", o.Summary(), "case", o.Case(c.Name))
	why.Message, why.Plan = "rejected by the checker: "+why.Message, c.Name
	return why
}

// runChecked runs an unchecked plan on the caller's operands and checks that result. Zeros and NaN say nothing about
// a plan, so it stays unchecked until its inputs do. An operation that overwrites an input cannot be checked this way.
func (p *Planner) runChecked(q *queue.Queue, o *op.Op, workspace uintptr, e *entry) error {
	if err := q.Drain(o); err != nil {
		return err
	}
	p.planning.Lock()
	defer p.planning.Unlock()
	if overwrites(o) {
		s := p.lab.newSearch(o, &o.Key, e.terms)
		defer s.close()
		checked, ok := s.verify(e.eager)
		if e.checked.Store(checked && ok); !ok {
			return s.failure()
		}
		return q.Run(o, &e.eager.Program, workspace)
	}
	r := p.lab.runner(q, o)
	r.poison(0)
	r.poisonWorkspace(e.eager, workspace)
	if err := q.Run(o, &e.eager.Program, workspace); err != nil {
		return err
	}
	informative := r.informative()
	got := r.inspect(0, true)
	if r.err != nil || !informative {
		return p.device.Err() // the call itself has been queued
	}
	if err := judge(o, e.eager, got, false); err != nil {
		return p.reject(o, e.eager, err)
	}
	finite := got.firstNonFinite(o) == op.Slots
	if e.checked.Store(finite); finite || !o.Kind.IsConv() {
		return nil
	}
	// Run on zeros, an overflow happens again, and a value that is left unwritten is finite.
	unwritten := judge(o, e.eager, got, true)
	r.zero = true
	r.poison(0)
	r.poisonWorkspace(e.eager, workspace)
	if err := q.Run(o, &e.eager.Program, workspace); err != nil {
		return err
	}
	if r.inspect(0, true).firstNonFinite(o) == op.Slots && r.err == nil {
		return p.reject(o, e.eager, unwritten)
	}
	return p.device.Err()
}

func overwrites(o *op.Op) bool {
	inPlace := func(out, in op.Slot) bool { return o.Operands[out].Present() && o.Ptr[out] == o.Ptr[in] }
	return o.Has(op.Accumulate|op.AccumulateDW|op.AccumulateDB|op.InPlace) ||
		inPlace(op.Y, op.X) || inPlace(op.Y, op.Residual) || inPlace(op.DX, op.DY) || inPlace(op.DResidual, op.DY)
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
		case old != 0:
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
func (r *runner) poisonWorkspace(p *plan, workspace uintptr) {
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
	for s := range op.Slots {
		if d := &c.Operands[s]; d.DType.IsFloat() && isOutput(c, s) == outputs {
			o := r.begin(op.Scan, op.Identity, op.X, d, c.Ptr[s])
			o.Operands[op.Index], o.Ptr[op.Index] = one, r.results+unsafe.Offsetof(results{}.nonFinite)+8*uintptr(s)
			r.run(o)
		}
	}
	check := op.Op{Key: c.Key, Args: c.Args}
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

	fetch := driver.Step{Kind: driver.StepCopy, Args: []driver.Arg{{Add: uint64(r.address)}, {Add: uint64(r.results)}, {Add: uint64(len(r.pinned))}}}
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
	for s := range op.Slots {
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

// judge returns why the results are wrong, or nil. On scratch, nothing can overflow and errors are independent.
func judge(o *op.Op, p *plan, r *results, scratch bool) *errs.Error {
	if s := r.firstNonFinite(o); scratch && s < op.Slots {
		return errs.New(errs.ErrWrongResult, "position %d of its %s was left unwritten, or is not finite", r.nonFinite[s], o.Role(s))
	}
	samples, typical := r.samples[:sampleCount(&o.Key)], 0.0
	for _, s := range samples {
		typical += s.Scale * s.Scale / float64(len(samples))
	}
	var wrong []op.Sample
	for i, s := range samples {
		var limit float64
		if o.Kind.IsConv() {
			scale := max(s.Scale, math.Sqrt(typical))
			if !scratch {
				scale = max(scale, math.Abs(s.Want))
			}
			limit = convTolerance(&o.Key, p.recipe.transformed(), s.Want, scale)
		} else {
			limit = normTolerance(&o.Key, i%op.SamplesPerChannel, s.Scale)
		}
		overflows := !scratch && math.IsInf(s.Got, 0) && math.Abs(s.Want) > math.MaxUint16/2
		if !(math.Abs(s.Got-s.Want) <= limit) && !overflows {
			wrong = append(wrong, s)
		}
	}
	if len(wrong) == 0 {
		return nil
	}
	worst := slices.MaxFunc(wrong, func(a, b op.Sample) int {
		return int(math.Copysign(1, math.Abs(a.Got-a.Want)-math.Abs(b.Got-b.Want)))
	})
	return errs.New(errs.ErrWrongResult, "%d of %d sampled values are wrong, such as %.6g for %.6g at position %.0f, where the sum's scale is %.3g",
		len(wrong), len(samples), worst.Got, worst.Want, worst.Position, worst.Scale)
}

// convTolerance bounds the error of one output, given the root of the sum of its terms' squares. Independent rounding
// errors grow with that scale: once for the inputs and the output, and with the root of the length for the additions.
// The factors put the bound beyond six deviations, and for any length it stays far below the value itself.
func convTolerance(k *op.Key, transformed bool, want, scale float64) float64 {
	dtype := k.Operands[op.W].DType
	rounding, adding := op.Roundoff(dtype), op.Roundoff(op.Accumulator(dtype))
	if dtype == op.Float32 && k.Has(op.TF32) {
		rounding = 2 * op.Roundoff(op.Float16) // as many bits, but some engines truncate
	}
	relative := 6*rounding + 16*adding*(math.Sqrt(float64(k.Terms()))+8)
	if transformed {
		relative = min(8*relative, max(relative, 0.05))
	}
	return 2*rounding*math.Abs(want) + relative*scale + smallestStep(dtype)
}

func smallestStep(t op.DType) float64 {
	if t == op.Float16 {
		return 0x1p-23
	}
	return math.SmallestNonzeroFloat32
}

// normTolerance bounds the error of a channel's i-th sample. The scale already holds the reference's error analysis.
func normTolerance(k *op.Key, i int, scale float64) float64 {
	slot := op.X
	if i < 2 && k.Has(op.Gradient) {
		slot = []op.Slot{op.DW, op.DBias}[i]
	} else if i < 2 {
		slot = op.Mean
	}
	return (8*op.Roundoff(k.Operands[slot].DType) + 64*op.Roundoff(op.Accumulator(k.Operands[op.X].DType))) * scale
}
