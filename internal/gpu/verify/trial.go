package verify

import (
	"math"

	"github.com/safednn/safednn/internal/alloc"
	"github.com/safednn/safednn/internal/gpu/plan"
	"github.com/safednn/safednn/internal/op"
)

// Trial is an operation on scratch operands with random inputs.
type Trial struct {
	checker *Checker
	call    *op.Op
	kernels Kernels
	listed  *[]op.Key // if it is set, the trial has no memory, and only lists its operations
	blocks  []*alloc.Block
	old     uintptr // what the output holds before a run that adds to it
}

// NewTrial points a call's addresses at new scratch operands, and fills those.
func (c *Checker) NewTrial(call *op.Op, kernels Kernels) (*Trial, error) {
	t := &Trial{checker: c, call: call, kernels: kernels}
	if err := t.fill(); err != nil {
		t.Free()
		return nil, err
	}
	return t, nil
}

func (t *Trial) runner() *runner {
	return &runner{Checker: t.checker, on: t.checker.Queue, call: t.call, kernels: t.kernels, listed: t.listed}
}

// Free gives the scratch back.
func (t *Trial) Free() {
	for _, b := range t.blocks {
		b.Free(nil)
	}
	t.blocks = nil
}

// Check runs a plan on the trial. If its result is wrong, the error is an errs.ErrWrongResult.
func (t *Trial) Check(p *plan.Plan, workspace uintptr) error {
	r := t.runner()
	r.poison(t.old)
	r.poisonWorkspace(p, workspace)
	if r.err == nil {
		r.err = r.on.Run(t.call, &p.Program, workspace)
	}
	got := r.inspect(t.old, true)
	if r.err != nil {
		return r.err
	}
	if err := judge(t.call, p, got, true); err != nil {
		return t.checker.reject(t.call, p, err)
	}
	return nil
}

func (t *Trial) fill() error {
	o := t.call
	take := func(d *op.Desc) (uintptr, error) {
		if t.listed != nil {
			return op.MaxAlign, nil
		}
		b, err := t.checker.Scratch.Alloc(int64(d.Bytes()) + op.MaxAlign)
		if err != nil {
			return 0, err
		}
		t.blocks = append(t.blocks, b)
		return b.Address + uintptr(d.Align%op.MaxAlign), nil
	}
	var err error
	for slot := range op.Slots {
		if d := &o.Operands[slot]; d.Present() && err == nil {
			o.Ptr[slot], err = take(d)
		}
	}
	if out := o.OwnOutput(); o.Has(op.InPlace) {
		t.old, o.Ptr[op.Residual] = o.Ptr[op.Residual], o.Ptr[out]
	} else if o.Kind.IsConv() && o.Has(op.Accumulate) && err == nil {
		t.old, err = take(&o.Operands[out])
	}
	if err != nil {
		return err
	}
	r := t.runner()
	// Sums of any length then come out near 1, like the bias: neither hides the other, and float16 does not overflow.
	size := 1.0
	if o.Kind.IsConv() {
		size = math.Pow(float64(o.Terms()), -0.25)
	}
	for slot := range op.Slots {
		switch d := &o.Operands[slot]; {
		case !d.Present():
		case o.FinishesNorm() && (slot == op.Term || slot == op.Shift):
			r.random(d, o.Ptr[slot], -size, size)
		case slot >= op.Scale || slot == op.X && o.PreparesInput(): // which may be broadcast, so it is filled as plain memory
			flat := op.Dense(d.DType, op.ChannelsFirst, d.Bytes()/d.DType.Size())
			flat.Align = d.Align
			if slot == op.X || slot == op.Shift {
				r.random(&flat, o.Ptr[slot], -size, size)
			} else if d.DType.IsFloat() {
				r.random(&flat, o.Ptr[slot], -1, 1)
			} else if r.err == nil {
				r.randomIntegers(&flat, o.Ptr[slot], take)
			}
		case slot == op.Sums && o.Kind == op.BatchNorm && !o.Has(op.Gradient): // which then give a variance above zero
			values := float64(o.Operands[op.X].Len() / o.Operands[op.X].Shape[1])
			r.random(d, o.Ptr[slot], 0.2*values, 0.4*values)
		case slot == op.Signs: // the bits of random numbers will do
			r.random(new(op.Dense(op.BFloat16, op.ChannelsFirst, (d.Len()+1)/2)), o.Ptr[slot], -1, 1)
		case !d.DType.IsFloat():
			r.fill(d, o.Ptr[slot], 0)
		case slot == op.RunningVar || slot == op.W && o.Kind == op.BatchNorm:
			r.random(d, o.Ptr[slot], 0.5, 1.5)
		case slot <= op.Y:
			r.random(d, o.Ptr[slot], -size, size)
		default:
			r.random(d, o.Ptr[slot], -1, 1)
		}
	}
	if t.old != 0 {
		r.random(&o.Operands[o.Kind.Output()], t.old, -1, 1)
	}
	if o.Kind == op.BatchNorm && o.Has(op.Gradient) && o.Has(op.Training) {
		r.saveStatistics()
	}
	return r.err
}
