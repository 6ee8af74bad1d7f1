package graph

import (
	"slices"
	"sync"

	"github.com/safednn/safednn/internal/op"
)

// Operand returns the view in a slot, which has no Value if the slot is empty.
func (n *Node) Operand(s op.Slot) View {
	for i := range n.Uses {
		if n.Uses[i].Slot == s {
			return n.Uses[i].View
		}
	}
	return View{}
}

// Output returns the node's main result.
func (n *Node) Output() View { return n.Operand(n.Op.Kind.Output()) }

// Key returns the operation's key, with its operands.
func (n *Node) Key() op.Key {
	k := n.Op.Key()
	for _, u := range n.Uses {
		if u.Slot < op.Slots {
			k.Operands[u.Slot] = u.Desc
		}
	}
	return k
}

// Origins returns the recorded calls that the node stands for. There are none for a node that a pass added.
func (n *Node) Origins() []op.Origin {
	if n.Op.Fused != nil {
		return n.Op.Fused
	}
	return []op.Origin{{Title: n.Op.Title, Name: n.Op.Name, Site: n.Op.Site}}
}

// set puts a view in a slot, or empties the slot if the view has no Value.
func (n *Node) set(s op.Slot, v View) {
	n.Uses = slices.DeleteFunc(n.Uses, func(u Use) bool { return u.Slot == s })
	if v.Value != nil {
		n.Uses = append(n.Uses, Use{View: v, Slot: s, Access: n.Op.Access(s)})
	}
}

// clone returns a copy that is in no graph, for a pass to try a change on.
func (n *Node) clone() *Node {
	return &Node{Op: n.Op, Uses: slices.Clone(n.Uses), Kernel: n.Kernel, position: n.position}
}

// opaque reports whether the node uses tensors that its key does not describe. No pass changes such a node's views.
func (n *Node) opaque() bool {
	return n.Op.Kind == op.External || slices.ContainsFunc(n.Uses, func(u Use) bool { return u.Slot == op.Slots })
}

// hasEffects reports whether the node does more than write to its operands.
func (n *Node) hasEffects() bool {
	o := n.borrowOp()
	defer spareOps.Put(o)
	return n.opaque() || o.Reports()
}

// An operation takes kilobytes, and the passes ask the table about thousands.
var spareOps = sync.Pool{New: func() any { return new(op.Op) }}

// borrowOp returns an operation with the node's key, to be put back in spareOps.
func (n *Node) borrowOp() *op.Op {
	o, _ := spareOps.Get().(*op.Op)
	o.Key, o.Args = n.Key(), op.Args{}
	return o
}

// onlyWritesOutput reports whether the node stores its main result and nothing else.
func (n *Node) onlyWritesOutput() bool {
	for _, u := range n.Uses {
		if u.Access.Writes() && (u.Slot != n.Op.Kind.Output() || u.Access != op.Write) {
			return false
		}
	}
	return !n.opaque() && n.Output().Value != nil
}

// touches reports whether the node has some of an access to what a view may hold.
func (n *Node) touches(v *View, access op.Access) bool {
	for i := range n.Uses {
		if u := &n.Uses[i]; u.Access&access != 0 && u.overlaps(v) {
			return true
		}
	}
	return false
}

// valid reports whether an operator could have made the node. Passes try a change, and ask this.
func (n *Node) valid() bool {
	o := n.borrowOp()
	defer spareOps.Put(o)
	for _, u := range n.Uses {
		first := slices.IndexFunc(n.Uses, func(other Use) bool { return other.Value == u.Value })
		o.Ptr[u.Slot] = uintptr(first+1)*2*op.MaxBytes + uintptr(u.Offset)
		for _, other := range n.Uses {
			if u.Access.Writes() && other.Value != u.Value && other.overlaps(&u.View) {
				return false
			}
		}
	}
	return o.Verify() == nil && o.CheckAliasing() == nil
}

// newMap returns a node that computes out = fn(inputs...), under the name of another, and stands for no call.
func newMap(named *Node, fn op.Fn, out View, inputs ...View) *Node {
	n := &Node{Uses: make([]Use, 0, len(inputs)+1)}
	n.Op.Kind, n.Op.Fn = op.Map, fn
	n.Op.Title, n.Op.Name, n.Op.Site, n.Op.Fused = named.Op.Title, named.Op.Name, named.Op.Site, []op.Origin{}
	for i, in := range inputs {
		n.set(mapInputs[i], in)
	}
	n.set(op.Out, out)
	return n
}

var mapInputs = [...]op.Slot{op.A, op.B, op.C}

// maxSearch keeps the passes linear: more uses of one value than this are not looked through.
const maxSearch = 256

// accessedBetween reports whether a node strictly between two positions may have some of an access to a view.
func (g *Graph) accessedBetween(v *View, access op.Access, after, before int) bool {
	candidates := v.Value.users
	if v.Value.Foreign {
		candidates = g.Nodes
	} else if access == op.Write {
		before = min(before, v.Value.lastWrite+1)
	}
	first, _ := findPosition(candidates, after+1)
	end, _ := findPosition(candidates, max(before, after+1))
	return end-first > maxSearch || slices.ContainsFunc(candidates[first:end], func(n *Node) bool { return !n.removed && n.touches(v, access) })
}

// soleProducer returns the Map that stores all of a view for one reader alone, if its inputs are still the same there.
func (g *Graph) soleProducer(v View, reader *Node) *Node {
	if !v.Value.private() || len(v.Value.users) != 2 || !v.complete() {
		return nil
	}
	n := v.Value.users[0]
	if out := n.Output(); n == reader || n.Op.Kind != op.Map || !n.onlyWritesOutput() || out.Value != v.Value || !out.complete() {
		return nil
	}
	reads := slices.DeleteFunc(slices.Clone(reader.Uses), func(u Use) bool { return u.Value != v.Value })
	if len(reads) > 1 || slices.ContainsFunc(n.Uses, func(u Use) bool { return g.accessedBetween(&u.View, op.Write, n.position, reader.position) }) {
		return nil
	}
	return n
}
