package graph

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// formPrologues joins to a convolution the Map before it, which fuse has left over: a scale for each channel, with a
// shift and a ReLU, or a copy that only closes the gaps in its input.
func formPrologues(g *Graph, _ Options) {
	for _, conv := range g.Nodes {
		if conv.Op.Kind != op.ConvForward || !wantsChannelsLast(conv) {
			continue
		}
		x := conv.Operand(op.X)
		before := g.soleProducer(x, conv)
		if before == nil || !x.same(new(before.Output())) {
			continue
		}
		var fused *Node
		if from := before.Operand(op.A); isCopy(before) && sameOrder(&from.Desc, &x.Desc) && !from.Desc.Repeats() {
			fused = conv.clone()
			fused.set(op.X, from)
		} else if wantsPrologue(conv) {
			fused = withPrologue(before, conv)
		}
		if fused != nil && fused.valid() {
			replaceMembers([]*Node{before, conv}, fused)
		}
	}
}

// wantsPrologue reports whether a node is a convolution on tensor cores that reads each input once.
func wantsPrologue(n *Node) bool {
	w := n.Operand(op.W).Desc
	return n.Op.Kind == op.ConvForward && wantsChannelsLast(n) && n.Op.Groups == 1 && w.Len() == w.Shape[0]*w.Shape[1]
}

// withPrologue returns the convolution that begins with a Map, which may not be valid, or nil if the Map is no prologue.
func withPrologue(before, conv *Node) *Node {
	key, fused := before.Key(), conv.clone()
	operand := func(source op.Source) View {
		if slot, ok := source.Slot(); ok {
			return before.Operand(slot)
		}
		return View{}
	}
	program, dtype := key.Program(), before.Output().Desc.DType
	x, scale := operand(program[0].In[0]), operand(program[0].In[1])
	if !isBroadcast(scale) {
		x, scale = scale, x
	}
	if program[0].Fn != op.Multiply || !isBroadcast(scale) || x.Desc.DType != dtype || !sameOrder(&x.Desc, new(conv.Operand(op.X).Desc)) {
		return nil
	}
	fused.set(op.X, x)
	fused.set(op.Scale, scale)
	for i, in := range program {
		if in.Gradient || in.DType != dtype && in.DType != op.Accumulator(dtype) {
			return nil
		}
		if i == 0 {
			continue
		}
		terms := slices.DeleteFunc(in.In[:], func(s op.Source) bool { return s == 0 })
		previous := slices.Index(terms, program[i-1].Result)
		if in.Fn != op.Identity && in.Fn != op.ReLU || previous < 0 {
			return nil
		}
		for _, term := range slices.Delete(terms, previous, previous+1) {
			if !isBroadcast(operand(term)) || fused.Operand(op.Shift).Value != nil || fused.Op.Has(op.Rectified) {
				return nil
			}
			fused.set(op.Shift, operand(term))
		}
		fused.Op.Set(op.Rectified, in.Fn == op.ReLU || fused.Op.Has(op.Rectified))
	}
	return fused
}

// isBroadcast reports whether a view has each of its values at several indices.
func isBroadcast(v View) bool { return v.Desc.Bytes() < v.Desc.Len()*v.Desc.DType.Size() }
