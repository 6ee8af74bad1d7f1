package graph

import "github.com/safednn/safednn/internal/op"

// markMaxima has a max pooling store where its maxima lie, so that its gradient need not read the input again.
func (g *Graph) markMaxima(backward *Node) {
	x := backward.Operand(op.X)
	if backward.Op.Kind != op.Pool || !backward.Op.Has(op.Gradient) || backward.Op.Fn != op.Max || x.Value == nil {
		return
	}
	dy, users := backward.Operand(op.DY), x.Value.users
	end, _ := findPosition(users, backward.position)
	for _, forward := range users[max(end-maxSearch, 0):end] {
		in, out := forward.Operand(op.X), forward.Output()
		samePooling := forward.Op.Kind == op.Pool && forward.Op.Fn == op.Max && forward.Op.Window == backward.Op.Window &&
			forward.Op.Flags == backward.Op.Flags&^op.Gradient && in.same(&x) && out.Desc.SameShape(&dy.Desc)
		if !samePooling || forward.Operand(op.Index).Value != nil || g.accessedBetween(&x, op.Write, forward.position, backward.position) {
			continue
		}
		writer, reader, marks := forward.clone(), backward.clone(), temporary(&out.Desc, op.Uint8, x.Desc.Layout())
		writer.set(op.Index, marks)
		reader.set(op.Index, marks)
		reader.set(op.X, View{})
		changeAll(map[*Node]*Node{forward: writer, backward: reader})
		return
	}
}
