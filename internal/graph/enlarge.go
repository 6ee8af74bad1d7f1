package graph

import (
	"math/bits"

	"github.com/safednn/safednn/internal/op"
)

// spellOutEnlargements turns a resize that only repeats its inputs into a copy of a view that repeats them, where an
// elementwise node alone reads the result. The two then fuse, and the larger tensor is never stored.
func spellOutEnlargements(g *Graph, _ Options) {
	for _, n := range g.Nodes {
		isResize := n.Op.Kind == op.Resample || n.Op.Kind == op.Interpolate && n.Op.Scalars[3] == 0
		if !isResize || n.Op.Fn != op.Nearest || n.Op.Has(op.Gradient) {
			continue
		}
		x, y := n.Operand(op.X), n.Output()
		if users := y.Value.users; !y.Value.private() || len(users) != 2 || !isElementwise(users[1]) || isCopy(users[1]) {
			continue
		}
		if repeatsInputs(n, &x.Desc, &y.Desc) {
			copied := newMap(n, op.Identity, y, x)
			copied.Op.Fused = n.Op.Fused
			n.become(copied)
		}
	}
}

// repeatsInputs reports whether a nearest resize enlarges each axis by a power of two, which no rounding disturbs.
// It then splits each such axis of x and of y in two: the input's positions, and the repetitions.
func repeatsInputs(n *Node, x, y *op.Desc) bool {
	const exactInFloat32 = 1 << 24
	rank := x.Rank
	for axis := rank - 1; axis >= 2; axis-- {
		inputs, outputs := x.Shape[axis], y.Shape[axis]
		if inputs == 0 || outputs%inputs != 0 || bits.OnesCount(uint(outputs/inputs)) != 1 || outputs > exactInFloat32 {
			return false
		}
		factor := outputs / inputs
		if n.Op.Kind == op.Interpolate && n.Op.Scalars[axis+3-rank] != 1/float64(factor) {
			return false
		}
		*x, *y = x.Insert(axis+1), y.Insert(axis+1)
		x.Shape[axis+1], x.Strides[axis+1] = factor, 0
		y.Shape[axis], y.Shape[axis+1] = inputs, factor
		y.Strides[axis], y.Strides[axis+1] = factor*y.Strides[axis], y.Strides[axis]
	}
	return true
}
