package graph

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// joinFeedForwards joins two pointwise layers with an activation between them, and a layer norm before them, as in ConvNeXt.
func joinFeedForwards(g *Graph, o Options) {
	for _, second := range g.Nodes {
		if !o.JoinFeedForwards || second.removed || second.Op.Kind != op.ConvForward {
			continue
		}
		residual, plain := second.Operand(op.Residual), second.clone()
		plain.set(op.Residual, View{})
		first := soleSource(second)
		if !mixesChannels(plain) {
			continue
		}
		joined := twoLayers(op.FeedForward, first, plain)
		if joined == nil {
			continue
		}
		joined.set(op.Residual, residual)
		if whole, norm := withNorm(joined, first); whole == nil || !g.join(whole, norm, first, second) {
			g.join(joined, first, second)
		}
	}
}

// withNorm returns a FeedForward that begins with the layer norm which gives its first layer's input, and that norm.
func withNorm(joined, first *Node) (whole, norm *Node) {
	in := first.Operand(op.X)
	norm = in.Value.users[0]
	if norm.Op.Kind != op.LayerNorm || norm.Op.Has(op.Gradient) || norm.Op.Epilogue.Present() || !in.Value.private() || len(in.Value.users) != 2 {
		return nil, nil
	}
	key, x, y := norm.Key(), norm.Operand(op.X), norm.Output()
	axis, end := key.NormalizedAxes()
	overChannels := end == axis+1 && y.Desc.Strides[axis] == 1 && y.Desc.Shape[axis] == in.Desc.Shape[1]
	readElsewhere := slices.ContainsFunc(joined.Uses, func(u Use) bool { return u.Slot != op.X && u.Value == in.Value })
	if y.Value != in.Value || !overChannels || !y.complete() || !in.complete() || !op.SameView(&x.Desc, &y.Desc) || readElsewhere ||
		norm.Operand(op.W).Value == nil {
		return nil, nil
	}
	in.Value, in.Offset, in.Desc.Align = x.Value, x.Offset, x.Desc.Align
	whole = joined.clone()
	whole.Op.Scalars[0] = norm.Op.Scalars[0]
	whole.set(op.X, in)
	whole.set(op.NormW, norm.Operand(op.W))
	whole.set(op.NormBias, norm.Operand(op.Bias))
	return whole, norm
}
