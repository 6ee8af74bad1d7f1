package graph

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// chooseLayouts makes the outputs of half-precision convolutions channels-last, with their weights and with what is
// computed from them. The planner would otherwise transpose around each one. Inputs and results keep their layouts.
func chooseLayouts(g *Graph, o Options) {
	if !o.ChannelsLast {
		return
	}
	turned, tried := map[*Value]bool{}, map[*Value]bool{}
	weights := map[View]View{} // the channels-last copy of each
	for _, n := range g.Nodes {
		out := n.Output()
		if out.Value == nil || n.opaque() {
			continue
		}
		whole := Whole(out.Value) // a concatenation's parts are written one by one
		follows := slices.ContainsFunc(n.Uses, func(u Use) bool { return turned[u.Value] && u.Desc.Rank == whole.Desc.Rank })
		if (wantsChannelsLast(n) || follows) && out.Value.private() && whole.Desc.Rank == out.Desc.Rank &&
			whole.Desc.Rank > 2 && whole.Desc.Layout() == op.ChannelsFirst && !tried[out.Value] {
			to := temporary(&whole.Desc, whole.Desc.DType, op.ChannelsLast)
			tried[out.Value], tried[to.Value] = true, true
			turned[to.Value] = redirect(whole, to, nil)
		}
		if w := n.Operand(op.W); wantsChannelsLast(n) && w.Value.Steady && !w.Desc.Is(op.ChannelsLast) {
			if weights[w].Value == nil {
				weights[w] = g.derive(n, op.Identity, 0, temporary(&w.Desc, w.Desc.DType, op.ChannelsLast), w)
			}
			n.set(op.W, weights[w])
		}
	}
}

// untransposeProducts makes a plain convolution of a transposed one with a single tap, which is what a product with
// a steady matrix is. Only in that form does cuDNN add a bias, and do all our kernels for tensor cores take it.
func untransposeProducts(g *Graph, o Options) {
	weights := map[View]View{} // the transposed copy of each
	for _, n := range g.Nodes {
		if !o.ChannelsLast || n.Op.Kind != op.ConvData || !n.Op.Has(op.Transposed) || !wantsChannelsLast(n) || n.Op.Groups != 1 {
			continue
		}
		w, in, out := n.Operand(op.W), n.Operand(op.Y), n.Operand(op.X)
		if !w.Value.Steady || n.Op.Window != op.Unit || !slices.Equal(in.Desc.Shape[2:], out.Desc.Shape[2:]) {
			continue
		}
		d := &w.Desc
		d.Shape[0], d.Shape[1], d.Strides[0], d.Strides[1] = d.Shape[1], d.Shape[0], d.Strides[1], d.Strides[0]
		if weights[w].Value == nil {
			weights[w] = g.derive(n, op.Identity, 0, temporary(d, d.DType, op.ChannelsLast), w)
		}
		n.Op.Kind = op.ConvForward
		n.Op.Set(op.Transposed, false)
		n.set(op.X, in)
		n.set(op.W, weights[w])
		n.set(op.Y, out)
	}
}

// wantsChannelsLast reports whether a node is a convolution for tensor cores, which take channels eight at a time.
func wantsChannelsLast(n *Node) bool {
	out := n.Output().Desc
	return (n.Op.Kind == op.ConvForward || n.Op.Kind == op.ConvData) && out.DType.Size() == 2 && out.Shape[1]%8 == 0
}
