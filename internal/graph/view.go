package graph

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// Whole returns the view of all of a value.
func Whole(v *Value) View { return View{Value: v, Desc: v.Desc} }

// temporary returns a new dense value with the shape of d.
func temporary(d *op.Desc, t op.DType, layout op.Layout) View {
	return Whole(NewValue(Temporary, d.Like(t, layout)))
}

func (v *View) overlaps(w *View) bool {
	if v.Value != w.Value {
		return v.Value.Foreign && w.Value.Foreign
	}
	return op.Overlap(&v.Desc, uintptr(v.Offset), &w.Desc, uintptr(w.Offset))
}

// same reports whether two views have the same element at every index.
func (v *View) same(w *View) bool {
	return v.Value == w.Value && v.Offset == w.Offset && op.SameView(&v.Desc, &w.Desc)
}

// complete reports whether the view has each element of its value exactly once, and the value has some.
func (v *View) complete() bool {
	step := 1
	for _, axis := range innermostFirst(&v.Desc) {
		if v.Desc.Strides[axis] != step {
			return false
		}
		step *= v.Desc.Shape[axis]
	}
	return v.Offset == 0 && v.Value.Bytes > 0 && v.Desc.Len()*v.Desc.DType.Size() == v.Value.Bytes
}

// innermostFirst returns the axes that have more than one position, in the order of their strides.
func innermostFirst(d *op.Desc) []int {
	axes := make([]int, 0, op.MaxRank)
	for axis, n := range d.Shape[:d.Rank] {
		if n > 1 {
			axes = append(axes, axis)
		}
	}
	slices.SortStableFunc(axes, func(a, b int) int { return d.Strides[a] - d.Strides[b] })
	return axes
}

// sameOrder reports whether two views of one shape run through memory in the same order of axes.
func sameOrder(d, e *op.Desc) bool { return slices.Equal(innermostFirst(d), innermostFirst(e)) }

// follow moves a view to other memory. v is any view of the value that base is a complete view of, and to has base's
// shape. If each element of base were at its index in to, the result would be what v now is. There may be no such
// strides: when v merges axes that are apart in to, for one.
func follow(v View, base *op.Desc, to View) (View, bool) {
	if v.Offset == 0 && op.SameView(&v.Desc, base) {
		return to, true
	}
	// A run is axes of base that step evenly into each other in to as well.
	type run struct{ size, from, to, reached int }
	runs := []run{{size: 1, from: 1}}
	for _, axis := range innermostFirst(base) {
		last := &runs[len(runs)-1]
		if last.size > 1 && to.Desc.Strides[axis] == last.size*last.to {
			last.size *= base.Shape[axis]
		} else {
			runs = append(runs, run{size: base.Shape[axis], from: base.Strides[axis], to: to.Desc.Strides[axis]})
		}
	}
	// advance takes a distance in base some times over, and returns that distance in to.
	advance := func(distance, times int) (moved int) {
		for i := len(runs) - 1; i >= 0; i-- {
			r := &runs[i]
			steps := distance / r.from
			distance -= steps * r.from
			r.reached += steps * times
			moved += steps * r.to
		}
		return moved
	}
	moved := View{Value: to.Value, Desc: v.Desc}
	moved.Offset = to.Offset + advance(v.Offset/base.DType.Size(), 1)*to.Desc.DType.Size()
	moved.Desc.DType, moved.Desc.Align = to.Desc.DType, min(to.Desc.Align, op.Alignment(uintptr(moved.Offset-to.Offset)))
	for _, axis := range innermostFirst(&v.Desc) {
		moved.Desc.Strides[axis] = advance(v.Desc.Strides[axis], v.Desc.Shape[axis]-1)
	}
	fits := !slices.ContainsFunc(runs, func(r run) bool { return r.reached >= r.size })
	return moved, fits && v.Desc.Len() > 0
}

// redirect makes every node that uses the value of base, a complete view, use to instead: see [follow].
// The node skip, if any, is left as it is. It changes nothing, and returns false, unless all can.
func redirect(base, to View, skip *Node) bool {
	changed := map[*Node]*Node{}
	for _, n := range base.Value.users {
		if n == skip {
			continue
		}
		if n.opaque() {
			return false
		}
		trial := n.clone()
		for i, u := range trial.Uses {
			if u.Value != base.Value {
				continue
			}
			moved, ok := follow(u.View, &base.Desc, to)
			if !ok || u.Slot == op.X && n.Operand(op.Signs).Value != nil { // those are in the order of X's memory
				return false
			}
			trial.Uses[i].View = moved
		}
		if !trial.valid() {
			return false
		}
		changed[n] = trial
	}
	for n, trial := range changed {
		n.become(trial)
	}
	return true
}
