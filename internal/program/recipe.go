package program

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"hash/maphash"
	"math"
	"sync"

	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/graph"
)

// recipe is how to compute one of a graph's constants.
type recipe struct {
	identity identity
	outside  []*core.Outside
	nodes    int             // before they are fused
	program  func() *Program // optimizes the graph at its first call
}

// identity is equal for graphs that do the same to the same tensors.
type identity [sha256.Size]byte

func newRecipe(name string, g *graph.Graph) *recipe {
	outside := outsideOf(g)
	return &recipe{identity: identify(g, outside), outside: outside, nodes: len(g.Nodes), program: sync.OnceValue(func() *Program {
		g.OptimizeConstant()
		return newProgram(name, g)
	})}
}

var keySeed = maphash.MakeSeed()

func identify(g *graph.Graph, outside []*core.Outside) identity {
	text := make([]byte, 0, 1024)
	numbers := func(values ...int) {
		for _, v := range values {
			text = binary.AppendVarint(text, int64(v))
		}
	}
	view := func(v *graph.View) {
		d := &v.Desc
		numbers(v.Value.ID, int(v.Value.Role), v.Offset, int(d.DType), d.Rank)
		for axis, n := range d.Shape[:d.Rank] {
			numbers(n)
			if n > 1 { // the other strides mean nothing, and may come from the function's input
				numbers(d.Strides[axis])
			}
		}
	}
	numbers(len(g.Nodes), len(g.Results))
	for _, n := range g.Nodes {
		text = binary.AppendUvarint(binary.AppendUvarint(text, maphash.Comparable(keySeed, n.Op.Settings)), n.Op.Seed)
		for _, scalar := range n.Op.Scalars {
			text = binary.AppendUvarint(text, math.Float64bits(scalar))
		}
		numbers(len(n.Uses))
		for i := range n.Uses {
			numbers(int(n.Uses[i].Slot))
			view(&n.Uses[i].View)
		}
	}
	for i := range g.Results {
		view(&g.Results[i])
	}
	for _, o := range outside {
		text = fmt.Appendf(text, "%p ", o.Identity())
	}
	return sha256.Sum256(text)
}
