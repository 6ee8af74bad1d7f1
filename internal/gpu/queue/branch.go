package queue

import (
	"slices"

	"github.com/safednn/safednn/internal/backend"
	"github.com/safednn/safednn/internal/op"
)

// branch is the parts of a graph that run beside the others, in their own order, and those that wait for them.
type branch struct {
	beside, rejoins map[int]bool
	alongside       []int // in order, the parts that start with the one before them; the next part waits for both
}

// flushApart makes f's work a part of its own, so that the work before it is neither beside nor waiting.
func (g *Graph) flushApart(o *op.Op, f func(backend.Raw) error) error {
	if len(g.listed) > 0 {
		if err := g.flush(nil); err != nil {
			return err
		}
	}
	if g.branch.beside == nil {
		g.branch.beside, g.branch.rejoins = map[int]bool{}, map[int]bool{}
	}
	g.branch.beside[len(g.parts)], g.branch.rejoins[len(g.parts)] = o.Has(op.Beside), o.Has(op.Rejoins)
	return g.flush(f)
}

// dependencies returns the parts that each part waits for.
func (b branch) dependencies(parts int) [][]int {
	after := make([][]int, parts)
	var trunk, side []int // the latest part of each, if there is one
	for i := range after {
		if _, found := slices.BinarySearch(b.alongside, i); found {
			after[i], trunk = after[i-1], append(trunk, i)
			continue
		}
		after[i] = append(after[i], trunk...)
		if b.beside[i] || b.rejoins[i] {
			after[i], side = append(after[i], side...), nil
		}
		if b.beside[i] {
			side = []int{i}
		} else {
			trunk = []int{i}
		}
	}
	return after
}
