package jit

import (
	"fmt"
	"slices"
	"strings"

	"github.com/safednn/safednn/internal/op"
)

// Program is the elementwise work of an operation (see [op.Key.Program]) as CUDA. Its scalars are arguments, so
// programs of one structure compile once.
type Program struct {
	Inputs []op.Slot // the operands that it reads
	Number op.DType  // of its result, before that is converted to the output's dtype

	key          *op.Key
	instructions []op.Instruction
}

// Program returns the program of an operation.
func (b *Builder) Program(k *op.Key) *Program {
	p := &Program{key: k, instructions: k.Program(), Number: k.Operands[k.Kind.Output()].DType}
	known := len(p.instructions) > 0 && p.instructions[0].Result == op.Head || k.Kind != op.Map && k.Kind != op.Reduce
	if !known || slices.ContainsFunc(p.instructions, func(in op.Instruction) bool { return in.Formula == nil }) {
		b.Fail("no kernel has every function of this %v", k.Kind)
		p.instructions = nil
	}
	for _, in := range p.instructions {
		p.Number = in.Number
		for _, source := range in.In {
			if slot, ok := source.Slot(); ok && !slices.Contains(p.Inputs, slot) {
				p.Inputs = append(p.Inputs, slot)
			}
		}
	}
	return p
}

// InputName is what the kernels call input i of a program.
func InputName(i int) string { return fmt.Sprint("in", i) }

// InputType is the type as which the kernels read a dtype. A bool's byte may have any value.
func InputType(t op.DType) op.DType {
	if t == op.Bool {
		return op.Uint8
	}
	return t
}

// Fields returns the members that input gives for each input, and then the scalars.
func (p *Program) Fields(input func(op.Slot) Fields) (fields Fields) {
	for i, slot := range p.Inputs {
		fields = append(fields, InputName(i), input(slot))
	}
	var scalars []any
	for _, in := range p.instructions {
		if in.Result == op.Head {
			scalars = append(scalars, Scalar(1), Scalar(2))
		} else {
			scalars = append(scalars, in.S1, in.S2)
		}
	}
	if scalars == nil { // C has no empty arrays
		scalars = []any{0.0}
	}
	return append(fields, "scalars", scalars)
}

// Headers returns the generated header program.cuh, for [Launch.Generated]. In the namespace fused it has
//
//	Position                            an unsigned type of the width ix
//	Head, Result                        the dtypes of the operation's own result, and of the output
//	Number                              the type of [Program.Number]
//	Scalars                             the type of the member scalars
//	evaluate(scalars, head, inputs...)  one element as a Number; that of a Map or a Reduce ignores the head
//
// The macro FUSED_INPUTS(F) expands to F(name, type) for each input, with any further arguments that form gives.
// FUSED_OWN is defined if the operation has the operand [op.Own].
func (p *Program) Headers(ix Indexing, form func(op.Slot) string) map[string]string {
	out := p.key.Operands[p.key.Kind.Output()].DType
	var text, parameters strings.Builder
	text.WriteString("#pragma once\n#include \"function.cuh\"\n")
	if p.key.Operands[op.Own].Present() {
		text.WriteString("#define FUSED_OWN\n")
	}
	text.WriteString("#define FUSED_INPUTS(F)")
	for i, slot := range p.Inputs {
		t := InputType(p.key.Operands[slot].DType)
		fmt.Fprintf(&text, " F(%s, %v%s)", InputName(i), t, form(slot))
		fmt.Fprintf(&parameters, ", %v %s", t, InputName(i))
	}
	fmt.Fprintf(&text, "\nnamespace fused {\ntypedef uint%d Position;\ntypedef %v Head, Result;\ntypedef %v Number;\n", ix, out, p.Number)
	fmt.Fprintf(&text, "typedef double Scalars[%d];\n", max(2*len(p.instructions), 1))
	fmt.Fprintf(&text, "DEVICE Number evaluate(const Scalars& scalars, Head head%s) {\n", &parameters)
	for i := range p.instructions {
		p.writeInstruction(&text, i)
	}
	if len(p.instructions) == 0 {
		text.WriteString("  return head;\n")
	}
	text.WriteString("}\n}\n")
	return map[string]string{"program.cuh": text.String()}
}

// writeInstruction writes a block that rounds its value to a variable or, if it is the last, returns it.
func (p *Program) writeInstruction(text *strings.Builder, i int) {
	in, last := &p.instructions[i], i == len(p.instructions)-1
	if !last {
		fmt.Fprintf(text, "  %v %s;\n", in.DType, p.name(in.Result))
	}
	fmt.Fprintf(text, "  {\n    typedef %v N;\n    const N s1 = convert<N>(scalars[%d]), s2 = convert<N>(scalars[%d])", in.Number, 2*i, 2*i+1)
	for j := range in.Inputs {
		fmt.Fprintf(text, ", %c = %s", "abc"[j], p.argument(in, j))
	}
	formula := in.CUDA
	// The terms of a sum are not rounded, so only a value that is stored may be as coarse as a half type.
	summed := p.key.Kind == op.Reduce || p.key.Has(op.Accumulate)
	if in.Half != "" && in.Number == op.Float32 && in.DType != op.Accumulator(in.DType) && !summed {
		formula = in.Half
		fmt.Fprintf(text, ";\n    typedef %v Stored", in.DType)
	}
	if last {
		fmt.Fprintf(text, ";\n    return %s;\n  }\n", formula)
	} else {
		fmt.Fprintf(text, ";\n    %s = convert<%v>((N)(%s));\n  }\n", p.name(in.Result), in.DType, formula)
	}
}

// argument returns the expression for input j of a formula.
func (p *Program) argument(in *op.Instruction, j int) string {
	value := func(j int) string {
		switch in.Types[j] {
		case 0:
			return fmt.Sprintf("N(%v)", in.Default)
		case op.Bool:
			return fmt.Sprintf("N(%s != 0)", p.name(in.In[j]))
		}
		return fmt.Sprintf("N(widen(%s))", p.name(in.In[j]))
	}
	expression := value(j)
	for term := 1; in.Inputs == 1 && term < len(in.In); term++ {
		if in.In[term] != 0 {
			expression = fmt.Sprintf("plus(%s, %s)", expression, value(term))
		}
	}
	return expression
}

// name returns the variable that holds a source.
func (p *Program) name(source op.Source) string {
	if slot, ok := source.Slot(); ok {
		return InputName(slices.Index(p.Inputs, slot))
	}
	if step, ok := source.Step(); ok {
		return fmt.Sprint("step", step)
	}
	if p.instructions[0].Result == op.Head {
		return "own"
	}
	return "head"
}
