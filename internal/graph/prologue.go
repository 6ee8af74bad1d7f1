package graph

import (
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
		}
		if fused != nil && fused.valid() {
			replaceMembers([]*Node{before, conv}, fused)
		}
	}
}
