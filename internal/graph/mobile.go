package graph

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// joinExpansions joins a 1×1 convolution and its activation with the depthwise convolution that reads them.
// What lies between is the largest tensor of a mobile network's block.
func joinExpansions(g *Graph, o Options) {
	for _, second := range g.Nodes {
		if !o.JoinLayers || !isDepthwise(second) {
			continue
		}
		first := soleSource(second)
		if joined := twoLayers(op.Expand, first, second); joined != nil {
			g.join(joined, first, second)
		}
	}
}

// shareMeans has a depthwise layer give the means of its output, so that a global average need not read that again.
func shareMeans(g *Graph, o Options) {
	for _, pool := range g.Nodes {
		if !o.JoinLayers || !averagesPlanes(pool) {
			continue
		}
		x, means := pool.Operand(op.X), pool.Output()
		source := x.Value.users[0]
		giver, y := asExpand(source), source.Output()
		if giver == nil || !y.same(&x) || g.accessedBetween(&x, op.Write, source.position, pool.position) {
			continue
		}
		key := giver.Key()
		shares := Whole(NewValue(Temporary, key.MeanShares()))
		if shares.Desc.DType != means.Desc.DType && shares.Desc.DType.Size() <= means.Desc.DType.Size() { // they would round too much
			continue
		}
		// A single share can be the average's own output.
		if shares.Desc.DType == means.Desc.DType && op.SameView(&shares.Desc, &means.Desc) && means.complete() &&
			means.Value.private() && means.Value.users[0] == pool {
			shares.Value, giver.Op.Fused = means.Value, slices.Concat(source.Origins(), pool.Origins())
			pool.remove()
		} else {
			average := pool.clone()
			average.Op.Settings = op.Settings{Kind: op.Reduce}
			average.Op.Scalars[0] = float64(means.Desc.Len()) / float64(shares.Desc.Len())
			average.set(op.A, shares)
			pool.become(average)
		}
		giver.set(op.Mean, shares)
		source.become(giver)
	}
}

// asExpand returns a copy of n that is an Expand with no Mean, or nil if there is none.
func asExpand(n *Node) *Node {
	if n.Op.Kind == op.Expand && n.onlyWritesOutput() {
		return n.clone()
	}
	if !isDepthwise(n) {
		return nil
	}
	if alone := asSecondLayer(op.Expand, n); alone != nil && alone.valid() && worthJoining(alone) {
		return alone
	}
	return nil
}

// joinExcitations joins two small layers on one vector for each sample, and the global average before them if that is small too.
func joinExcitations(g *Graph, o Options) {
	for _, second := range g.Nodes {
		if !o.JoinLayers || !mixesChannels(second) {
			continue
		}
		first := soleSource(second)
		joined := twoLayers(op.Excite, first, second)
		if joined == nil {
			continue
		}
		if pool := soleSource(first); pool != nil && averagesPlanes(pool) && pool.Output().Desc.DType == first.Output().Desc.DType {
			whole := joined.clone()
			whole.set(op.X, pool.Operand(op.X))
			if g.join(whole, pool, first, second) {
				continue
			}
		}
		g.join(joined, first, second)
	}
}

// isPlainConv reports whether n is a convolution with no operands but its input, weight, bias and output.
func isPlainConv(n *Node) bool {
	plain := []op.Slot{op.X, op.W, op.Bias, op.Y}
	return n != nil && !n.removed && n.Op.Kind == op.ConvForward && n.onlyWritesOutput() &&
		!slices.ContainsFunc(n.Uses, func(u Use) bool { return !slices.Contains(plain, u.Slot) })
}

func isDepthwise(n *Node) bool { return isPlainConv(n) && n.Op.Groups == n.Operand(op.X).Desc.Shape[1] }

// mixesChannels reports whether n is a plain convolution that only mixes the channels of each position.
func mixesChannels(n *Node) bool {
	if !isPlainConv(n) {
		return false
	}
	x, w, y := n.Operand(op.X).Desc, n.Operand(op.W).Desc, n.Output().Desc
	return n.Op.Groups == 1 && n.Op.Stride == op.Unit.Stride && n.Op.Pad == op.Unit.Pad &&
		w.Len() == w.Shape[0]*w.Shape[1] && slices.Equal(x.Shape[2:], y.Shape[2:])
}

// averagesPlanes reports whether n gives the mean of each channel of each sample.
func averagesPlanes(n *Node) bool {
	x, y := n.Operand(op.X).Desc, n.Output().Desc
	if x.Rank < 3 || y.Len() != x.Shape[0]*x.Shape[1] || [2]int(y.Shape[:]) != [2]int(x.Shape[:]) ||
		len(n.Uses) != 2 || !n.onlyWritesOutput() || n.Op.Epilogue.Present() {
		return false
	}
	if n.Op.Kind == op.Reduce {
		return n.Op.Fn == op.Identity && !n.Op.Has(op.Gradient) && n.Op.Scalars[0] == float64(y.Len())/float64(x.Len())
	}
	volume := x.Volume()
	whole := n.Op.Has(op.Adaptive) || n.Op.Kernel == [3]int(volume.Shape[2:]) && n.Op.Pad == op.Unit.Pad && n.Op.Dilation == op.Unit.Dilation
	return n.Op.Kind == op.Pool && n.Op.Fn == op.Average && whole
}

