package verify

import (
	"math"
	"slices"

	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/gpu/plan"
	"github.com/safednn/safednn/internal/op"
)

// judge returns why the results are wrong, or nil. On scratch, nothing can overflow and errors are independent.
func judge(o *op.Op, p *plan.Plan, r *results, scratch bool) *errs.Error {
	if e := r.unwritten(o); e != nil && scratch && staysFinite(&o.Key) {
		return e
	}
	samples, typical := r.samples[:sampleCount(&o.Key)], 0.0
	for _, s := range samples {
		typical += s.Scale * s.Scale / float64(len(samples))
	}
	var wrong []op.Sample
	var convLimit func(want, scale float64) float64
	if o.Kind.IsConv() {
		convLimit = convTolerance(&o.Key, p.Recipe.Transformed())
	}
	epilogue := newExpectation(&o.Key)
	for i, s := range samples {
		var limit float64
		if o.Kind.IsConv() {
			scale := max(s.Scale, math.Sqrt(typical))
			if !scratch {
				scale = max(scale, math.Abs(s.Want))
			}
			limit = convLimit(s.Want, scale)
		} else {
			limit = normTolerance(&o.Key, i%op.SamplesPerChannel, s.Scale)
		}
		if o.Epilogue.Present() && (o.Kind.IsConv() || i%op.SamplesPerChannel >= 2) {
			head := around(s.Want, limit).storedAs(o.Epilogue.Head())
			if own := r.fetched[0][i]; o.Operands[op.Own].Present() && !head.has(own) {
				s.Got = own
				wrong = append(wrong, s)
				continue
			}
			allowed := epilogue.of(head, func(slot op.Slot) bounds { return exactly(r.fetched[slot-op.Own][i]) })
			if !allowed.has(s.Got) {
				s.Want = allowed.low/2 + allowed.high/2
				wrong = append(wrong, s)
			}
			continue
		}
		overflows := !scratch && math.IsInf(s.Got, 0) && math.Abs(s.Want) > math.MaxUint16/2
		if !(math.Abs(s.Got-s.Want) <= limit) && !overflows {
			wrong = append(wrong, s)
		}
	}
	if len(wrong) == 0 {
		return r.sums.judge(&o.Key)
	}
	worst := slices.MaxFunc(wrong, func(a, b op.Sample) int {
		return int(math.Copysign(1, math.Abs(a.Got-a.Want)-math.Abs(b.Got-b.Want)))
	})
	return errs.New(errs.ErrWrongResult, "%d of %d sampled values are wrong, such as %.6g for %.6g at position %.0f, where the sum's scale is %.3g",
		len(wrong), len(samples), worst.Got, worst.Want, worst.Position, worst.Scale)
}

// unwritten returns the error for an output that is not finite everywhere, or nil.
func (r *results) unwritten(o *op.Op) *errs.Error {
	s := r.firstNonFinite(o)
	if s == op.Slots {
		return nil
	}
	return errs.New(errs.ErrWrongResult, "position %d of its %s was left unwritten, or is not finite", r.nonFinite[s], o.Role(s))
}

// convTolerance bounds the error of one output, given the root of the sum of its terms' squares. Independent rounding
// errors grow with that scale: once for the inputs and the output, and with the root of the length for the additions.
// The factors put the bound beyond six deviations, and for any length it stays far below the value itself.
func convTolerance(k *op.Key, transformed bool) func(want, scale float64) float64 {
	dtype := k.Operands[op.W].DType
	rounding, adding := op.Roundoff(dtype), op.Roundoff(op.Accumulator(dtype))
	if dtype == op.Float32 && k.Has(op.TF32) {
		rounding = 2 * op.Roundoff(op.Float16) // as many bits, but some engines truncate
	}
	relative := 6*rounding + 16*adding*(math.Sqrt(float64(k.Terms()))+8)
	if transformed {
		relative = min(8*relative, max(relative, 0.05))
	}
	return func(want, scale float64) float64 {
		return 2*rounding*math.Abs(want) + relative*scale + smallestStep(dtype)
	}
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
