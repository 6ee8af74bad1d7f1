package onnx

import (
	"slices"

	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/tensor"
)

// node is one call of an operator.
type node struct {
	*operator
	kind       string // the operator's name
	label      string // the node's name, with its module
	attributes attributes

	hasMetadata bool
	rewrittenBy string // the rules of onnxscript's that made it

	inputNames, outputNames []string
	in, out                 []*value // nil where an optional one is absent

	wide bool // in a model that runs in a half type, it computes in float32
}

// value is a tensor that the graph names.
type value struct {
	name     string
	producer *node
	users    []*node // once for each use
	isOutput bool

	stored    *stored           // while the model is being opened: its data in the file
	isWeight  bool              // it is an initializer
	constant  *tensor.Tensor    // on the host
	parameter *tensor.Parameter // on the device
}

// graph is a model's nodes, each after those that it reads from.
type graph struct {
	nodes           []*node
	inputs, outputs []*value
	stored          []*value
}

// link connects the nodes by the names of their values. Constant nodes become stored values, and Identity nodes go.
func (f *file) link() (*graph, error) {
	g, values := new(graph), map[string]*value{}
	var err error
	define := func(v *value) *value {
		if values[v.name] != nil && err == nil {
			err = damaged("two values have the name %.200q", v.name)
		}
		values[v.name] = v
		if v.stored != nil {
			v.stored.name, g.stored = v.name, append(g.stored, v)
		}
		return v
	}
	find := func(name, user string) *value {
		if values[name] == nil && err == nil {
			err = damaged("%q needs the value %.200q, which nothing gives", user, name)
		}
		return values[name]
	}
	for _, s := range f.initializers {
		define(&value{name: s.name, stored: s, isWeight: true})
	}
	f.inputs = slices.DeleteFunc(f.inputs, func(d declaration) bool { return values[d.Name] != nil }) // some exporters list the weights too
	for _, d := range f.inputs {
		g.inputs = append(g.inputs, define(&value{name: d.Name}))
	}
	for _, n := range f.nodes {
		if n.kind == "Constant" {
			for _, attribute := range n.attributes {
				define(&value{name: n.outputNames[0], stored: storedAttribute(attribute)})
			}
			continue
		}
		g.nodes, n.out = append(g.nodes, n), make([]*value, len(n.outputNames))
		for i, name := range n.outputNames {
			if name != "" {
				n.out[i] = define(&value{name: name, producer: n})
			}
		}
	}
	for _, n := range g.nodes {
		n.in = make([]*value, len(n.inputNames))
		for i, name := range n.inputNames {
			if name != "" {
				n.in[i] = find(name, n.label)
			}
		}
		if n.kind == "ConstantOfShape" { // its value becomes a second input
			fill := &value{name: n.label, stored: storedAttribute(n.attribute("value"))}
			if n.attributes["value"] == nil {
				fill.stored = storedAttribute(0.0)
			}
			n.in, g.stored = append(n.in, fill), append(g.stored, fill)
		}
	}
	for _, d := range f.outputs {
		g.outputs = append(g.outputs, find(d.Name, "the output"))
	}
	if len(g.outputs) == 0 {
		err = damaged("it has no outputs")
	}
	if err == nil {
		err = g.sort()
	}
	if err != nil {
		return nil, err
	}
	g.bypassIdentities()
	g.prune()
	return g, nil
}

// sort puts each node after those that it reads from, and otherwise keeps their order.
func (g *graph) sort() error {
	var sorted []*node
	started, done := map[*node]bool{}, map[*node]bool{}
	var visit func(n *node) error
	visit = func(n *node) error {
		switch {
		case n == nil || done[n]:
			return nil
		case started[n]:
			return errs.New(errs.ErrArgument, "the graph has a cycle: %s %q depends on its own output. Export the model again", n.kind, n.label)
		}
		started[n] = true
		for _, v := range present(n.in) {
			if err := visit(v.producer); err != nil {
				return err
			}
		}
		done[n], sorted = true, append(sorted, n)
		return nil
	}
	for _, n := range g.nodes {
		if err := visit(n); err != nil {
			return err
		}
	}
	g.nodes = sorted
	return nil
}

func present(values []*value) []*value {
	return slices.DeleteFunc(slices.Clone(values), func(v *value) bool { return v == nil })
}

func (g *graph) bypassIdentities() {
	for _, n := range g.nodes {
		for i, v := range n.in {
			if identity := v.madeBy("Identity"); identity != nil {
				n.in[i] = identity.in[0]
			}
		}
	}
}

// madeBy returns the node that gives v, if it is of that kind.
func (v *value) madeBy(kind string) *node {
	if v == nil || v.producer == nil || v.producer.kind != kind {
		return nil
	}
	return v.producer
}

func (v *value) used() bool { return v != nil && (v.isOutput || len(v.users) > 0) }

// prune drops what no output needs, and works out again who uses each value.
func (g *graph) prune() {
	for _, n := range g.nodes {
		for _, v := range present(slices.Concat(n.in, n.out)) {
			v.users = nil
		}
	}
	for _, v := range g.stored {
		v.users = nil
	}
	for _, v := range g.outputs {
		v.isOutput = true
	}
	var kept []*node
	for _, n := range slices.Backward(g.nodes) {
		if !slices.ContainsFunc(n.out, func(v *value) bool { return v.used() && v.constant == nil }) {
			continue
		}
		kept = append(kept, n)
		for _, v := range present(n.in) {
			v.users = append(v.users, n)
		}
	}
	slices.Reverse(kept)
	g.nodes = kept
}
