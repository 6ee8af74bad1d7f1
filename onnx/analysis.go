package onnx

import (
	"slices"

	"github.com/safednn/safednn/tensor"
)

// set is some values of a graph.
type set map[*value]bool

func (s set) add(values []*value) {
	for _, v := range present(values) {
		s[v] = true
	}
}

func (s set) hasAny(values []*value) bool {
	return slices.ContainsFunc(values, func(v *value) bool { return s[v] })
}

func (s set) hasAll(values []*value) bool {
	return !slices.ContainsFunc(values, func(v *value) bool { return v != nil && !s[v] })
}

// settingValues returns the inputs whose values the operator reads on the host.
func (n *node) settingValues() (values []*value) {
	for _, i := range n.settings {
		if i < len(n.in) {
			values = append(values, n.in[i])
		}
	}
	return values
}

// dataValues returns the inputs on whose values, and not only their shapes or types, the results depend.
func (n *node) dataValues() []*value {
	switch {
	case n.class == readsShape:
		return nil
	case n.kind == "CastLike":
		return n.in[:1]
	}
	return n.in
}

// neededOnHost returns the values from which settings, such as a Resize's scales, are computed.
func (g *graph) neededOnHost() set {
	varying, needed := set{}, set{}
	varying.add(g.inputs)
	for _, n := range g.nodes {
		if varying.hasAny(n.dataValues()) {
			varying.add(n.out)
		}
	}
	for _, n := range slices.Backward(g.nodes) {
		needed.add(n.settingValues())
		if needed.hasAny(n.out) && !varying.hasAny(n.out) {
			needed.add(n.dataValues())
		}
	}
	return needed
}

// markWide chooses the nodes that keep to float32 among half types: all after the last convolution or matrix product,
// such as the decoding of boxes; arithmetic on the inputs before the first, such as the angles of a time step's
// embedding; and the squares and exponentials that are about to be summed.
func (g *graph) markWide() {
	feedsProduct := set{}
	for _, n := range slices.Backward(g.nodes) {
		narrow := n.class == product || feedsProduct.hasAny(n.out)
		if narrow {
			feedsProduct.add(n.dataValues())
		}
		grows := n.kind == "Pow" || n.kind == "Exp" || n.kind == "Mul" && n.in[0] == n.in[1]
		n.wide = !narrow || grows && slices.ContainsFunc(n.out[0].users, func(user *node) bool { return user.kind == "ReduceSum" || user.kind == "ReduceMean" })
	}
	varying, afterProduct := set{}, set{}
	varying.add(g.inputs)
	for _, n := range g.nodes {
		switch {
		case n.class == product || afterProduct.hasAny(n.dataValues()):
			afterProduct.add(n.out)
		case varying.hasAny(n.dataValues()):
			varying.add(n.out)
			n.wide = n.wide || n.class == computes
		}
	}
}

// storageType returns the dtype in which a stored value is kept, in a model that runs in the given one.
func (v *value) storageType(dtype tensor.DType) tensor.DType {
	own := v.stored.element.dtype()
	switch {
	case dtype == 0 || !convertible(own):
		return own
	case v.isWeight && slices.ContainsFunc(v.users, func(n *node) bool { return !n.wide && n.class != normalizes }):
		return dtype
	}
	return tensor.Float32
}

// isStatistic reports whether v is a batch norm's running mean or variance.
func (v *value) isStatistic() bool {
	return slices.ContainsFunc(v.users, func(n *node) bool { return n.kind == "BatchNormalization" && slices.Contains(n.in[3:], v) })
}

// stages is a graph in two parts. The first depends only on the shapes of the inputs, so it can be compiled.
// The second has the nodes that read a tensor's values on the host, and all that follow from them.
type stages struct {
	compiled, eager []*node
	handed          []*value // the results of the first part
	readLate        set      // those of them that the second part reads
	onHost          set      // the values that the first part computes on the host
}

func (g *graph) stages() stages {
	s, late := stages{onHost: set{}, readLate: set{}}, set{}
	for _, n := range g.nodes {
		for _, v := range present(n.in) {
			s.onHost[v] = s.onHost[v] || v.constant != nil
		}
		if n.waits || late.hasAny(n.in) || !s.onHost.hasAll(n.settingValues()) {
			late.add(n.out)
			s.eager = append(s.eager, n)
			continue
		}
		s.compiled = append(s.compiled, n)
		if s.onHost.hasAll(n.dataValues()) {
			s.onHost.add(n.out)
		}
	}
	for _, n := range s.compiled {
		for _, v := range present(n.out) {
			s.readLate[v] = slices.ContainsFunc(v.users, func(user *node) bool { return late.hasAny(user.out) })
			if v.isOutput || s.readLate[v] {
				s.handed = append(s.handed, v)
			}
		}
	}
	return s
}
