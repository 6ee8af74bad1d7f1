package tape

import (
	"cmp"
	"slices"

	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
)

// Root is where a backward pass starts.
type Root struct {
	Output   *core.Tensor
	Gradient *core.Tensor // of its shape and dtype; nil stands for 1, if the output is one number
}

// Backward queues the backward pass on sc, which is on no tape. It adds to the gradients of the trainable parameters,
// and sets those of the tracked inputs. If a root depends on neither, that is an error unless allowConstant is set.
//
// Whatever can be refused is refused before anything is queued, and then the tape stays as it was.
func (t *Tape) Backward(sc *core.Scope, allowConstant bool, roots ...Root) error {
	start, entries, err := t.plan(sc, allowConstant, roots)
	if err != nil {
		return err
	}
	p := &pass{scope: sc.Child(), results: sc}
	for _, e := range entries {
		if e.input != nil && e.input.Into != nil {
			startFrom(e.input.Into, &e.outputs[0])
		}
	}
	p.enter(start)
	for _, at := range start.reads {
		if at.variable.wanted {
			p.seed(at, roots[at.slot].Gradient)
		}
	}
	for _, e := range slices.Backward(entries) {
		if p.err == nil && e.reached {
			p.enter(e)
			p.step()
		}
		for _, o := range e.outputs {
			if o.last() {
				o.variable.gradient.release()
			}
		}
		e.release()
	}
	for _, release := range p.borrowed {
		release()
	}
	return cmp.Or(p.err, p.scope.Close())
}

// plan checks a backward pass, and ends the recording. The roots are the reads of start, with their numbers as slots.
func (t *Tape) plan(sc *core.Scope, allowConstant bool, roots []Root) (start *entry, entries []*entry, err error) {
	t.mu.Lock()
	start, err = t.describeRoots(sc, allowConstant, roots)
	if err == nil {
		moveShortcutsFirst(t.entries)
		t.dropUnwanted()
		err = t.checkEntries(sc, start)
	}
	t.mu.Unlock()
	if err != nil {
		return nil, nil, err
	}
	entries = t.endRecording()
	for _, e := range entries {
		if !e.reached {
			e.release()
		}
	}
	return start, entries, nil
}

// maxRoots is the most outputs that one backward pass starts from.
const maxRoots = 256

func (t *Tape) describeRoots(sc *core.Scope, allowConstant bool, roots []Root) (*entry, error) {
	c := core.Begin(sc, op.External, "backward", "")
	start := newEntry(c)
	if len(roots) > maxRoots {
		c.Failf(errs.ErrArgument, "there are %d outputs, and the limit is %d", len(roots), maxRoots)
	}
	for i, r := range roots {
		y, dy := r.Output.Desc(), r.Gradient.Desc()
		if !y.Present() || r.Gradient == nil { // the values of an output are not read, so a layer's may have been freed
			c.Hold("the output", r.Output, op.Read)
		}
		if r.Gradient != nil {
			c.Hold("dy", r.Gradient, op.Read)
		}
		c.Fail(t.usable())
		switch {
		case !c.OK():
			return nil, c.End()
		case !y.DType.IsFloat():
			c.Failf(errs.ErrDType, "output %v is %v, which has no gradient: only the float types have", y.Dims(), y.DType)
		case r.Gradient == nil && y.Len() != 1:
			c.Failf(errs.ErrShape, "the loss is %v, but must be one number: reduce it with nn.Mean, or give its gradient to BackwardFrom", y.Dims())
		case r.Gradient != nil && !dy.SameShape(y):
			c.Failf(errs.ErrShape, "dy is %v, but must be %v", dy.Dims(), y.Dims())
		case r.Gradient != nil && dy.DType != y.DType:
			c.Failf(errs.ErrDType, "dy %v is %v, but must be %v: convert it with tensor.Cast", dy.Dims(), dy.DType, y.DType)
		}
		c.Fail(bypassError(t.origin.BypassOf(r.Output)))
		v, e := t.variableOf(r.Output)
		c.Fail(e)
		if v != nil && r.Gradient == nil {
			c.Fail(v.checkUnedited(t.Scope, r.Output))
		}
		if v != nil {
			start.reads = append(start.reads, v.placeOf(core.Operand{View: r.Output, Given: r.Output, Slot: op.Slot(i)})) //nolint:gosec // see maxRoots
		} else if !allowConstant {
			c.Failf(errs.ErrArgument, "output %v depends on no trainable parameter and no tracked input: pass the tape, and not its scope or stream, to every call of the forward pass",
				y.Dims())
		}
	}
	return start, c.End()
}

