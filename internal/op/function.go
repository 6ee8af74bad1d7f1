package op

import (
	"fmt"
)

// Function is a row of the table of elementwise functions, which [Map], [Reduce] and an [Epilogue] apply.
// The rows are in the files function_*.go, one for each family.
type Function struct {
	Name string // as users know it, in errors and in nn.ElementwiseBackward
	// Takes is the dtypes that its operator accepts. A key may mix any dtypes: see [Instruction.Number].
	Takes   DTypes
	Scalars int  // how many of S1 and S2 it reads
	Tests   bool // its operator gives Bool

	value    Formula
	gradient Formula // with the flag Gradient; derivatives says what it is of
	// derivatives has one entry for each input. It may be left out for a function of one input whose gradient
	// formula takes A and then DY.
	derivatives []*Derivative
	roles       [3]string // of the inputs in errors, where they have names of their own
}

// Formula computes one element from the inputs A, B and C and the scalars S1 and S2.
type Formula struct {
	// Inputs is how many it reads. A formula of one input is applied to the sum of those that are present.
	Inputs int
	// Optional inputs may be absent, and then have the value Default.
	Optional [3]bool
	Default  float64

	Float Loop[float64]
	Int   Loop[int64] // nil if it has no meaning for integers

	// CUDA is an expression in a, b, c, s1 and s2, of the type N in which it computes. It may call the kernels'
	// function.cuh. Half, if set, replaces it where N is float and the result is rounded to a half type, named Stored.
	CUDA, Half string
}

// Loop applies a formula to slices of one length. out may be a itself, and inputs that it does not read may be nil.
type Loop[T float64 | int64] func(out, a, b, c []T, s1, s2 T)

func unary[T float64 | int64](f func(a T) T) Loop[T] {
	return func(out, a, _, _ []T, _, _ T) {
		for i, v := range a {
			out[i] = f(v)
		}
	}
}

// scaled is unary for a formula that reads the scalars.
func scaled[T float64 | int64](f func(a, s1, s2 T) T) Loop[T] {
	return func(out, a, _, _ []T, s1, s2 T) {
		for i, v := range a {
			out[i] = f(v, s1, s2)
		}
	}
}

func binary[T float64 | int64](f func(a, b T) T) Loop[T] {
	return func(out, a, b, _ []T, _, _ T) {
		for i, v := range a {
			out[i] = f(v, b[i])
		}
	}
}

func ternary[T float64 | int64](f func(a, b, c, s1 T) T) Loop[T] {
	return func(out, a, b, c []T, s1, _ T) {
		for i, v := range a {
			out[i] = f(v, b[i], c[i], s1)
		}
	}
}

// chain is the gradient formula of a function of one input. In CUDA, x is a and dy is b.
func chain(f func(x, dy, s1, s2 float64) float64, cuda string) Formula {
	return Formula{Inputs: 2, CUDA: cuda, Float: func(out, x, dy, _ []float64, s1, s2 float64) {
		for i, v := range x {
			out[i] = f(v, dy[i], s1, s2)
		}
	}}
}

func (f Formula) withHalf(cuda string) Formula {
	f.Half = cuda
	return f
}

// Derivative is the [Map] that gives the gradient of one input of a function, before any sum over the axes along which
// that input was broadcast. Its inputs are the slots A, B and C of the forward pass, and DY, the result's gradient.
// Only the values that it names need saving. It has no DType.
type Derivative struct {
	Step
	Slope bool // it does not read DY, and its result must still be multiplied by that
}

// The sources of a derivative.
var inA, inB, inC, inDY = FromSlot(A), FromSlot(B), FromSlot(C), FromSlot(DY)

// by is a derivative that is the value of a function, and byGradient one that is its gradient formula.
func by(fn Fn, in ...Source) *Derivative {
	d := &Derivative{Step: Step{Fn: fn}}
	copy(d.In[:], in)
	return d
}

func byGradient(fn Fn, in ...Source) *Derivative {
	d := by(fn, in...)
	d.Gradient = true
	return d
}

// asSlope marks a derivative that leaves DY out. It has the given S1, unless the function has scalars of its own.
func (d *Derivative) asSlope(s1 float64) *Derivative {
	d.Slope, d.S1 = true, s1
	return d
}

// The first Fn of each family.
const (
	firstActivation Fn = iota * 32
	firstArithmetic
	firstMath
	firstLogic
	firstOfOtherKinds
)

var functions = func() (all [firstOfOtherKinds]*Function) {
	for _, family := range []map[Fn]*Function{activations, arithmetic, mathematics, logic} {
		for fn, row := range family {
			if row.derivatives == nil && row.value.Inputs == 1 && row.gradient.Inputs == 2 {
				row.derivatives = []*Derivative{byGradient(fn, inA, inDY)}
			}
			all[fn] = row
		}
	}
	return all
}()

// Function returns the row of an elementwise function, or nil if fn is none.
func (fn Fn) Function() *Function {
	if fn >= firstOfOtherKinds {
		return nil
	}
	return functions[fn]
}

func (fn Fn) isElementwise() bool { return fn.Function() != nil }

// Functions lists the elementwise functions.
func Functions() (list []Fn) {
	for fn := range firstOfOtherKinds {
		if fn.isElementwise() {
			list = append(list, fn)
		}
	}
	return list
}

