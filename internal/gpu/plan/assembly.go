package plan

import (
	"slices"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/gpu/queue"
	"github.com/safednn/safednn/internal/op"
)

// view is a tensor within a program: a caller's operand or a part of the workspace.
type view struct {
	op.Desc
	at driver.Arg
}

func operandOf(k *op.Key, s op.Slot) view {
	return view{k.Operands[s], driver.Arg{Slot: jit.SlotOperands + int(s)}}
}

func (v view) narrow(axis, start, n int) view {
	part, offset := v.Narrow(axis, start, n)
	return view{part, driver.Arg{Slot: v.at.Slot, Add: v.at.Add + uint64(offset)}}
}

// operands are the views that an operation is run on.
type operands [op.Slots]view

func operandsOf(k *op.Key) (all operands) {
	for s := range op.Slots {
		all[s] = operandOf(k, s)
	}
	return all
}

// describe returns k with these operands.
func (o *operands) describe(k op.Key) op.Key {
	for s := range o {
		k.Operands[s] = o[s].Desc
	}
	return k
}

// assembly joins programs into one, and lays out its workspace. Its first error sticks.
type assembly struct {
	kernels kernels.Lowerer
	steps   []driver.Step
	used    int64 // by the views that have been reserved
	most    int64 // including the workspace of the steps
	err     error
}

func (a *assembly) end() driver.Arg {
	return driver.Arg{Slot: jit.SlotWorkspace, Add: uint64(a.used)}
}

// reserve sets aside a dense tensor.
func (a *assembly) reserve(d op.Desc) view {
	const align = 256
	v := view{d, a.end()}
	a.used += (int64(d.Bytes()) + align - 1) / align * align
	a.most = max(a.most, a.used)
	return v
}

func (a *assembly) zero(v view) {
	a.steps = append(a.steps, driver.Step{Kind: driver.StepSet, Args: []driver.Arg{v.at, {}, {Add: uint64(v.Bytes())}}})
}

// embed appends steps that were made for a call of their own, to run on the given operands.
func (a *assembly) embed(steps []driver.Step, workspace int64, on *operands) {
	a.most = max(a.most, a.used+workspace)
	for _, step := range steps {
		step.Args = slices.Clone(step.Args)
		for i, arg := range step.Args {
			base := driver.Arg{Slot: arg.Slot}
			if s := arg.Slot - jit.SlotOperands; s >= 0 && s < int(op.Slots) {
				base = on[s].at
			} else if arg.Slot == jit.SlotWorkspace {
				base = a.end()
			}
			step.Args[i] = driver.Arg{Slot: base.Slot, Add: base.Add + arg.Add}
		}
		a.steps = append(a.steps, step)
	}
}

// sum appends out = fn(the sum of those terms that are present), or adds that to out.
func (a *assembly) sum(out view, fn op.Fn, accumulate bool, terms ...view) {
	k := op.Key{Kind: op.Map, Fn: fn}
	k.Set(op.Accumulate, accumulate)
	a.mapTerms(k, operands{op.Out: out}, terms)
}

// complete appends out = the epilogue of k, if any, of fn(the sum of those terms that are present).
func (a *assembly) complete(k *op.Key, out view, fn op.Fn, accumulate bool, terms ...view) {
	on, m := operands{op.Out: out}, op.Key{Kind: op.Map, Fn: fn, Epilogue: k.Epilogue}
	for s := op.Extra; s < op.Slots; s++ {
		on[s] = operandOf(k, s)
	}
	m.Set(op.Accumulate, accumulate)
	a.mapTerms(m, on, terms)
}

// epilogue appends that of k, if it has one, on the result in its [op.Key.OwnOutput].
func (a *assembly) epilogue(k *op.Key) {
	if k.Epilogue.Present() {
		a.complete(k, operandOf(k, k.Kind.Output()), op.Identity, false, operandOf(k, k.OwnOutput()))
	}
}

// prologue appends that of k, and returns its result.
func (a *assembly) prologue(k *op.Key) view {
	m := k.PrologueAsMap()
	on := operands{op.Out: a.reserve(m.Operands[op.Out])}
	for slot, from := range op.PrologueSlots {
		on[slot] = operandOf(k, from)
	}
	a.mapTerms(m, on, nil)
	return on[op.Out]
}

// mapTerms appends a Map whose inputs are those terms that are present.
func (a *assembly) mapTerms(k op.Key, on operands, terms []view) {
	slots := []op.Slot{op.A, op.B, op.C}
	for _, term := range terms {
		if term.Present() {
			on[slots[0]], slots = term, slots[1:]
		}
	}
	a.lower(on.describe(k), &on)
}

// lower appends an operation on the given operands.
func (a *assembly) lower(k op.Key, on *operands) {
	if a.err == nil {
		var lowered jit.Lowered
		lowered, a.err = a.kernels.Lower(&k)
		a.embed(lowered.Steps, lowered.Workspace, on)
	}
}

// finishNorm appends that step of k, if it has one.
func (a *assembly) finishNorm(k op.Key) {
	if k.FinishesNorm() {
		k.Set(op.OnlyNorm, true)
		a.lower(k, new(operandsOf(&k)))
	}
}

// readFinished makes the result of that step, if k has one, the input among operands that are views of k's.
func (o *operands) readFinished(k *op.Key) {
	if k.FinishesNorm() {
		o[k.Kind.Input()].at.Slot = operandOf(k, op.Finished).at.Slot
	}
}

// sums appends what those of k, if it has them, add to its stored result.
func (a *assembly) sums(k op.Key) {
	if k.HasSums() {
		k.Set(op.OnlySums, true)
		a.lower(k, new(operandsOf(&k)))
	}
}

func (a *assembly) copy(dst, src view) { a.sum(dst, op.Identity, false, src) }

func (a *assembly) finish(k *op.Key, name string, r Recipe) *Plan {
	exclusive := slices.ContainsFunc(a.steps, func(s driver.Step) bool { return s.Kind == driver.StepEngine })
	return &Plan{
		Program: queue.Program{Key: *k, Name: name, Workspace: a.most, Code: driver.NewProgram(a.steps...), Exclusive: exclusive},
		Recipe:  r,
	}
}
