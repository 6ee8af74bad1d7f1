package graph

import (
	"cmp"
	"slices"
	"sort"

	"github.com/safednn/safednn/internal/op"
)

// overwriteDeadInputs lets a node write its output over an input that nothing reads later, where its kind allows.
func overwriteDeadInputs(g *Graph, o Options) {
	for _, n := range g.Nodes {
		out, keepsOwn := n.Output(), n.Operand(op.Own).Value != nil
		if keepsOwn {
			out = n.Operand(op.Own)
		}
		if !n.onlyWritesOutput() && !keepsOwn || n.Op.Kind.IsConv() && !o.OverwriteResiduals ||
			out.Value.Role != Temporary || out.Value.users[0] != n || !out.complete() {
			continue
		}
		for _, u := range n.Uses {
			dead := u.Value != out.Value && u.Value.private() && u.Value.users[len(u.Value.users)-1] == n
			if dead && u.Value.Bytes == out.Value.Bytes && u.Desc.DType == out.Desc.DType && g.merge(u.Value, out.Value, n) {
				break
			}
		}
	}
}

// merge makes the value that n ends and the one that it starts a single value, if n can run so.
func (g *Graph) merge(ending, starting *Value, n *Node) bool {
	trial := n.clone()
	trial.replace(ending, starting)
	if !trial.valid() {
		return false
	}
	old, kept := starting, ending // the latter may have a long past, from earlier merges
	if starting.result {
		old, kept = ending, starting
	}
	for _, user := range old.users {
		user.replace(old, kept)
		user.link()
	}
	return true
}

func (n *Node) replace(old, with *Value) {
	for i := range n.Uses {
		if n.Uses[i].Value == old {
			n.Uses[i].Value = with
		}
	}
}

// findLifetimes says when each value is needed.
func findLifetimes(g *Graph, _ Options) {
	for _, v := range g.Values {
		v.First, v.Last = -1, -1
		if len(v.users) > 0 {
			v.First, v.Last = v.users[0].position, v.users[len(v.users)-1].position
		}
		if v.Role == Input {
			v.First = -1
		}
		if v.result || v.Role == Input && v.Written {
			v.Last = len(g.Nodes)
		}
	}
}

// placementAlign is that of the allocator's own blocks.
const placementAlign = 512

// Place lays the inputs and temporaries out in one block, so that two share bytes only if their lifetimes are apart.
// It returns their offsets by [Value.ID], and the block's size.
func (g *Graph) Place() (offsets []int, size int) {
	values := slices.DeleteFunc(slices.Clone(g.Values), func(v *Value) bool { return v.Role != Temporary && v.Role != Input })
	slices.SortStableFunc(values, func(v, w *Value) int { return cmp.Compare(w.Bytes, v.Bytes) })
	offsets = make([]int, len(g.Values))
	type room struct{ start, end, first, last int }
	var placed []room // by start
	for _, v := range values {
		at := 0
		for _, r := range placed {
			if r.last < v.First || v.Last < r.first {
				continue
			}
			if at+v.Bytes <= r.start {
				break
			}
			at = max(at, (r.end+placementAlign-1)/placementAlign*placementAlign)
		}
		offsets[v.ID], size = at, max(size, at+v.Bytes)
		i := sort.Search(len(placed), func(i int) bool { return placed[i].start > at })
		placed = slices.Insert(placed, i, room{at, at + v.Bytes, v.First, v.Last})
	}
	return offsets, size
}

// Traffic returns the bytes that a node must move: each distinct element of each operand, once for each access.
func (n *Node) Traffic() (bytes int) {
	for _, u := range n.Uses {
		size := min(u.Desc.Len()*u.Desc.DType.Size(), u.Desc.Bytes())
		if u.Access == op.Update {
			size *= 2
		}
		bytes += size
	}
	return bytes
}
