package graph

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// writeInPlaceOfCopies removes a copy of a temporary, as into its part of a concatenation, by making every node that
// uses the temporary use the copy's destination.
func writeInPlaceOfCopies(g *Graph, _ Options) {
	for _, n := range slices.Backward(g.Nodes) {
		from, to := n.Operand(op.A), n.Output()
		if !copiesTemporary(n) || !sameOrder(&from.Desc, &to.Desc) {
			continue
		}
		first, last := from.Value.users[0].position, from.Value.users[len(from.Value.users)-1].position
		busy := g.accessedBetween(&to, op.Update, first-1, n.position)
		diverge := g.accessedBetween(&to, op.Write, n.position, last+1) || g.accessedBetween(&from, op.Write, n.position, last+1)
		if !busy && !diverge && (to.Desc.IsDense() || gapsCostOneCopy(from.Value)) && redirect(from, to, n) {
			n.remove()
		}
	}
}

// gapsCostOneCopy reports whether at most one convolution would have to close gaps in a value, if cuDNN ran them all.
func gapsCostOneCopy(v *Value) bool {
	readers := 0
	for _, n := range v.users {
		if n.Op.Kind == op.ConvForward && n.Operand(op.X).Value == v && n.Operand(op.Scale).Value == nil {
			readers++
		}
	}
	return readers <= 1
}

// copiesTemporary reports whether a node copies all of a private value to another temporary.
func copiesTemporary(n *Node) bool {
	from := n.Operand(op.A)
	return isCopy(n) && from.Value.private() && from.complete()
}

// isCopy reports whether a node copies elements, unchanged, from one value to a temporary.
func isCopy(n *Node) bool {
	if !isElementwise(n) || n.Op.Fn != op.Identity || n.Op.Has(op.Gradient) || len(n.Uses) != 2 {
		return false
	}
	from, to := n.Operand(op.A), n.Output()
	return from.Value != nil && to.Value.Role == Temporary && to.Value != from.Value && from.Desc.DType == to.Desc.DType
}
