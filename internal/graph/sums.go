package graph

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// shortenTrainingNorms moves passes over memory out of the batch norms of training, and into their neighbours.
// It comes last, as no other pass knows the operands that it adds.
func shortenTrainingNorms(g *Graph, o Options) {
	g.run(o, eachNode((*Graph).markMaxima), eachNode((*Graph).sumInConvolution), eachNode((*Graph).deferNorm), eachNode((*Graph).finishInConvolution))
}

// lastWriter returns the node that last wrote to a value before a position, or nil.
func lastWriter(v *View, before int) *Node {
	end, _ := findPosition(v.Value.users, before)
	for _, n := range slices.Backward(v.Value.users[max(end-maxSearch, 0):end]) {
		if n.touches(v, op.Write) {
			return n
		}
	}
	return nil
}

// changeAll makes each of some nodes the changed copy of it, if all the copies are valid.
func changeAll(changes map[*Node]*Node) {
	for _, changed := range changes {
		if !changed.valid() {
			return
		}
	}
	for n, changed := range changes {
		n.become(changed)
	}
}

// sumInConvolution has the convolution that stores a norm's input, or its incoming gradient, add that up: see [op.Key.HasSums].
func (g *Graph) sumInConvolution(norm *Node) {
	if norm.Op.Kind != op.BatchNorm || !norm.Op.Has(op.Training) {
		return
	}
	backward, summed := norm.Op.Has(op.Gradient), norm.Operand(op.X)
	if backward {
		summed = norm.Operand(op.DY)
	}
	conv := lastWriter(&summed, norm.position)
	if conv == nil || summed.Value.Foreign || !conv.Op.Kind.IsConv() || conv.Operand(op.Sums).Value != nil {
		return
	}
	if out := conv.Output(); !out.same(&summed) {
		return
	}
	changes := map[*Node]*Node{conv: conv.clone(), norm: norm.clone()}
	sums := Whole(NewValue(Temporary, op.Dense(op.Float64, op.ChannelsFirst, 2, summed.Desc.Shape[1])))
	changes[conv].set(op.Sums, sums)
	changes[norm].set(op.Sums, sums)
	if !backward || g.maskInConvolution(conv, norm, changes) {
		changeAll(changes)
	}
}

// maskInConvolution adds the changes that move a backward norm's ReLU into the convolution that stores its gradient.
// It reports whether nothing else would see the difference, and whether that is likely to pay.
func (g *Graph) maskInConvolution(conv, norm *Node, changes map[*Node]*Node) bool {
	x, dy, signs, masked := norm.Operand(op.X), norm.Operand(op.DY), norm.Operand(op.Signs), norm.Operand(op.DResidual)
	if g.accessedBetween(&dy, op.Read, conv.position, norm.position) || !g.unchanged(x, conv, norm) || !g.unchanged(signs, conv, norm) {
		return false
	}
	// If the norm does not store the masked gradient anyway, a convolution that leaves its sums to a pass costs a write more.
	if signs.Value == nil || !masked.same(&dy) {
		dx := norm.Operand(op.DX)
		overwritten := dx.same(&dy) && !norm.Op.Has(op.Accumulate)
		dead := dy.Value.private() && dy.Value.users[len(dy.Value.users)-1] == norm
		if !overwritten && !dead || masked.Value != nil || !isPlain(conv) {
			return false
		}
		signs = g.saveSigns(norm, conv.position, changes)
	}
	changes[conv].set(op.Factor, x)
	changes[conv].set(op.Signs, signs)
	changes[norm].Op.Fn = op.Identity
	changes[norm].set(op.Signs, View{})
	changes[norm].set(op.DResidual, View{})
	return signs.Value != nil
}

// saveSigns adds the change that has a forward norm, before a position, store the mask that a backward one would compute
// again. The result is empty if there is no such norm.
func (g *Graph) saveSigns(backward *Node, before int, changes map[*Node]*Node) View {
	mean, bias := backward.Operand(op.Mean), backward.Operand(op.Bias)
	forward := lastWriter(&mean, before)
	if forward == nil || !isNorm(forward, false) || forward.Op.Fn != op.ReLU || backward.Op.Fn != op.ReLU || !g.sameNorm(forward, backward) {
		return View{}
	}
	y, ownBias := forward.Output(), forward.Operand(op.Bias)
	recomputes := backward.Operand(op.Y).Value == nil && backward.Operand(op.Signs).Value == nil && forward.Operand(op.Residual).Value == nil
	if !recomputes || forward.Operand(op.Signs).Value != nil || !ownBias.same(&bias) || !g.unchanged(bias, forward, backward) || !y.Desc.HasHalfVectors() {
		return View{}
	}
	signs := Whole(NewValue(Temporary, op.Dense(op.Uint8, op.ChannelsFirst, y.Desc.Len()/8)))
	changes[forward] = forward.clone()
	changes[forward].set(op.Signs, signs)
	return signs
}

// isPlain reports whether a convolution has one group and no stride, as do the data gradients whose kernels give sums.
func isPlain(conv *Node) bool { return conv.Op.Groups == 1 && conv.Op.Stride == op.Unit.Stride }
