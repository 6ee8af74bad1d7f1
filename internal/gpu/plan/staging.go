package plan

import (
	"slices"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/engine"
	"github.com/safednn/safednn/internal/op"
)

// Staging is a convolution in a form: the steps before and after the engine, and the engine's own problem.
type Staging struct {
	Form
	before, after assembly
	on            operands
	Key           op.Key // the engine's problem
}

// Stage lays out k in the form f.
func (b *Builder) Stage(whole *op.Key, f Form) (*Staging, error) {
	k, kept := f.views(new(new(whole.AfterNorm()).WithoutPrologue())), whole.Operands[op.Own].Present()
	if kept { // the epilogue is a step of its own, from there
		k = new(k.WithoutEpilogue())
	}
	s := &Staging{Form: f, before: assembly{kernels: b.Kernels}}
	own, out := operandsOf(k), k.Kind.Output()
	own[out].at = operandOf(whole, whole.OwnOutput()).at
	s.before.finishNorm(*whole)
	own.readFinished(whole)
	if whole.PreparesInput() {
		own[op.X].at = s.before.prologue(whole).at
	}
	// window returns the part of a staged operand that the caller's fills.
	window := func(slot op.Slot) view {
		v := s.on[slot]
		for axis, size := range own[slot].Dims() {
			start := 0
			if axis >= 2 && slot == op.X && f.Border {
				start = k.Pad[axis+3-v.Rank]
			}
			v = v.narrow(axis, start, size)
		}
		return v
	}
	// Without fusion, the engine may write to the output only if the additions do not need what was there.
	keep := !f.Fused && k.Has(op.Accumulate|op.InPlace)
	for _, slot := range []op.Slot{op.X, op.W, op.Y, op.Bias, op.Residual} {
		switch {
		case !own[slot].Present() || slot > op.Y && !f.Fused:
		case slot == out && (keep || f.stages(k, slot)):
			s.on[slot] = s.before.reserve(f.inner(k, slot))
		case f.stages(k, slot):
			s.on[slot] = s.before.reserve(f.inner(k, slot))
			if s.on[slot].Len() != own[slot].Len() {
				s.before.zero(s.on[slot])
			}
			s.before.copy(window(slot), own[slot])
		default:
			s.on[slot] = own[slot]
		}
	}
	s.Key = s.on.describe(k.WithoutEpilogue())
	if f.Border {
		s.Key.Pad = [3]int{}
	}
	if f.Product {
		asPointwise(&s.Key)
	}
	s.Key.PadEnd = s.Key.Pad // forms has made sure that this gives the same output
	s.after = assembly{kernels: b.Kernels, used: s.before.used}
	if f.Fused {
		s.after.epilogue(k)
	} else {
		s.Key.Fn = op.Identity
		s.Key.Set(op.Accumulate, false)
		if bias := own[op.Bias]; hasAdditions(k) || k.Epilogue.Present() || s.on[out] != own[out] {
			if bias.Present() {
				bias.Desc = bias.Along(1, &own[out].Desc)
			}
			s.after.complete(k, own[out], k.Fn, k.Has(op.Accumulate), window(out), bias, own[op.Residual])
		}
	}
	if kept {
		s.after.epilogue(whole)
	}
	s.after.sums(*whole)
	if s.before.err != nil {
		return nil, s.before.err
	}
	return s, s.after.err
}

// Workspace returns the bytes that the copies before the engine need.
func (s *Staging) Workspace() int64 { return s.before.most }

// Around returns the plan that runs an engine in this staging.
func (s *Staging) Around(k *op.Key, use engine.Use, e *engine.Plan) *Plan {
	var addresses [op.Slots]driver.Arg
	for slot, v := range s.on {
		addresses[slot] = v.at
	}
	whole := assembly{
		steps: slices.Concat(s.before.steps, []driver.Step{e.Step(s.before.end(), &addresses)}, s.after.steps),
		most:  max(s.before.most, s.before.used+e.Workspace, s.after.most),
	}
	p := whole.finish(k, use.String()+s.Describe(k), Recipe{Engine: &use.Choice, Form: s.Form})
	p.Engines, p.frees = []engine.Use{use}, []func() error{e.Close}
	return p
}