// Inputs returns the number of inputs of the function's formula.
func (f *Function) Inputs() int { return f.value.Inputs }

// Arity returns the number of tensors that its operator takes. That of [Identity] adds two.
func (f *Function) Arity() int {
	if f == Identity.Function() {
		return 2
	}
	return f.value.Inputs
}

// Formula returns the formula of a function or of its gradient, or nil if there is none.
func (fn Fn) Formula(gradient bool) *Formula {
	switch f := fn.Function(); {
	case f == nil:
		return nil
	case !gradient:
		return &f.value
	case f.gradient.Float != nil:
		return &f.gradient
	}
	return nil
}

// Derivative returns the derivative in input i, given the scalars of the forward pass, unless that input has none.
// That of a sum of inputs holds only for [Identity].
func (f *Function) Derivative(i int, s1, s2 float64) (Derivative, bool) {
	if i >= len(f.derivatives) || f.derivatives[i] == nil {
		return Derivative{}, false
	}
	d := *f.derivatives[i]
	if f.Scalars > 0 {
		d.S1, d.S2 = s1, s2
	}
	return d, true
}

// InputSlots are the slots of a function's inputs, in order.
var InputSlots = [3]Slot{A, B, C}

// inputRole names an input of a Map or a Reduce in errors.
func (k *Key) inputRole(i int) string {
	f := k.Fn.Function()
	switch {
	case f != nil && f.roles[i] != "":
		return f.roles[i]
	case f != nil && k.Has(Gradient) && i < f.gradient.Inputs && i == f.value.Inputs:
		return "dy"
	}
	return [...]string{"input", "second input", "third input"}[i]
}

// Instruction is a step with what a back end needs to run it.
type Instruction struct {
	Step
	*Formula          // nil if there is no such function, which [Key.Verify] refuses
	Result   Source   // by which later steps know it
	Types    [3]DType // of the inputs, or zero for an absent one
	// Number is the type in which it computes, and to which its scalars are converted: int64 if no input or result is a
	// float; float64 if one is float64, int32 or int64; and otherwise float32.
	Number DType
}

// Program returns the elementwise work of an operation: the function of a Map or a Reduce, and then its epilogue.
// The scalars of the former belong to the call, and are left zero.
func (k *Key) Program() []Instruction {
	var types [Head + 1 + MaxSteps]DType
	for s := range Slots {
		types[FromSlot(s)] = k.Operands[s].DType
	}
	types[Head] = k.Operands[k.Kind.Output()].DType
	if k.Epilogue.Present() {
		types[Head] = k.Epilogue.Head()
	}
	var program []Instruction
	add := func(step Step, result Source) {
		in := Instruction{Step: step, Formula: step.Fn.Formula(step.Gradient), Result: result}
		for i, source := range step.In {
			in.Types[i] = types[source]
		}
		in.Number, types[result] = number(step.DType, in.Types), step.DType
		program = append(program, in)
	}
	if (k.Kind == Map || k.Kind == Reduce) && k.Fn.isElementwise() {
		own := Step{Fn: k.Fn, Gradient: k.Has(Gradient), DType: types[Head]}
		for i, s := range InputSlots {
			if k.Operands[s].Present() {
				own.In[i] = FromSlot(s)
			}
		}
		add(own, Head)
	}
	for i, step := range k.Epilogue.Steps() {
		add(step, FromStep(i))
	}
	return program
}

func number(result DType, inputs [3]DType) DType {
	var types DTypes
	for _, t := range append(inputs[:], result) {
		types |= 1 << t
	}
	switch {
	case result == Bool && inputs == [3]DType{}: // a fill with 0.5 is true
		return Float64
	case types&Floats == 0:
		return Int64
	case types&(1<<Float64|Integers) != 0:
		return Float64
	}
	return Float32
}

// OwnOutput returns the slot in which an operation alone can leave its result for the epilogue: Own, or else the output.
func (k *Key) OwnOutput() Slot {
	if k.Operands[Own].Present() {
		return Own
	}
	return k.Kind.Output()
}

// EpilogueAsMap returns the Map that applies k's epilogue. Its A is k's [Key.OwnOutput], and its Out is k's output.
func (k *Key) EpilogueAsMap() Key {
	m := Key{Kind: Map, Fn: Identity, Epilogue: k.Epilogue}
	m.Operands[A], m.Operands[Out] = k.Operands[k.Kind.Output()], k.Operands[k.Kind.Output()]
	copy(m.Operands[Extra:], k.Operands[Extra:])
	return m
}

// programProblem compares each instruction with its formula. The sources are known to exist.
func (k *Key) programProblem() string {
	for _, in := range k.Program() {
		name := in.Fn.Function().Name
		switch {
		case in.Formula == nil:
			return name + " has no gradient formula"
		case in.DType.Size() == 0:
			return fmt.Sprintf("%s has a result of %v", name, in.DType)
		case in.Number == Int64 && in.Int == nil:
			return name + " takes no integers"
		}
		for i, t := range in.Types {
			if t == 0 && i < in.Inputs && !in.Optional[i] || t != 0 && i >= in.Inputs && in.Inputs != 1 {
				return fmt.Sprintf("%s takes %d inputs, and was given %v", name, in.Inputs, in.Types)
			}
		}
	}
	return ""
}
