package jit

import (
	"cmp"
	"fmt"

	"github.com/safednn/safednn/internal/op"
)

// Prologue is what a convolution needs to apply its prologue itself: the host's half of prologue.cuh, which shows how.
type Prologue struct {
	Headers map[string]string // for [Launch.Generated]
	Fields  Fields            // of a before::Prologue
}

// Prologue returns the prologue of a convolution, which may have none.
func (b *Builder) Prologue(k *op.Key) Prologue {
	scale, shift := &k.Operands[op.Scale], &k.Operands[op.Shift]
	stride := func(d *op.Desc) int { return d.Strides[0] * Bit(d.Shape[0] > 1) }
	run := func(d *op.Desc) int { return VectorFor(stride(d), max(int(d.Align)/max(d.DType.Size(), 1), 1)) }
	vectors := func(s op.Slot) Fields { return Fields{"data", OptionalOperand(k, s), "stride", stride(&k.Operands[s])} }
	form := fmt.Sprintf(`#pragma once
namespace before {
typedef %v Scale;
typedef %v Shift;
constexpr int SCALE_RUN = %d, SHIFT_RUN = %d;
constexpr bool SCALED = %t, SHIFTED = %t, RECTIFIED = %t, PER_SAMPLE = %t;
}
`, cmp.Or(scale.DType, op.Float32), cmp.Or(shift.DType, op.Float32), run(scale), run(shift),
		scale.Present(), shift.Present(), k.Has(op.Rectified), stride(scale)+stride(shift) > 0)
	return Prologue{map[string]string{"prologue_form.cuh": form}, Fields{"scale", vectors(op.Scale), "shift", vectors(op.Shift)}}
}
