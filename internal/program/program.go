// Package program records a function as a graph, optimizes it, and runs it on real tensors: at once, or into a capture.
package program

import (
	"slices"
	"sync/atomic"

	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/graph"
	"github.com/safednn/safednn/internal/op"
)

// Function is what is recorded.
type Function func(sc *core.Scope, inputs []*core.Tensor) ([]*core.Tensor, error)

// Program is a function for inputs of one description. It owns no memory, and serves any number of goroutines.
type Program struct {
	Graph *graph.Graph

	name      string
	outside   []*core.Outside  // with those of the constants
	found     []*core.Outside  // all that the function used, also in work that was dropped
	constants []*recipe        // one for each of Graph.Constants
	ending    [][]*graph.Value // for each node, the values that are not needed after it
	prepared  atomic.Bool
}

// Record calls f once, and returns what it did. Nothing runs.
// prepare, which may change the recorded graph, says how to optimize it.
func Record(sc *core.Scope, name string, inputs []op.Desc, f Function, prepare func(*graph.Graph) graph.Options) (*Program, error) {
	g, found, err := core.Record(sc.Lasting(), name, inputs, f)
	if err != nil {
		return nil, err
	}
	g.Optimize(prepare(g))
	p := newProgram(name, g)
	p.found = found
	return p, nil
}

func newProgram(name string, g *graph.Graph) *Program {
	p := &Program{Graph: g, name: name, outside: outsideOf(g), ending: make([][]*graph.Value, len(g.Nodes))}
	for _, v := range g.Values {
		if v.Last >= 0 && v.Last < len(g.Nodes) {
			p.ending[v.Last] = append(p.ending[v.Last], v)
		}
	}
	for _, part := range g.Constants {
		r := newRecipe(name, part)
		p.constants, p.outside = append(p.constants, r), append(p.outside, r.outside...)
	}
	return p
}

func outsideOf(g *graph.Graph) (outside []*core.Outside) {
	for _, v := range g.Values {
		if v.Role == graph.Outside {
			outside = append(outside, sourceOf(v))
		}
	}
	return outside
}

func sourceOf(v *graph.Value) *core.Outside {
	source, _ := v.Source.(*core.Outside) // the recorder puts nothing else there
	return source
}

// Nodes returns the program's size, with its constants.
func (p *Program) Nodes() int {
	n := len(p.Graph.Nodes) + 1
	for _, c := range p.constants {
		n += c.nodes
	}
	return n
}

// Outdated reports whether a tensor that the function found has been freed, replaced or moved, so that it must be recorded again.
func (p *Program) Outdated() bool { return slices.ContainsFunc(p.found, (*core.Outside).Outdated) }

// Conflict looks for an input that shares memory with another, or with a tensor that the function found, where the
// program writes to one of the two. It was optimized for distinct tensors. The result is -1 if there is none.
func (p *Program) Conflict(inputs []*core.Tensor) int {
	overlap := func(t *core.Tensor, d *op.Desc, address uintptr) bool {
		return op.Overlap(t.Desc(), t.Address(), d, address)
	}
	for i, t := range inputs {
		written := p.Graph.Inputs[i].Written
		for j, other := range inputs {
			if written && j != i && overlap(t, other.Desc(), other.Address()) {
				return i
			}
		}
		for _, v := range p.Graph.Values {
			if v.Role != graph.Outside || !written && !v.Written {
				continue
			}
			if all := op.Dense(op.Uint8, op.ChannelsFirst, v.Bytes); overlap(t, &all, sourceOf(v).Address()) {
				return i
			}
		}
		if written && slices.ContainsFunc(p.outside, func(o *core.Outside) bool { return o.Shares(t) }) {
			return i
		}
	}
	return -1
}
