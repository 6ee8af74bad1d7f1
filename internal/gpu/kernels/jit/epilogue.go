package jit

import (
	"fmt"

	"github.com/safednn/safednn/internal/op"
)

// Epilogue is what a kernel needs to apply an operation's epilogue itself: the host's half of epilogue.cuh, which
// shows how.
type Epilogue struct {
	Headers map[string]string // for [Launch.Generated]
	Fields  Fields            // of a fused::Epilogue
}

// Epilogue returns the epilogue of an operation, which may have none. That of a Map begins with the Map's own function.
// A position counts the output's elements in the order of its memory.
func (b *Builder) Epilogue(k *op.Key) Epilogue {
	p, ix, order := b.Program(k), b.Indexing(k), MemoryOrder(&k.Operands[k.Kind.Output()])
	e := Epilogue{
		Headers: p.Headers(ix, func(s op.Slot) string { return ", " + order.OperandForm(&k.Operands[s]) }),
		Fields:  p.Fields(func(s op.Slot) Fields { return ix.FusedOperand(s, &k.Operands[s], order) }),
	}
	if k.Operands[op.Own].Present() {
		e.Fields = append(e.Fields, "own", op.Own)
	}
	return e
}

// longestRun is the most elements that a fused::Operand moves at once.
const longestRun = 8

// OperandForm returns the arguments of a fused::Operand after its type.
func (o AxisOrder) OperandForm(d *op.Desc) string {
	run := longestRun
	for run > 1 && o.Packing(d, run) == Scattered {
		run /= 2
	}
	return fmt.Sprintf("%d, %t, %d", run, o.Packing(d, run) == Repeated, len(o.stretches(d))-1)
}

// FusedOperand returns the fields of a fused::Operand.
func (ix Indexing) FusedOperand(s op.Slot, d *op.Desc, order AxisOrder) Fields {
	stretches := order.stretches(d)
	return Fields{"data", s, "stride", stretches[0].stride, "jump", ix.jumps(stretches)[:max(len(stretches)-1, 1)]}
}
