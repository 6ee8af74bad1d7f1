package graph

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// splitNorms spells out a batch norm of inference as elementwise nodes, where a later pass gains by that. After a
// convolution they fold into it, as any other steady scale and shift does. And they take any strides, as a norm does
// not, so their input can lie inside a concatenation, as in DenseNet. Before a pointwise convolution they are its prologue.
func splitNorms(g *Graph, _ Options) {
	var nodes []*Node
	for _, n := range g.Nodes {
		folds := steadyNorm(n) && followsBareConv(n)
		mayStayWhole := steadyNorm(n) && readsOwnParameters(n)
		leads := mayStayWhole && !folds && leadsToPrologue(n)
		readsPart := mayStayWhole && copiedToPart(n.Operand(op.X).Value)
		if !folds && !leads && !readsPart {
			nodes = append(nodes, n)
			continue
		}
		if readsPart || leads { // with other shapes that may not be so, and the norm stays whole
			for _, v := range present(n.Operand(op.W), n.Operand(op.Bias), n.Operand(op.RunningMean), n.Operand(op.RunningVar)) {
				g.MayRead = append(g.MayRead, v.Value)
			}
		}
		x, variance := n.Operand(op.X), n.Operand(op.RunningVar)
		wide := op.Accumulator(x.Desc.DType)
		scale := temporary(&variance.Desc, wide, op.ChannelsFirst)
		gamma := n.Operand(op.W)
		if gamma.Value == nil {
			gamma = g.derive(n, op.Fill, 1, temporary(&variance.Desc, wide, op.ChannelsFirst))
		}
		g.derive(n, op.Fold, n.Op.Scalars[0], scale, gamma, View{}, variance)

		centred, scaled, shift := x, temporary(&x.Desc, wide, x.Desc.Layout()), n.Operand(op.Bias)
		if leads { // float32 has 13 bits more than the input, so the mean may join the shift
			vector := func() View { return temporary(&variance.Desc, wide, op.ChannelsFirst) }
			moved := g.derive(n, op.Multiply, 0, vector(), g.derive(n, op.Affine, -1, vector(), n.Operand(op.RunningMean)), scale)
			shift = g.derive(n, op.Identity, 0, vector(), present(moved, shift)...)
		} else {
			centred = temporary(&x.Desc, wide, x.Desc.Layout())
			nodes = append(nodes, newMap(n, op.Subtract, centred, x, alongChannels(n.Operand(op.RunningMean), &x.Desc)))
		}
		last := newMap(n, n.Op.Fn, n.Output(), present(scaled, alongChannels(shift, &x.Desc), n.Operand(op.Residual))...)
		last.Op.Fused = n.Origins()
		nodes = append(nodes, newMap(n, op.Multiply, scaled, centred, alongChannels(scale, &x.Desc)), last)
	}
	g.Nodes = nodes
}

// leadsToPrologue reports whether the only reader of a norm, or of the ReLU that follows it, wants a prologue.
func leadsToPrologue(norm *Node) bool {
	reader := func(n *Node) *Node {
		if v := n.Output().Value; v.private() && len(v.users) == 2 && v.users[0] == n {
			return v.users[1]
		}
		return nil
	}
	next := reader(norm)
	if next != nil && isElementwise(next) && next.Op.Fn == op.ReLU {
		next = reader(next)
	}
	return next != nil && wantsPrologue(next) && norm.Operand(op.Residual).Value == nil
}

// steadyNorm reports whether a node is a batch norm of inference whose vectors change only with the parameters.
func steadyNorm(n *Node) bool {
	if n.Op.Kind != op.BatchNorm || !n.Op.TakesEpilogue() || !n.onlyWritesOutput() {
		return false
	}
	for _, u := range n.Uses {
		if u.Slot != op.X && u.Slot != op.Y && u.Slot != op.Residual && !u.Value.Steady {
			return false
		}
	}
	return true
}

// followsBareConv reports whether a node is the only reader of a bare convolution.
func followsBareConv(n *Node) bool {
	x := n.Operand(op.X)
	if !x.Value.private() || len(x.Value.users) != 2 || !x.complete() {
		return false
	}
	producer := x.Value.users[0]
	return producer.Op.Kind.IsConv() && producer.Op.TakesEpilogue() && bare(producer)
}

// readsOwnParameters reports whether a norm's vectors are from outside, and not computed from what is.
func readsOwnParameters(n *Node) bool {
	vectors := present(n.Operand(op.W), n.Operand(op.Bias), n.Operand(op.RunningMean), n.Operand(op.RunningVar))
	return !slices.ContainsFunc(vectors, func(v View) bool { return v.Value.Role != Outside })
}

// copiedToPart reports whether a value becomes a part of a larger temporary.
func copiedToPart(v *Value) bool {
	return len(v.users) <= maxSearch && slices.ContainsFunc(v.users, func(n *Node) bool {
		return copiesTemporary(n) && n.Operand(op.A).Value == v && n.Output().Value.Bytes > v.Bytes
	})
}

// bare reports whether a convolution or a norm has neither a residual nor a ReLU.
func bare(n *Node) bool { return n.Op.Fn == op.Identity && n.Operand(op.Residual).Value == nil }

// alongChannels stretches a vector, if there is one, to the shape of d.
func alongChannels(vector View, d *op.Desc) View {
	if vector.Value != nil {
		vector.Desc = vector.Desc.Along(1, d)
	}
	return vector
}

// present returns the views that have a value.
func present(views ...View) (found []View) {
	for _, v := range views {
		if v.Value != nil {
			found = append(found, v)
		}
	}
	return found
}
