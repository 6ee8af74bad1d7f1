package op

import (
	"fmt"
	"math"
	"unique"

	"github.com/safednn/safednn/internal/errs"
)

// MaxSteps is the longest epilogue.
const MaxSteps = 16

// Epilogue is a short elementwise program that follows an operation: what the graph's fuser made of the [Map]s after it.
// The operation's own result is rounded to Head, each step's to its DType, and the last one is stored in the output.
// So the whole gives what its decomposition would: the operation into a temporary, and then a Map for each step.
//
// Steps read the slots from [Extra] on, which have the output's shape, any strides (zero to broadcast) and any dtypes.
// Only after a Map may they also read A, B and C, may an Extra be the output's own view, and may Head differ from
// the output's dtype. With an epilogue, a convolution's output may have any strides, and so may the X of a ConvForward.
//
// A convolution also stores its own result if it has the operand [Own], which is dense and described just as the output is.
// Own, and not the output, may then be the Residual.
//
// It is comparable, and the zero value is no epilogue.
type Epilogue struct{ program unique.Handle[program] }

type program struct {
	head  DType
	count int
	steps [MaxSteps]storedStep
}

// storedStep has its scalars as bits, since NaN is not equal to itself.
type storedStep struct {
	Step
	s1, s2 uint64
}

// Step is one Map in an [Epilogue], with the meaning that it has there.
type Step struct {
	Fn       Fn
	Gradient bool
	In       [3]Source // its A, B and C
	S1, S2   float64
	DType    DType // of its result
}

// Source is where a step's input comes from. The zero value marks an absent one.
type Source uint8

// Head is the result of the operation itself. The steps' results follow it, and the slots come before.
const Head = Source(Slots) + 1

// FromSlot is an operand.
func FromSlot(s Slot) Source { return Source(s) + 1 }

// FromStep is the result of step i.
func FromStep(i int) Source { return Head + 1 + Source(i) }

// Slot returns the operand that s is, if it is one.
func (s Source) Slot() (Slot, bool) { return Slot(s - 1), s != 0 && s < Head }

// Step returns the step whose result s is, if it is one.
func (s Source) Step() (int, bool) { return int(s) - int(Head) - 1, s > Head }

// String names the source as files do: "result", "step0" and so on, "extra0" and so on, or "" if it is absent.
func (s Source) String() string {
	slot, isSlot := s.Slot()
	step, isStep := s.Step()
	switch {
	case isStep:
		return fmt.Sprint("step", step)
	case isSlot && slot >= Extra:
		return fmt.Sprint("extra", int(slot-Extra))
	case isSlot:
		return fmt.Sprint("slot", int(slot))
	case s == Head:
		return "result"
	}
	return ""
}

// NewEpilogue returns the epilogue of up to [MaxSteps] steps, which is none if there are none.
func NewEpilogue(head DType, steps ...Step) Epilogue {
	if len(steps) == 0 {
		return Epilogue{}
	}
	p := program{head: head, count: len(steps)}
	for i, step := range steps {
		p.steps[i] = storedStep{step, math.Float64bits(step.S1), math.Float64bits(step.S2)}
		p.steps[i].S1, p.steps[i].S2 = 0, 0
	}
	return Epilogue{unique.Make(p)}
}

// Present reports whether there is an epilogue.
func (e Epilogue) Present() bool { return e != Epilogue{} }

// Head returns the dtype to which the operation's own result is rounded. There must be an epilogue.
func (e Epilogue) Head() DType { return e.program.Value().head }

// Steps returns a copy of the steps.
func (e Epilogue) Steps() []Step {
	if !e.Present() {
		return nil
	}
	p := e.program.Value()
	steps := make([]Step, p.count)
	for i := range steps {
		stored := &p.steps[i]
		steps[i] = stored.Step
		steps[i].S1, steps[i].S2 = math.Float64frombits(stored.s1), math.Float64frombits(stored.s2)
	}
	return steps
}

// WithoutEpilogue returns the key of the operation alone. Its output has the dtype Head.
func (k *Key) WithoutEpilogue() Key {
	bare := *k
	if k.Epilogue.Present() {
		bare.Operands[k.Kind.Output()].DType = k.Epilogue.Head()
	}
	bare.Epilogue = Epilogue{}
	clear(bare.Operands[Own:])
	return bare
}

// CheckFusion validates a prologue and an epilogue that a user has written, and their operands.
func (k *Key) CheckFusion() *errs.Error {
	if problem := k.prologueProblem(); problem != "" {
		return errs.New(errs.ErrArgument, "%s", problem)
	}
	problem := k.epilogueProblem()
	if problem == "" {
		problem = k.programProblem()
	}
	if problem == "" {
		return nil
	}
	return errs.New(errs.ErrArgument, "%s: an epilogue's inputs have the output's shape, and its last step has the output's dtype", problem)
}

func (k *Key) epilogueProblem() string {
	out, steps := &k.Operands[k.Kind.Output()], k.Epilogue.Steps()
	for s := Extra; s < Slots; s++ {
		if k.Operands[s].Present() && (steps == nil || !k.shaped(out, s)) {
			return k.Role(s) + " fits no epilogue"
		}
	}
	switch own := &k.Operands[Own]; {
	case own.Present() && (steps == nil || *own != *out):
		return "the " + k.Role(Own) + " needs an epilogue, and the output's dtype, shape, strides and alignment"
	case steps == nil:
		return ""
	case !k.TakesEpilogue():
		return "it takes no epilogue"
	case steps[len(steps)-1].DType != out.DType, k.Kind != Map && k.Epilogue.Head() != out.DType:
		return "the epilogue does not fit the output's dtype"
	}
	for i, step := range steps {
		for _, in := range step.In {
			slot, isSlot := in.Slot()
			readable := isSlot && k.Operands[slot].Present() && (slot >= Extra || k.Kind == Map && slot != Out)
			if !step.Fn.isElementwise() || isSlot && !readable || in >= FromStep(i) {
				return fmt.Sprintf("step %d of the epilogue has no such function or input", i)
			}
		}
	}
	return ""
}
