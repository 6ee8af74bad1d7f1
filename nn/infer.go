package nn

import (
	"slices"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/graph"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/program"
	"github.com/safednn/safednn/internal/tape"
	"github.com/safednn/safednn/tensor"
)

// inference is one Forward of a network. Each stretch of this module's layers is recorded once and runs as a program, which
// fuses and frees. The user's layers run between those, on real tensors, as they may do anything.
type inference struct {
	network
	sc *cudnn.Scope
}

func (n network) infer(q cudnn.Queue, x *tensor.Tensor) *tensor.Tensor {
	items, x := n.begin(q, x)
	switch {
	case failed(x):
		return x
	case tape.Of(scopeOf(q)) != nil:
		return n.onTape(q, items, x)
	case scopeOf(q).Recording():
		return apply(q, items, x)
	}
	return scoped(q, func(sc *cudnn.Scope) *tensor.Tensor { return inference{n, sc}.run(items, x, nil) })
}

// apply is what a network computes, as plain code.
func apply(q cudnn.Queue, items []item, x *tensor.Tensor) *tensor.Tensor {
	for i := 0; i < len(items) && !failed(x); i++ {
		it := items[i]
		if p, ok := pairAt(items, i); ok {
			x = p.forward(q, x)
			i++
		} else if it.joins == nil {
			x = it.layer.Forward(q, x)
		} else if h := apply(q, it.body, x); failed(h) {
			x = h
		} else {
			x = join(q, it.joins, op.Identity, h, apply(q, it.shortcut, x))
		}
	}
	return x
}

// run takes x through the items. It frees x unless that is the caller's or among the needed tensors.
func (in inference) run(items []item, x *tensor.Tensor, needed []*tensor.Tensor) *tensor.Tensor {
	spare := func(t *tensor.Tensor) bool { return owns(in.sc, t) && !sharesAny(t, needed) }
	for len(items) > 0 && !failed(x) {
		used, count := []*tensor.Tensor{x}, 1
		switch first := items[0]; {
		case !first.foreign:
			count = leadingOwn(items)
			x = in.stretch(nil, items[:count], used, spare(x))
		case first.joins != nil:
			h := in.run(first.body, x, append(needed, x))
			if failed(h) {
				return h
			}
			used = []*tensor.Tensor{h, in.run(first.shortcut, x, append(needed, h))}
			count += leadingOwn(items[1:])
			x = in.stretch(first.joins, items[1:count], used, spare(h) && spare(used[1]) && !shares(h, used[1]))
		default:
			x = scoped(in.sc, func(sc *cudnn.Scope) *tensor.Tensor { return first.layer.Forward(sc, x) })
			if mayKeep(first.layer) {
				tensor.Keep(in.sc, x)
			}
		}
		for _, t := range used {
			if spare(t) && !shares(t, x) {
				t.Free()
			}
		}
		items = items[count:]
	}
	return x
}

// stretch runs layers of this module on one input, or on the sum of two for a block. With consume it frees the inputs.
func (in inference) stretch(block *Residual, items []item, inputs []*tensor.Tensor, consume bool) *tensor.Tensor {
	if i := slices.IndexFunc(inputs, func(t *tensor.Tensor) bool { return !desc(t).Present() }); i >= 0 {
		return copyIfAsked(in.sc, in.title, in.name, nil, inputs[i])
	}
	tensors, descs := make([]*core.Tensor, len(inputs)), make([]op.Desc, len(inputs))
	for i, t := range inputs {
		tensors[i], descs[i] = raw(t), *desc(t)
		descs[i].Align = op.Alignment(raw(t).Address())
	}
	c := core.Begin(in.sc, op.External, in.title, "")
	label, site := c.Name, c.Site
	err := c.End()
	var p *program.Program
	if err == nil {
		p, err = programsOf(in.root).get(describeStretch(label, block, items, descs), func() (*program.Program, error) {
			p, err := record(in.sc, label, site, block, items, descs)
			if err == nil {
				err = eachPair(items, func(p pair) error { return p.home.refold(in.sc, p) })
			}
			return p, err
		})
	}
	if err == nil {
		tensors, err = p.Run(scopeOf(in.sc), tensors, consume)
	}
	if err != nil {
		return tensor.Failed(in.sc, err)
	}
	return public(tensors[0])
}

// record returns the program of a stretch. Mistakes get the label and the site; its operations get those of each run.
func record(q cudnn.Queue, label string, site op.Site, block *Residual, items []item, inputs []op.Desc) (*program.Program, error) {
	return program.Record(scopeOf(q), "network", inputs, func(sc *core.Scope, inputs []*core.Tensor) ([]*core.Tensor, error) {
		q := core.Public[cudnn.Scope](sc)
		sc.Label(label, site)
		x := public(inputs[0])
		if block != nil {
			x = join(q, block, op.Identity, x, public(inputs[1]))
		}
		return []*core.Tensor{raw(apply(q, items, x))}, nil
	}, func(g *graph.Graph) graph.Options {
		for _, n := range g.Nodes {
			n.Op.Site = op.Site{}
		}
		return graph.Options{}
	})
}