// dropUnwanted leaves the entries only the inputs that lead to a parameter that is trainable now, or to an input that is wanted.
func (t *Tape) dropUnwanted() {
	for _, v := range t.variables {
		v.wanted, v.reached = false, false
	}
	for p, v := range t.parameters {
		v.wanted, v.reached = p.Trainable(), false
	}
	for _, e := range t.entries {
		e.reads = slices.DeleteFunc(slices.Clone(e.tracked), func(at place) bool { return !at.variable.wanted })
		for _, o := range e.outputs {
			o.variable.wanted = o.variable.wanted || o.tracked && e.passesOn() || e.input != nil && !e.input.Unwanted
		}
	}
}

// checkEntries finds the entries that a gradient reaches, and the first reason why one cannot pass it on.
func (t *Tape) checkEntries(sc *core.Scope, start *entry) error {
	for _, at := range start.reads {
		at.variable.reached = true
	}
	p := &pass{scope: sc}
	checked := map[*segment]bool{}
	for _, e := range slices.Backward(t.entries) {
		e.reached = e.input != nil && !e.input.Unwanted
		refusal, flows := cmp.Or(bypassError(e.bypassed), e.refusal), false
		for _, o := range e.outputs {
			e.reached = e.reached || o.variable.reached && e.input == nil
			flows = flows || o.variable.reached && o.tracked
			if o.variable.reached && o.tracked && e.rule != nil && o.slot != e.Kind.Output() {
				refusal = noGradient("the gradient that it returns")
			}
		}
		for _, o := range e.outputs {
			o.variable.reached = o.variable.reached && !o.last()
		}
		if !flows || !e.passesOn() {
			continue
		}
		p.enter(e)
		p.check(refusal, checked)
		if p.err != nil {
			return p.err
		}
		for _, at := range e.reads {
			at.variable.reached = true
		}
	}
	for parameter, v := range t.parameters {
		if v.reached && v.wanted && parameter.Value() != v.value {
			p.enter(start)
			p.fail(errs.New(errs.ErrStale, "parameter %v was replaced after the forward pass: replace it after the backward pass", v.value.Shape()))
			return p.err
		}
	}
	return t.openParameters(sc, start)
}

// check fails the pass if the current entry has no gradient, or if a value that it reads has changed.
func (p *pass) check(refusal *errs.Error, checked map[*segment]bool) {
	e := p.entry
	if refusal == nil && len(e.saved) == 0 {
		return
	}
	c := p.begin(op.External)
	c.Fail(refusal)
	for _, s := range e.saved {
		if e.stillReads(s) {
			c.Unchanged(s.role, s.watch, s.tensor)
		}
	}
	p.note(c.End())
	for _, s := range e.saved {
		if s.local != nil && !checked[s.local.segment] {
			checked[s.local.segment] = true
			calls, _ := s.local.segment.neededCalls()
			for _, call := range calls {
				p.enter(call)
				p.check(nil, checked)
			}
		}
	}
}