// soleSource returns the node whose output is n's input and nothing else's, or nil.
// The two views may differ in axes of size 1 after the channels.
func soleSource(n *Node) *Node {
	in := n.Operand(op.X)
	if users := in.Value.users; !in.Value.private() || len(users) != 2 || users[1] != n || !users[0].onlyWritesOutput() {
		return nil
	}
	source := in.Value.users[0]
	out := source.Output()
	readings := 0
	for _, u := range n.Uses {
		if u.Value == in.Value {
			readings++
		}
	}
	if readings > 1 || out.Desc.Rank < 2 || !sameVectors(out, in) && !out.same(&in) {
		return nil
	}
	return source
}

// sameVectors reports whether two views are the same vector of channels for each sample.
func sameVectors(a, b View) bool {
	for _, v := range []*View{&a, &b} {
		if v.Desc.Len() != v.Desc.Shape[0]*v.Desc.Shape[1] {
			return false
		}
		v.Desc = op.Desc{DType: v.Desc.DType, Rank: 2, Shape: [op.MaxRank]int{v.Desc.Shape[0], v.Desc.Shape[1]},
			Strides: [op.MaxRank]int{v.Desc.Strides[0], v.Desc.Strides[1]}}
	}
	return a.same(&b)
}

// twoLayers returns the node of a kind that runs a pointwise convolution and then another convolution, or nil if the
// first does not end in one plain function.
func twoLayers(kind op.Kind, first, second *Node) *Node {
	if !mixesChannels(first) {
		return nil
	}
	n, between := asSecondLayer(kind, second), stepsOf(first)
	if n == nil || len(between) > 1 {
		return nil
	}
	if len(between) == 1 {
		n.Op.Fn = between[0].Fn
		if between[0] != plainStep(n.Op.Fn, first.Output().Desc.DType) {
			return nil
		}
	}
	n.Op.Args = first.Op.Args
	for _, s := range []op.Slot{op.X, op.W, op.Bias} {
		n.set(s, first.Operand(s))
	}
	return n
}

// asSecondLayer returns the node of a kind whose second layer is a convolution, and which has no first layer yet.
// It returns nil if the epilogue would be too long.
func asSecondLayer(kind op.Kind, conv *Node) *Node {
	n, steps := conv.clone(), stepsOf(conv)
	if len(steps) > op.MaxSteps {
		return nil
	}
	n.Op.Settings = op.Settings{Kind: kind, Window: conv.Op.Window, Epilogue: op.NewEpilogue(conv.Output().Desc.DType, steps...)}
	n.set(op.SecondW, conv.Operand(op.W))
	n.set(op.SecondBias, conv.Operand(op.Bias))
	n.set(op.W, View{})
	n.set(op.Bias, View{})
	return n
}

func plainStep(fn op.Fn, dtype op.DType) op.Step {
	return op.Step{Fn: fn, In: [3]op.Source{op.Head}, DType: dtype}
}

// stepsOf returns a convolution's ReLU, if it has one, and its epilogue as one list of steps.
func stepsOf(n *Node) []op.Step {
	steps := n.Op.Epilogue.Steps()
	if n.Op.Fn != op.ReLU {
		return steps
	}
	for i := range steps {
		for j, in := range steps[i].In {
			if in >= op.Head {
				steps[i].In[j]++ // the head is now step 0, which follows it in the order of sources
			}
		}
	}
	return slices.Insert(steps, 0, plainStep(op.ReLU, n.Output().Desc.DType))
}

// join puts a node in the place of its members, if it is valid and worth it, and would read there what they do.
func (g *Graph) join(joined *Node, members ...*Node) bool {
	last := members[len(members)-1]
	for _, n := range members {
		for _, u := range n.Uses {
			if u.Access == op.Read && g.accessedBetween(&u.View, op.Write, n.position, last.position) {
				return false
			}
		}
	}
	if !joined.valid() || !worthJoining(joined) {
		return false
	}
	replaceMembers(members, joined)
	return true
}

// worthJoining reports whether a valid node is likely to beat its layers apart, on a GPU.
func worthJoining(n *Node) bool {
	y, first, second := n.Output().Desc, n.Operand(op.W).Desc, n.Operand(op.SecondW).Desc
	if n.Op.Kind == op.FeedForward { // one multiprocessor takes a row through all the weights, so many need many rows
		const fewWeights, weightsPerRow = 16 << 10, 10
		return first.Len() <= fewWeights+weightsPerRow*y.Len()/y.Shape[1]
	}
	if n.Op.Kind == op.Excite { // each sample reads the weights again
		const fewestWeights, mostReads = 1 << 12, 1 << 22
		return y.Shape[0]*max(first.Len(), second.Len(), fewestWeights) <= mostReads
	}
	// Threads work along rows of seven outputs. Tuned kernels compute faster, so an Expand must save launches or bytes.
	const shortestSide, fewOutputs, fewInputs, largePlane = 5, 1 << 19, 96, 1 << 10
	savesBytes := first.Shape[1] <= fewInputs
	if !first.Present() {
		savesBytes = y.Shape[2]*y.Shape[3] > largePlane
	}
	return min(y.Shape[2], y.Shape[3]) >= shortestSide && (y.Len() <= fewOutputs || savesBytes)
}
