package graph

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// foldIntoWeights joins each convolution and group norm with the steady scales and shifts after it, apart from the other fusions.
// Those depend on the input's shape and layout. What is folded must not, as the original weights may be gone by the next shape.
func foldIntoWeights(g *Graph, _ Options) {
	for _, n := range slices.Backward(g.Nodes) {
		weight := n.Operand(op.W).Value
		if n.removed || !n.Op.Kind.IsConv() && n.Op.Kind != op.GroupNorm || !n.Op.TakesEpilogue() || !bare(n) || weight == nil || !weight.Steady {
			continue
		}
		for followers := scalesAndShiftsAfter(n); len(followers) > 0 && !g.fold(n, followers); {
			followers = followers[:len(followers)-1]
		}
	}
}

// scalesAndShiftsAfter returns the nodes that one after another scale or shift a convolution's result by something steady.
// They go on until the result has its dtype again.
func scalesAndShiftsAfter(conv *Node) (followers []*Node) {
	for n := conv; len(followers) < op.MaxSteps; followers = append(followers, n) {
		out := n.Output()
		if !out.Value.private() || len(out.Value.users) != 2 || out.Value.users[0] != n {
			break
		}
		n = out.Value.users[1]
		foldable := isElementwise(n) && slices.Contains([]op.Fn{op.Identity, op.ReLU, op.Subtract, op.Multiply}, n.Op.Fn)
		steady := slices.ContainsFunc(n.Uses, func(u Use) bool { return u.Value.Steady })
		if !foldable || !steady && out.Desc.DType == conv.Output().Desc.DType {
			break
		}
	}
	return followers
}

// fold makes one node of a convolution and its followers, if that needs no epilogue.
func (g *Graph) fold(conv *Node, followers []*Node) bool {
	c := chainOf(followers[len(followers)-1])
	for _, n := range slices.Backward(followers[:len(followers)-1]) {
		longer, ok := g.prepend(c, n)
		if !ok {
			return false
		}
		c = longer
	}
	prelude := g.prelude
	fused := g.attach(conv, c, true)
	if fused == nil || fused.Op.Epilogue.Present() {
		g.prelude = prelude
		return false
	}
	replaceMembers(slices.Concat([]*Node{conv}, c.members), fused)
	return true
}

// absorber moves the first links of a chain into the operands that a convolution or a batch norm has of its own:
// weight, bias, residual and ReLU. cuDNN's fastest engines take those, and no other epilogue.
type absorber struct {
	graph  *Graph
	node   *Node
	result View // what the node computes so far
	links  []link
}

func (a *absorber) absorbSums() {
	if a.node.Op.Kind.IsConv() || a.node.Op.Kind == op.BatchNorm {
		for a.node.Op.Fn == op.Identity && a.absorbSum() {
		}
	}
}

// next returns the one link that reads the result, and its other inputs. It fails unless those all come from memory,
// and the link keeps the result's precision.
func (a *absorber) next() (at int, others []View, ok bool) {
	reads := 0
	for i, l := range a.links {
		for _, in := range l.in {
			if in.Value == a.result.Value {
				at = i
				reads++
			}
		}
	}
	if reads != 1 {
		return 0, nil, false
	}
	l, dtype := a.links[at], a.node.Output().Desc.DType
	others = slices.DeleteFunc(present(l.in[:]...), func(in View) bool { return in.Value == a.result.Value })
	computed := slices.ContainsFunc(a.links[:at], func(earlier link) bool {
		return slices.ContainsFunc(others, func(in View) bool { return in.Value == earlier.out.Value })
	})
	return at, others, !computed && !l.step.Gradient && (l.step.DType == dtype || l.step.DType == op.Accumulator(dtype))
}

// drop takes a link out of the chain, as the node now computes it.
func (a *absorber) drop(at int) {
	a.result = a.links[at].out
	a.links = slices.Delete(a.links, at, at+1)
}

// absorbSum takes in a link that adds a bias or a residual, or applies a ReLU.
func (a *absorber) absorbSum() bool {
	at, others, ok := a.next()
	if !ok {
		return false
	}
	step, trial := a.links[at].step, a.node.clone()
	if step.DType != trial.Output().Desc.DType || step.Fn != op.Identity && step.Fn != op.ReLU {
		return false
	}
	for _, in := range others {
		vector, perChannel := channelVector(in)
		switch {
		case in.Desc.DType != step.DType:
			return false
		case perChannel && trial.Op.Kind.IsConv() && trial.Operand(op.Bias).Value == nil && vector.Desc.IsDense():
			trial.set(op.Bias, vector)
		case in.Desc.IsDense() && trial.Operand(op.Residual).Value == nil:
			trial.set(op.Residual, in)
		default:
			return false
		}
	}
	trial.Op.Fn = step.Fn
	a.node = trial
	a.drop(at)
	return true
}

