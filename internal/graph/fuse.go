package graph

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// fuse merges elementwise nodes with each other, and with the convolution or the norm before them.
//
// A chain grows backwards from its last node. It takes in the producer of a value only if it has all that value's
// readers, so nothing is computed twice, and branches that meet again, as in x*sigmoid(x), are no special case.
func fuse(g *Graph, _ Options) {
	// barrier is the position of the last other node before the chain. Going past it would keep more tensors alive while it runs.
	barrier := len(g.Nodes)
	var headless []chain
	for _, last := range slices.Backward(g.Nodes) {
		if last.removed || !isElementwise(last) {
			continue
		}
		barrier = min(barrier, last.position)
		for barrier >= 0 && (g.Nodes[barrier].removed || g.Nodes[barrier].Op.Kind == op.Map) {
			barrier--
		}
		c, fused := chainOf(last), last
		for n := c.producerBefore(last); n != nil && n.position > barrier; n = c.producerBefore(n) {
			longer, ok := g.prepend(c, n)
			if !ok {
				continue
			}
			if node := longer.asNode(); node != nil {
				c, fused = longer, node
			}
		}
		if head, node := g.findHead(c); node != nil {
			c.members, fused = slices.Insert(c.members, 0, head), node
		} else {
			headless = append(headless, chain{c.links, []*Node{last}})
		}
		if fused != last {
			replaceMembers(c.members, fused)
		}
	}
	for _, c := range headless { // by now each convolution has its bias and its residual
		g.joinSharedHead(c)
	}
}

// joinSharedHead makes a chain the epilogue of a convolution whose result later nodes read too, and which so stores both.
func (g *Graph) joinSharedHead(c chain) {
	last := c.last()
	for n := c.producerBefore(last); n != nil; n = c.producerBefore(n) {
		own := n.Output()
		if !n.Op.Kind.IsConv() || !n.Op.TakesEpilogue() || n.Op.Epilogue.Present() || len(own.Value.users) < 2 || own.Value.users[1] != last {
			continue
		}
		read, ok := g.reaches(n, c)
		if !ok {
			continue
		}
		links, out, ok := c.after(own, read)
		if !ok {
			continue
		}
		node := n.clone()
		node.set(op.Own, own)
		if node = withEpilogue(node, own, links, out); node != nil {
			replaceMembers([]*Node{n, last}, node)
			return
		}
	}
}

// replaceMembers puts a fused node in the place of the last of those that it stands for, and removes the others.
func replaceMembers(members []*Node, fused *Node) {
	last := members[len(members)-1]
	fused.Op.Fused = []op.Origin{}
	for _, n := range members {
		fused.Op.Fused = append(fused.Op.Fused, n.Origins()...)
		if n != last {
			n.remove()
		}
	}
	last.become(fused)
}

func isElementwise(n *Node) bool {
	out := n.Output()
	return n.Op.Kind == op.Map && n.onlyWritesOutput() && !n.Op.Epilogue.Present() && out.Desc.Len() > 0
}

// chain is elementwise nodes that will run as one. All its views have one shape.
type chain struct {
	links   []link  // in order; the last one's output is the chain's
	members []*Node // likewise
}

// link is one node of a chain.
type link struct {
	step op.Step // without its inputs
	in   [3]View
	out  View
}

func linkOf(n *Node) link {
	l := link{out: n.Output()}
	l.step = op.Step{Fn: n.Op.Fn, Gradient: n.Op.Has(op.Gradient), S1: n.Op.Scalars[1], S2: n.Op.Scalars[2], DType: l.out.Desc.DType}
	for i, s := range mapInputs {
		l.in[i] = n.Operand(s)
	}
	return l
}

func chainOf(last *Node) chain { return chain{links: []link{linkOf(last)}, members: []*Node{last}} }

func (c chain) last() *Node { return c.members[len(c.members)-1] }
func (c chain) out() View   { return c.links[len(c.links)-1].out }

// producerBefore returns the latest node before n that starts a private value which the chain reads, or nil.
func (c chain) producerBefore(n *Node) (latest *Node) {
	for i := range c.links {
		for j := range c.links[i].in {
			v := c.links[i].in[j].Value
			if v == nil || !v.private() || len(v.users) == 0 { // one that is fused away has none
				continue
			}
			if first := v.users[0]; first.position < n.position && (latest == nil || first.position > latest.position) {
				latest = first
			}
		}
	}
	return latest
}

// feeds is [Graph.reaches] for a node whose output nothing but the chain sees.
func (g *Graph) feeds(n *Node, c chain) (read View, ok bool) {
	out := n.Output()
	if out.Value == nil || slices.ContainsFunc(out.Value.users, func(user *Node) bool { return user != n && !slices.Contains(c.members, user) }) {
		return read, false
	}
	return g.reaches(n, c)
}

// reaches returns the view through which the chain reads n's output, if n can run as part of the chain: its own inputs
// are still the same at the chain's end.
func (g *Graph) reaches(n *Node, c chain) (read View, ok bool) {
	out := n.Output()
	movable := n.onlyWritesOutput() || n.Op.Kind == op.GroupNorm // which may also write its statistics
	if !movable || !out.Value.private() || !out.complete() || out.Value.users[0] != n || c.out().Value == out.Value {
		return read, false
	}
	for _, l := range c.links {
		for _, in := range l.in {
			if in.Value != out.Value {
				continue
			}
			if !in.complete() || read.Value != nil && !in.same(&read) {
				return read, false
			}
			read = in
		}
	}
	end := c.last().position
	changes := slices.ContainsFunc(n.Uses, func(u Use) bool {
		if u.Access.Writes() && u.Value != out.Value {
			return g.accessedBetween(&u.View, op.Update, n.position, end+1)
		}
		return g.accessedBetween(&u.View, op.Write, n.position, end)
	})
	return read, read.Value != nil && !changes
}

