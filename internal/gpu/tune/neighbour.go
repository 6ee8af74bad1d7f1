package tune

import (
	"math"
	"slices"

	"github.com/safednn/safednn/internal/gpu/plan"
	"github.com/safednn/safednn/internal/op"
)

const (
	// farthestNeighbour is the factor in products within which one shape's engine is likely to suit another.
	farthestNeighbour = 2.0
	// mostNeighbours bounds the shapes that are remembered for one layer.
	mostNeighbours = 32
)

// neighbour is the engine that cuDNN's heuristics or tuning chose for one size of a layer.
type neighbour struct {
	products float64
	tuned    bool
	recipe   plan.Recipe
}

// layerOf returns a hash of all of a convolution but its batch and its spatial sizes.
func layerOf(k *op.Key) uint64 {
	layer := *k
	for slot := range op.Slots {
		d := &layer.Operands[slot]
		if !d.Present() || slot == op.W || slot == op.Bias {
			continue
		}
		last := d.Is(op.ChannelsLast)
		clear(d.Shape[:])
		clear(d.Strides[:])
		if last {
			d.Strides[1] = 1
		}
	}
	return layer.Hash()
}

// remember notes a plan for the shape's neighbours, if it is an engine that builds at once.
func (s *search) remember(p *plan.Plan, tuned bool) (noted bool) {
	k, r := &s.call.Key, p.Recipe
	if r.Engine == nil || r.Engine.Compiled || r.Engine.Code != nil || !s.learns() {
		return false
	}
	layer, n := layerOf(k), neighbour{float64(k.Products()), tuned, r}
	s.mu.Lock()
	defer s.mu.Unlock()
	known, _ := s.neighbours.Get(layer)
	known = slices.DeleteFunc(known, func(other neighbour) bool { return other.products == n.products && (tuned || !other.tuned) })
	s.neighbours.Add(layer, append(known[max(len(known)+1-mostNeighbours, 0):], n))
	return true
}

// learns reports whether the search is an ordinary one, which takes from its neighbours and gives to them.
func (s *search) learns() bool {
	return s.depth == 0 && s.mayTune(&s.call.Key) && s.isOrdinary(s.conditions)
}

// nearest returns the recipe of the nearest neighbour, and of a tuned one if any is near enough.
func (s *search) nearest() (r plan.Recipe, found bool) {
	if !s.learns() {
		return r, false
	}
	layer, products, least := layerOf(&s.call.Key), float64(s.call.Products()), math.Inf(1)
	s.mu.Lock()
	defer s.mu.Unlock()
	known, _ := s.neighbours.Get(layer)
	for _, n := range known {
		distance := max(n.products/products, products/n.products)
		if distance > farthestNeighbour {
			continue
		}
		if !n.tuned {
			distance += farthestNeighbour
		}
		if distance < least {
			r, found, least = n.recipe, true, distance
		}
	}
	return r, found
}

// firstPlan returns an entry that needs no timing. A neighbour's engine saves asking cuDNN's heuristics, and is
// checked like any other.
func (s *search) firstPlan() *entry {
	if r, found := s.nearest(); found && !s.generalGoesFirst() {
		borrowed := candidate{name: "a neighbouring shape's plan", build: func() (*plan.Plan, error) { return s.restore(r) }}
		if e := s.first(slices.Values([]candidate{borrowed})); e != nil {
			return e
		}
	}
	e := s.first(s.ladder)
	if e != nil && e.checked.Load() {
		s.remember(e.eager, false)
	}
	return e
}
