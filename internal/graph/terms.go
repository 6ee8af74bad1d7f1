package graph

import "github.com/safednn/safednn/internal/op"

// fuseTerms makes a sum compute its own terms, in place of the single elementwise node that stored them for it alone.
func fuseTerms(g *Graph, _ Options) {
	for _, sum := range g.Nodes {
		if sum.Op.Kind != op.Reduce || sum.Op.Fn != op.Identity || sum.Op.Has(op.Gradient) || len(sum.Uses) != 2 {
			continue
		}
		read := sum.Operand(op.A)
		terms := g.soleProducer(read, sum)
		if terms == nil || !isElementwise(terms) {
			continue
		}
		l, ok := linkOf(terms).through(read, terms.Output())
		if !ok || !ofOneFloatType(present(l.in[0], l.in[1], l.in[2], read)) || l.in[0].Value == nil {
			continue
		}
		fused := sum.clone()
		fused.Op.Fn, fused.Op.Scalars[1], fused.Op.Scalars[2] = l.step.Fn, l.step.S1, l.step.S2
		fused.Op.Set(op.Gradient, l.step.Gradient)
		for i, s := range mapInputs {
			fused.set(s, l.in[i])
		}
		if fused.valid() {
			replaceMembers([]*Node{terms, sum}, fused)
		}
	}
}

// ofOneFloatType reports whether no conversion lies between some views, which a sum that rounds no terms would skip.
func ofOneFloatType(views []View) bool {
	for _, v := range views {
		if !v.Desc.DType.IsFloat() || v.Desc.DType != views[0].Desc.DType {
			return false
		}
	}
	return true
}