// prepend returns the chain that starts with n, if n can join.
func (g *Graph) prepend(c chain, n *Node) (chain, bool) {
	if !isElementwise(n) {
		return c, false
	}
	read, ok := g.feeds(n, c)
	if !ok {
		return c, false
	}
	first, ok := linkOf(n).through(read, n.Output())
	rest := c.links
	if !ok { // n has axes apart that the chain merges, as in a pixel shuffle, so the chain takes its shape
		first = linkOf(n)
		rest, ok = c.through(n.Output(), read)
	}
	return chain{slices.Concat([]link{first}, rest), slices.Concat([]*Node{n}, c.members)}, ok
}

// through is [link.through] for all the links.
func (c chain) through(to, from View) (links []link, ok bool) {
	links = make([]link, len(c.links))
	for i, l := range c.links {
		links[i], ok = l.through(to, from)
		if !ok {
			return nil, false
		}
	}
	return links, true
}

// asNode returns one node that computes the chain, or nil if none can.
func (c chain) asNode() *Node {
	first, node := c.links[0], c.members[0].clone()
	for i, s := range mapInputs {
		node.set(s, first.in[i])
	}
	return withEpilogue(node, first.out, c.links[1:], c.out())
}

// through gives a link another shape. Its views have the shape of from, and get that of to; both are complete views
// of one value.
func (l link) through(to, from View) (link, bool) {
	for _, v := range []*View{&l.in[0], &l.in[1], &l.in[2], &l.out} {
		if v.Value == nil {
			continue
		}
		moved, ok := follow(to, &from.Desc, *v)
		if !ok {
			return l, false
		}
		*v = moved
	}
	return l, true
}

// findHead returns the latest node that can take the chain as its epilogue, and the node that the two make.
func (g *Graph) findHead(c chain) (head, fused *Node) {
	for n := c.producerBefore(c.last()); n != nil; n = c.producerBefore(n) {
		if n.Op.Kind == op.Map || !n.Op.TakesEpilogue() || n.Op.Epilogue.Present() {
			continue
		}
		if node := g.attach(n, c, false); node != nil {
			return n, node
		}
	}
	return nil, nil
}

// attach returns the node that computes head and then the chain, or nil if none can.
// With fold, head is a bare convolution whose weight and bias may change, which adds to the prelude.
func (g *Graph) attach(head *Node, c chain, fold bool) *Node {
	read, ok := g.feeds(head, c)
	if !ok {
		return nil
	}
	result := head.Output()
	links, out, ok := c.after(result, read)
	if !ok {
		return nil
	}
	a := absorber{graph: g, node: head.clone(), result: result, links: links}
	if fold {
		a.absorbScaleAndShift()
	}
	a.absorbSums()
	if len(a.links) == 0 && !out.Desc.IsDense() { // a convolution writes such a view only through an epilogue
		a.links = []link{{step: op.Step{Fn: op.Identity, DType: out.Desc.DType}, in: [3]View{a.result}, out: out}}
	}
	return withEpilogue(a.node, a.result, a.links, out)
}

// after returns the chain's links and its output in the shape of a node's result, which it reads through the view read.
// It fails if that node could not write the output.
func (c chain) after(result, read View) (links []link, out View, ok bool) {
	links, ok = c.through(result, read)
	if !ok {
		return nil, out, false
	}
	out = links[len(links)-1].out
	if out.Desc.DType != result.Desc.DType || !sameOrder(&out.Desc, &result.Desc) {
		return nil, out, false
	}
	if out.Desc.Is(result.Desc.Layout()) { // the strides of axes of size 1 say which layout it is
		out.Desc.Strides = out.Desc.Like(out.Desc.DType, result.Desc.Layout()).Strides
	}
	return links, out, true
}

// withEpilogue makes a node that would give result go on through the links, and write out. It returns nil if it cannot.
func withEpilogue(n *Node, result View, links []link, out View) *Node {
	if len(links) > op.MaxSteps {
		return nil
	}
	n.set(n.Op.Kind.Output(), out)
	computed := map[*Value]op.Source{result.Value: op.Head}
	next := op.Extra
	var steps []op.Step
	for i, l := range links {
		step := l.step
		for j, in := range l.in {
			if in.Value == nil {
				continue
			}
			bound := slices.IndexFunc(n.Uses, func(u Use) bool {
				return u.Access == op.Read && (u.Slot >= op.Extra || n.Op.Kind == op.Map) && u.same(&in)
			})
			switch {
			case computed[in.Value] != 0:
				step.In[j] = computed[in.Value]
			case bound >= 0:
				step.In[j] = op.FromSlot(n.Uses[bound].Slot)
			case next == op.Slots:
				return nil
			default:
				n.set(next, in)
				step.In[j] = op.FromSlot(next)
				next++
			}
		}
		steps = append(steps, step)
		computed[l.out.Value] = op.FromStep(i)
	}
	head := result.Desc.DType
	if n.Op.Kind != op.Map {
		head = out.Desc.DType
	}
	n.Op.Epilogue = op.NewEpilogue(head, steps...)
	if !n.valid() {
		return nil
	}
	return n
}