// channelVector returns the vector that a view repeats, if it varies only along the channels.
func channelVector(v View) (View, bool) {
	d := v.Desc
	v.Desc = op.Desc{DType: d.DType, Align: d.Align, Rank: 1}
	v.Desc.Shape[0], v.Desc.Strides[0] = d.Shape[1], d.Strides[1]
	return v, !slices.ContainsFunc(innermostFirst(&d), func(axis int) bool { return axis != 1 && d.Strides[axis] != 0 })
}

// absorbScaleAndShift takes in the links that multiply by steady vectors over the channels, or add them.
// The convolution then computes conv(x, w)*scale + shift, and the two are worked out once.
func (a *absorber) absorbScaleAndShift() {
	n, g, out := a.node, a.graph, a.node.Output().Desc
	shift := n.Operand(op.Bias)
	if shift.Value != nil && !shift.Value.Steady {
		return
	}
	channels := op.Dense(out.DType, op.ChannelsFirst, out.Shape[1])
	derive := func(fn op.Fn, s1 float64, t op.DType, inputs ...View) View {
		return g.derive(n, fn, s1, temporary(&channels, t, op.ChannelsFirst), inputs...)
	}
	var scale View
	for {
		at, others, ok := a.next()
		found := slices.IndexFunc(others, func(in View) bool {
			_, perChannel := channelVector(in)
			return perChannel && in.Value.Steady
		})
		if !ok || found < 0 {
			break
		}
		l := &a.links[at]
		vector, _ := channelVector(others[found])
		isSum := l.step.Fn == op.Identity || l.step.Fn == op.ReLU
		isDifference := l.step.Fn == op.Subtract && l.in[0].Value == a.result.Value
		if !isSum && !isDifference && l.step.Fn != op.Multiply {
			break
		}
		switch { // shifts may cancel, so they are float64
		case isSum:
			shift = derive(op.Identity, 0, op.Float64, present(vector, shift)...)
		case isDifference:
			shift = derive(op.Identity, 0, op.Float64, present(derive(op.Affine, -1, op.Float64, vector), shift)...)
		default:
			if shift.Value != nil {
				shift = derive(op.Multiply, 0, op.Float64, shift, vector)
			}
			if scale.Value != nil {
				vector = derive(op.Multiply, 0, op.Accumulator(out.DType), scale, vector)
			}
			scale = vector
		}
		if l.step.Fn != op.ReLU && len(others) == 1 && (at < len(a.links)-1 || l.step.DType == out.DType) {
			a.drop(at)
			continue
		}
		l.in = [3]View{a.result}
		copy(l.in[1:], slices.Delete(others, found, found+1))
		break
	}
	dtype := out.DType
	if n.Op.Kind == op.GroupNorm {
		dtype = op.Accumulator(dtype)
	}
	if shift != n.Operand(op.Bias) {
		n.set(op.Bias, g.watchForOverflow(n, derive(op.Identity, 0, dtype, shift)))
	}
	if scale.Value != nil && n.Op.Kind == op.GroupNorm {
		n.set(op.W, derive(op.Multiply, 0, dtype, n.Operand(op.W), scale))
	} else if scale.Value != nil {
		n.set(op.W, g.watchForOverflow(n, g.scaleWeight(n, scale)))
	}
}

// FoldTitle is what errors call the work on folded weights.
const FoldTitle = "fold"

// watchForOverflow makes the prelude report a folded value that does not fit float16, and returns the view.
// The other float types have float32's range at least.
func (g *Graph) watchForOverflow(n *Node, folded View) View {
	if folded.Desc.DType == op.Float16 {
		scan := new(Node)
		scan.Op.Kind, scan.Op.Title, scan.Op.Name, scan.Op.Site = op.Scan, FoldTitle, n.Op.Name, n.Op.Site
		scan.set(op.X, folded)
		g.prelude = append(g.prelude, scan)
	}
	return folded
}

// scaleWeight returns a convolution's weight times a factor for each channel of its output.
func (g *Graph) scaleWeight(n *Node, scale View) View {
	w := n.Operand(op.W)
	scaled := temporary(&w.Desc, w.Desc.DType, w.Desc.Layout())
	byGroup := func(v View) View { // splits the first axis
		v.Desc = v.Desc.Insert(0)
		v.Desc.Shape[0], v.Desc.Shape[1] = n.Op.Groups, v.Desc.Shape[1]/n.Op.Groups
		v.Desc.Strides[0] = v.Desc.Shape[1] * v.Desc.Strides[1]
		return v
	}
	grouped, axis := byGroup(w), 1
	if n.Op.Kind == op.ConvData {
		axis = 2
	}
	scale.Desc = scale.Desc.Along(axis, &grouped.Desc)
	scale.Desc.Strides[0] = grouped.Desc.Shape[axis] * scale.Desc.Strides[axis]
	g.derive(n, op.Multiply, 0, byGroup(scaled), grouped, scale)
	return scaled
}
