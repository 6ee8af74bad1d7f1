package graph

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// skipZeroing finds each gradient that an optimizer zeroes and that the next node to use it adds to, whole. That node then
// overwrites it, which saves the zeroing, and for a convolution a separate sum.
func skipZeroing(g *Graph, _ Options) {
	for _, n := range g.Nodes {
		if n.Op.Kind != op.ScaleGrads || n.Op.Scalars[0] != 0 || n.Operand(op.State).Value != nil || len(n.Uses) != len(n.Op.List) {
			continue
		}
		n.unlink()
		var uses []Use
		var items []op.Item
		for i, u := range n.Uses { // one for each item, in their order
			next := slices.IndexFunc(u.Value.users, func(user *Node) bool { return user.position > n.position })
			if next < 0 || u.Value.Foreign || !u.complete() || !u.Value.users[next].overwrite(u.Value) {
				uses, items = append(uses, u), append(items, n.Op.List[i])
			}
		}
		n.Uses, n.Op.List, n.Op.Items, n.removed = uses, items, len(items), len(items) == 0
		n.link()
	}
}

// overwrite makes a node that adds to all of a value, and has no other use of it, store its result instead.
func (n *Node) overwrite(v *Value) bool {
	at := slices.IndexFunc(n.Uses, func(u Use) bool { return u.Value == v })
	u := &n.Uses[at]
	if n.opaque() || u.Access != op.Update || !u.complete() || slices.ContainsFunc(n.Uses[at+1:], func(other Use) bool { return other.Value == v }) {
		return false
	}
	for _, flag := range [...]op.Flag{op.Accumulate, op.AccumulateDW, op.AccumulateDB} {
		key := n.Op.Settings
		key.Set(flag, false)
		if key.Access(u.Slot) == op.Write {
			n.Op.Settings, u.Access = key, op.Write
			return true
		}
	}
	return false
}
