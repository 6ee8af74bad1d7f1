package graph

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// fuseTrainingNorms gives a batch norm of training the sum and the ReLU after it, in both passes. Such a norm takes no
// epilogue, but has those two as operands of its own.
func fuseTrainingNorms(g *Graph, o Options) {
	g.run(o, eachNode((*Graph).joinNormAndSum), eachNode((*Graph).joinMaskAndNorm), eachNode((*Graph).shrinkMask))
}

func eachNode(f func(*Graph, *Node)) func(*Graph, Options) {
	return func(g *Graph, _ Options) {
		for _, n := range g.Nodes {
			if !n.removed {
				f(g, n)
			}
		}
	}
}

func isNorm(n *Node, gradient bool) bool {
	return n.Op.Kind == op.BatchNorm && n.Op.Has(op.Gradient) == gradient && !n.Op.Epilogue.Present()
}

// nextUser returns the first node to read n's output, if that is all of a value that only nodes see and n is its first user.
func nextUser(n *Node) *Node {
	out := n.Output()
	if !out.Value.private() || !out.complete() || len(out.Value.users) < 2 || out.Value.users[0] != n {
		return nil
	}
	return out.Value.users[1]
}

// canMove reports whether n would do the same just before a later position.
func (g *Graph) canMove(n *Node, to int) bool {
	return !slices.ContainsFunc(n.Uses, func(u Use) bool {
		conflict := op.Write
		if u.Access.Writes() {
			conflict = op.Update
		}
		return g.accessedBetween(&u.View, conflict, n.position, to)
	})
}

// mergeInto makes the later of two nodes the fused one, if that is valid.
func (g *Graph) mergeInto(first, second, fused *Node) {
	if g.canMove(first, second.position) && fused.valid() {
		fused.Op.Fused = slices.Concat(first.Origins(), second.Origins())
		first.remove()
		second.become(fused)
	}
}

// joinNormAndSum moves a forward norm into the sum or the ReLU that alone reads its result.
func (g *Graph) joinNormAndSum(norm *Node) {
	if !isNorm(norm, false) || !norm.Op.Has(op.Training) || norm.Op.Fn != op.Identity {
		return
	}
	y, sum := norm.Output(), nextUser(norm)
	if sum == nil || len(y.Value.users) > 2 || !isElementwise(sum) || sum.Op.Has(op.Gradient) || sum.Op.Fn != op.Identity && sum.Op.Fn != op.ReLU {
		return
	}
	fused, reads := norm.clone(), 0
	for _, u := range sum.Uses {
		switch {
		case u.Desc.DType != y.Desc.DType:
			return
		case u.Slot == op.Out:
			fused.set(op.Y, u.View)
		case u.same(&y):
			reads++
		case u.Value == y.Value || fused.Operand(op.Residual).Value != nil:
			return
		default:
			fused.set(op.Residual, u.View)
		}
	}
	fused.Op.Fn = sum.Op.Fn
	if reads == 1 {
		g.mergeInto(norm, sum, fused)
	}
}

// joinMaskAndNorm moves the gradient of a ReLU into the backward norm that reads it first. If other nodes read it too,
// as the gradient of a residual, the norm stores it.
func (g *Graph) joinMaskAndNorm(mask *Node) {
	if !isElementwise(mask) || mask.Op.Fn != op.ReLU || !mask.Op.Has(op.Gradient) {
		return
	}
	masked, norm := mask.Output(), nextUser(mask)
	if norm == nil || !isNorm(norm, true) || norm.Op.Fn != op.Identity || norm.Operand(op.DResidual).Value != nil {
		return
	}
	otherUse := slices.ContainsFunc(norm.Uses, func(u Use) bool {
		return (u.Slot == op.DY) != (u.Value == masked.Value) || u.Slot == op.DY && !u.same(&masked)
	})
	if otherUse || slices.ContainsFunc(mask.Uses, func(u Use) bool { return u.Desc.DType != masked.Desc.DType }) {
		return
	}
	fused := norm.clone()
	fused.Op.Fn = op.ReLU
	fused.set(op.Y, mask.Operand(op.A))
	fused.set(op.DY, mask.Operand(op.B))
	if len(masked.Value.users) > 2 {
		fused.set(op.DResidual, masked)
	}
	g.mergeInto(mask, norm, fused)
}

// unchanged reports whether no node between two others writes to a view, which may be empty.
func (g *Graph) unchanged(v View, first, second *Node) bool {
	return v.Value == nil || !g.accessedBetween(&v, op.Write, first.position, second.position)
}

// sameNorm reports whether a backward norm of training sees the input, weight and statistics of a forward one.
func (g *Graph) sameNorm(forward, backward *Node) bool {
	return backward.Op.Has(op.Training) && forward.Op.Has(op.Training) && !slices.ContainsFunc([]op.Slot{op.X, op.W, op.Mean, op.InvStd}, func(s op.Slot) bool {
		before, after := forward.Operand(s), backward.Operand(s)
		return !before.same(&after) || !g.unchanged(before, forward, backward) || before.Value == forward.Output().Value
	})
}

// shrinkMask spares a backward norm from reading the forward one's whole result, only for its signs. Without a residual it
// computes them again, and with one the forward norm stores them as bits.
func (g *Graph) shrinkMask(backward *Node) {
	y, x := backward.Operand(op.Y), backward.Operand(op.X)
	if !isNorm(backward, true) || backward.Op.Fn != op.ReLU || y.Value == nil || backward.Operand(op.Signs).Value != nil {
		return
	}
	forward := y.Value.users[0]
	unchanged := func(v View) bool { return g.unchanged(v, forward, backward) }
	result, bias := forward.Operand(op.Y), forward.Operand(op.Bias)
	if !isNorm(forward, false) || forward.Op.Fn != op.ReLU || !result.same(&y) || !unchanged(y) || !unchanged(bias) {
		return
	}
	key, input := forward.Key(), forward.Operand(op.X)
	switch {
	case g.sameNorm(forward, backward) && forward.Operand(op.Residual).Value == nil && backward.Operand(op.DResidual).Value == nil:
	case key.CanSaveSigns() && forward.Operand(op.Signs).Value == nil && y.Desc.Align == op.MaxAlign && op.SameView(&input.Desc, &y.Desc) && op.SameView(&x.Desc, &y.Desc):
		signs := Whole(NewValue(Temporary, op.Dense(op.Uint8, op.ChannelsFirst, y.Desc.Len()/8)))
		forward.set(op.Signs, signs)
		backward.set(op.Signs, signs)
	default:
		return
	}
	backward.unlink()
	backward.set(op.Y, View{})
	backward.set(op.Bias, bias)
	backward.link()
}

// overwriteNormGradients lets a backward norm write a gradient over the one that it reads, if nothing reads that later.
func overwriteNormGradients(g *Graph, _ Options) {
	for _, n := range g.Nodes {
		dy, out := n.Operand(op.DY), n.Operand(op.DResidual)
		if out.Value == nil {
			out = n.Operand(op.DX)
		}
		if !isNorm(n, true) || out.Value == nil || out.Value.Role != Temporary || out.Value.users[0] != n || !out.complete() {
			continue
		}
		if dy.Value != out.Value && dy.Value.private() && dy.complete() && dy.Value.users[len(dy.Value.users)-1] == n {
			g.merge(dy.Value, out.Value, n)
		}
	}
}
