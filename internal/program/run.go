package program

import (
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/graph"
	"github.com/safednn/safednn/internal/op"
)

// Run queues the program on sc, which may be a capture. The inputs are as they were described at the recording.
// Each temporary is made when it is first needed, and freed after its last use; the results belong to sc.
// With consume the inputs are freed likewise.
func (p *Program) Run(sc *core.Scope, inputs []*core.Tensor, consume bool) ([]*core.Tensor, error) {
	p.prepare(sc, inputs)
	r := p.newRun(sc)
	for i, v := range p.Graph.Inputs {
		r.tensors[v.ID], r.owned[v.ID] = inputs[i], consume
	}
	return r.all()
}

// Block is memory for all of a program's inputs and temporaries.
type Block struct {
	Bytes   int
	offsets []int
}

// Place lays the program out in a block.
func (p *Program) Place() Block {
	offsets, size := p.Graph.Place()
	return Block{Bytes: size, offsets: offsets}
}

// RunIn is [Program.Run] with nothing made or freed: the inputs and temporaries lie in memory, as the block says.
// It returns the inputs too, for the caller to fill before the work runs.
func (p *Program) RunIn(sc *core.Scope, b Block, memory *core.Tensor) (inputs, results []*core.Tensor, err error) {
	r := p.newRunIn(sc, b, memory)
	for _, v := range p.Graph.Inputs {
		inputs = append(inputs, r.tensors[v.ID])
	}
	results, err = r.all()
	return inputs, results, err
}

// RunNode is [Program.RunIn] for one node, on whatever values the memory holds. The stand-ins replace values from outside.
func (p *Program) RunNode(sc *core.Scope, b Block, memory *core.Tensor, standIns map[*graph.Value]*core.Tensor, position int) error {
	r := p.newRunIn(sc, b, memory)
	defer r.end()
	for v, t := range standIns {
		r.tensors[v.ID] = t
	}
	return r.node(p.Graph.Nodes[position])
}

// run is one pass through a program.
type run struct {
	*Program
	scope   *core.Scope
	tensors []*core.Tensor // by value, each at the value's start
	owned   []bool         // whether the run frees it
	claims  []*constant    // to release at the end
}

func (p *Program) newRun(sc *core.Scope) *run {
	n := len(p.Graph.Values)
	return &run{Program: p, scope: sc, tensors: make([]*core.Tensor, n), owned: make([]bool, n)}
}

func (p *Program) newRunIn(sc *core.Scope, b Block, memory *core.Tensor) *run {
	r := p.newRun(sc)
	for _, v := range p.Graph.Values {
		r.tensors[v.ID] = b.Tensor(memory, v)
	}
	return r
}

func (r *run) all() ([]*core.Tensor, error) {
	defer r.end()
	for position, n := range r.Graph.Nodes {
		if err := r.node(n); err != nil {
			return nil, err
		}
		for _, v := range r.ending[position] {
			if r.owned[v.ID] {
				r.tensors[v.ID].Free()
				r.owned[v.ID] = false
			}
		}
	}
	c := core.Begin(r.scope, op.External, "function", r.name)
	results := make([]*core.Tensor, len(r.Graph.Results))
	for i := range results {
		results[i] = r.tensor(c, &r.Graph.Results[i])
	}
	if err := c.End(); err != nil {
		return nil, err
	}
	for _, result := range r.Graph.Results {
		r.owned[result.Value.ID] = false
	}
	return results, nil
}

// end frees what the run still has.
func (r *run) end() {
	for id, owned := range r.owned {
		if owned {
			r.tensors[id].Free()
		}
	}
	for _, c := range r.claims {
		c.Release()
	}
}

func (r *run) node(n *graph.Node) error {
	for i := range n.Uses {
		if v := n.Uses[i].Value; v.Role == graph.Constant && r.tensors[v.ID] == nil {
			if err := r.provide(v.Part); err != nil {
				return err
			}
		}
	}
	c := core.Begin(r.scope, n.Op.Kind, n.Op.Title, n.Op.Name)
	name, site := c.Name, c.Site
	c.Op = op.Op{Key: n.Op.Key(), Args: n.Op.Args, List: n.Op.List}
	c.Name = name
	if c.Site == (op.Site{}) {
		c.Site = site
	}
	if kernel, ok := n.Kernel.(*core.Kernel); ok {
		tensors := make([]*core.Tensor, len(n.Uses))
		for i := range n.Uses {
			tensors[i] = r.tensor(c, &n.Uses[i].View)
		}
		return kernel.Run(c, tensors)
	}
	for i := range n.Uses {
		u := &n.Uses[i]
		if t := r.tensor(c, &u.View); u.Slot < op.Slots {
			c.Use(u.Slot, t)
		} else {
			c.Hold("a tensor in its list", t, u.Access)
		}
	}
	return c.Run()
}

// tensor returns the tensor that a view now is. A temporary that is not there yet is made, for the call c.
func (r *run) tensor(c *core.Call, view *graph.View) *core.Tensor {
	v := view.Value
	switch {
	case r.tensors[v.ID] != nil:
	case v.Role == graph.Outside:
		r.tensors[v.ID] = sourceOf(v).Tensor
	default:
		r.tensors[v.ID], r.owned[v.ID] = c.Allocate(v.Desc), true
	}
	t := r.tensors[v.ID]
	if d := t.Desc(); view.Offset == 0 && d.DType == view.Desc.DType && d.SameShape(&view.Desc) && d.Strides == view.Desc.Strides {
		return t
	}
	return t.View(view.Desc, view.Offset)
}

// provide sets the values of one part of the constants: to those that somebody keeps, or else to new ones for this run.
func (r *run) provide(part int) (err error) {
	var results []*core.Tensor
	kept := claimIfKept(r.scope, r.constants[part])
	switch {
	case kept == nil:
		results, err = r.constants[part].program().Run(r.scope, nil, false)
	case r.scope.Capturing():
		r.scope.Derive(kept)
		results, err = kept.results, kept.Refresh(r.scope.Lasting())
	default:
		r.claims = append(r.claims, kept)
		results, err = kept.results, kept.Refresh(r.scope)
	}
	if err != nil {
		return err
	}
	for i, v := range r.Graph.Derived[part] {
		r.tensors[v.ID], r.owned[v.ID] = results[i], kept == nil
	}
	return nil
}
