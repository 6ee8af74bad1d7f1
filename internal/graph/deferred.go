package graph

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// deferNorm never stores a norm's result if its only reader can compute it from the norm's input: a pooling, or another
// norm as its residual.
func (g *Graph) deferNorm(norm *Node) {
	if !isNorm(norm, false) || !norm.Op.Has(op.Training) {
		return
	}
	x, y, next := norm.Operand(op.X), norm.Output(), nextUser(norm)
	if next == nil || len(y.Value.users) > 2 || next.Operand(op.Scale).Value != nil || g.accessedBetween(&x, op.Write, norm.position, next.position) {
		return
	}
	slot := op.X
	if next.Op.Kind == op.BatchNorm {
		slot = op.Residual
	} else if next.Op.Kind != op.Pool {
		return
	}
	if slices.ContainsFunc(next.Uses, func(u Use) bool { return u.Value == y.Value && (u.Slot != slot || !u.same(&y)) }) {
		return
	}
	writer, reader := norm.clone(), next.clone()
	writer.Op.Fn = op.Identity
	writer.Op.Set(op.Deferred, true)
	writer.set(op.Y, View{})
	reader.Op.Set(op.Rectified, norm.Op.Fn == op.ReLU)
	reader.set(slot, x)
	for _, s := range []op.Slot{op.Scale, op.Shift} {
		vector := rows(newCoefficients(s, x.Desc.Shape[1]), 1, 1) // the first is left for the reader, should that be deferred too
		writer.set(s, vector)
		reader.set(s, vector)
	}
	changeAll(map[*Node]*Node{norm: writer, next: reader})
}

// newCoefficients returns room for two rows of a deferred norm's Scale or Shift.
func newCoefficients(s op.Slot, channels int) *Value {
	if s == op.Shift { // a centre and an offset
		channels *= 2
	}
	return NewValue(Temporary, op.Dense(op.Float32, op.ChannelsFirst, 2, channels))
}

func rows(v *Value, first, count int) View {
	d, offset := v.Desc.Narrow(0, first, count)
	return View{Value: v, Offset: offset, Desc: d}
}

// finishInConvolution leaves the last step of a norm with two large inputs to the convolution that comes next, if that
// does little more than read the result: see [op.Key.FinishesNorm].
func (g *Graph) finishInConvolution(norm *Node) {
	if norm.Op.Kind != op.BatchNorm || !norm.Op.Has(op.Training) || norm.Op.Has(op.Deferred) || norm.position+1 == len(g.Nodes) {
		return
	}
	backward, conv := norm.Op.Has(op.Gradient), g.Nodes[norm.position+1]
	first, second, result := op.X, op.Residual, op.Y
	if backward {
		first, second, result = op.DY, op.X, op.DX
	}
	if conv.Op.Kind != op.ConvForward && conv.Op.Kind != op.ConvData || conv.Operand(op.Scale).Value != nil || !narrows(conv) {
		return
	}
	in, finished := conv.Operand(conv.Op.Kind.Input()), norm.Operand(result)
	if !in.same(&finished) || backward && norm.Op.Fn == op.ReLU {
		return
	}
	writer, reader := norm.clone(), conv.clone()
	writer.Op.Fn = op.Identity
	writer.Op.Set(op.Deferred, true)
	for _, s := range []op.Slot{result, op.Residual, op.Signs} {
		writer.set(s, View{})
	}
	reader.Op.Set(op.Rectified, norm.Op.Fn == op.ReLU)
	reader.set(conv.Op.Kind.Input(), norm.Operand(first))
	reader.set(op.Term, norm.Operand(second))
	reader.set(op.Finished, finished)
	reader.set(op.FinishedSigns, norm.Operand(op.Signs))
	for _, s := range []op.Slot{op.Scale, op.Shift} {
		coefficients, written, read := newCoefficients(s, in.Desc.Shape[1]), 1, 1
		if shortcut := norm.Operand(s); shortcut.Value != nil {
			coefficients, read = shortcut.Value, 2
		} else if backward {
			written, read = 2, 2
		}
		writer.set(s, rows(coefficients, 0, written))
		reader.set(s, rows(coefficients, 0, read))
	}
	changeAll(map[*Node]*Node{norm: writer, conv: reader})
}

// narrows reports whether a convolution has one tap and few weights, and at most half as many outputs as inputs.
func narrows(conv *Node) bool {
	const mostWeights = 1 << 16
	in, w, out := conv.Operand(conv.Op.Kind.Input()).Desc, conv.Operand(op.W).Desc, conv.Output().Desc
	return isPlain(conv) && w.Len() == in.Shape[1]*out.Shape[1] && w.Len() <= mostWeights && 2*out.Shape[1] <= in.Shape[1]
}