// openParameters makes the gradient of each parameter that is reached the mirror of its value.
func (t *Tape) openParameters(sc *core.Scope, start *entry) error {
	for _, e := range append([]*entry{start}, t.entries...) { // in an order that repeats, which the map's does not
		for _, at := range e.reads {
			v := at.variable
			if v.parameter == nil || !v.reached || !v.wanted {
				continue
			}
			grad := v.parameter.EnsureGrad(Public(sc))
			if err := grad.Err(); err != nil {
				return err
			}
			v.gradient = gradient{(*core.Tensor)(grad), &share{users: 1}}
		}
	}
	return nil
}

// seed starts the gradient of a root.
func (p *pass) seed(root place, dy *core.Tensor) {
	g := gradient{dy, &share{users: 1, readOnly: true}}
	if dy == nil {
		g = p.temporary(*root.view.Desc())
		p.fill(g.tensor, 1)
		g.isOne = true
	}
	p.addGradient(root, g)
	g.release()
}

// step takes the gradient back through the current entry.
func (p *pass) step() {
	e := p.entry
	if e.input != nil {
		p.setInputGradient(e.input, &e.outputs[0])
		return
	}
	var dy gradient
	for i := range e.outputs {
		if g := p.take(&e.outputs[i]); !g.none() {
			dy = g
		}
	}
	// The inputs' gradients are of the values from before the call, so no more is released once they have been added.
	e.outputs = nil
	if dy.none() {
		return
	}
	defer dy.release()
	if !e.passesOn() {
		return
	}
	p.restore(e)
	switch {
	case p.err != nil:
	case e.custom != nil:
		e.custom.run(p, dy)
	case e.rule != nil:
		e.rule.backward(p, e, dy)
	}
}

// restore makes an entry's saved values usable, as its views.
func (p *pass) restore(e *entry) {
	for _, s := range e.saved {
		s.claim.Open()
		e.views[s.slot] = s.tensor
		if s.local != nil {
			s.local.segment.recompute(p)
			e.views[s.slot] = s.local.in(s.local.values, s.tensor)
		}
	}
}

// take returns the gradient of what a call wrote, if that is tracked, and leaves that of the values from before the call.
func (p *pass) take(o *output) (dy gradient) {
	v := o.variable
	if v.gradient.none() {
		return dy
	}
	if o.tracked {
		dy = v.gradient.hold(v.in(v.gradient.tensor, o.view))
	}
	switch {
	case o.last():
		v.gradient.release()
	case o.overwrites:
		if o.tracked {
			part := p.own(p.clone(dy.tensor))
			dy.release()
			dy = part
		}
		p.makeWritable(v)
		p.fill(v.in(v.gradient.tensor, o.view), 0)
	}
	return dy
}

// startFrom makes the caller's tensor the gradient of an input, if it can be that, so that operations add straight to it.
func startFrom(into *core.Tensor, at *output) {
	if v := at.variable; !v.computed && v.filledBy(at.view) && op.SameView(into.Desc(), at.view.Desc()) {
		v.gradient, at.started = gradient{into, &share{users: 1}}, true
	}
}

// setInputGradient gives a tracked input its gradient, as a dense tensor of its own.
func (p *pass) setInputGradient(in *Input, at *output) {
	v, d := at.variable, at.view.Desc()
	if in.Into != nil {
		in.Gradient = in.Into
		if !at.started && !v.gradient.none() {
			p.apply(op.Step{Fn: op.Identity}, in.Into, in.Into, v.in(v.gradient.tensor, at.view))
		}
		return
	}
	if at.first && v.gradient.writable() && v.filledBy(at.view) && d.IsDense() {
		in.Gradient, v.gradient = v.in(v.gradient.tensor, at.view), gradient{}
	} else {
		in.Gradient = p.allocate(d.Like(d.DType, d.Layout()))
		if v.gradient.none() || d.Len() == 0 {
			p.fill(in.Gradient, 0)
		} else {
			p.apply(op.Step{Fn: op.Identity}, in.Gradient, v.in(v.gradient.tensor, at.view))
		}
	}
	if p.err == nil {
		p.scope.Give(in.Gradient, p.results)
	}
}
