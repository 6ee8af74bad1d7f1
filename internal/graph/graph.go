// Package graph is a recorded function as a flat list of nodes over values, and the passes that improve it.
// It has no addresses and knows no device. Package core records a graph, and package program runs one.
package graph

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// Graph is operations in the order in which they run.
type Graph struct {
	Inputs  []*Value
	Nodes   []*Node
	Results []View

	// Constants compute, from parameters alone, the values that have the role [Constant]. None depends on another.
	// Each needs [Graph.OptimizeConstant] before it runs.
	Constants []*Graph
	// Derived has, for each of those, the values that its results are here.
	Derived [][]*Value
	// MayRead has values from outside that only Constants read here, but that the graph for another input shape may read itself.
	MayRead []*Value
	// Values lists all that the inputs, nodes and results name, by [Value.ID]. [Graph.Optimize] fills it in.
	Values []*Value

	prelude []*Node // while the passes run: the nodes that will become Constants
}

// Role says where a value's memory comes from.
type Role uint8

// The roles.
const (
	Temporary Role = iota // the graph makes it
	Input                 // the caller passes it
	Outside               // the function found it: a parameter, or any other tensor
	Constant              // it is a result of one of Graph.Constants
)

// Value is one storage. Any number of nodes may read and write it, through any views.
type Value struct {
	Role  Role
	Desc  op.Desc // as it was made; only its size matters for one from outside
	Bytes int

	Source  any  // for Outside: the recorder's tensor, at the start of the storage
	Steady  bool // it does not change from call to call, unless a parameter does
	Foreign bool // it is the caller's own memory, so other foreign values may be the same bytes

	Part int // for Constant: which of Graph.Constants computes it

	// Optimize sets these.
	ID          int
	First, Last int  // the positions of the first and last node that needs it; -1 and len(Nodes) stand for the caller
	Written     bool // some node writes to it

	users     []*Node // in order
	lastWrite int     // no node after this position writes to it
	result    bool
}

// NewValue returns a value that d describes.
func NewValue(role Role, d op.Desc) *Value { return &Value{Role: role, Desc: d, Bytes: d.Bytes()} }

// View is some elements of a value.
type View struct {
	Value  *Value
	Offset int // in bytes
	Desc   op.Desc
}

// Use is one operand of a node.
type Use struct {
	View
	Slot   op.Slot // op.Slots for a tensor that the node holds outside its key, as a caller's kernel does
	Access op.Access
}

// Node is one operation.
type Node struct {
	Op   op.Unbound
	Uses []Use
	// Kernel is the recorder's handle on a caller's own work, if the node is that.
	Kernel any

	position int
	removed  bool
}

// Options select the passes whose worth depends on how the graph will be run.
type Options struct {
	// ChannelsLast lets temporaries and weights take the layout that tensor cores want.
	ChannelsLast bool
	// OverwriteResiduals lets a convolution write over its residual.
	OverwriteResiduals bool
	// SideBySide marks the nodes that a captured graph may run at once.
	SideBySide bool
	// JoinLayers lets several layers become one op.Excite or op.Expand.
	JoinLayers bool
	// JoinFeedForwards lets them become an op.FeedForward.
	JoinFeedForwards bool
}

// Optimize runs the passes. Afterwards the graph does not change, and any number of goroutines may read it.
func (g *Graph) Optimize(o Options) {
	g.run(o, limitAlignments, renameOverwritten, removeDeadCode, skipZeroing, hoistConstants, untransposeProducts, splitNorms, foldIntoWeights,
		chooseLayouts, fuseTrainingNorms, joinNeighbouringCopies, spellOutEnlargements, fuse,
		joinExpansions, shareMeans, joinExcitations, joinFeedForwards, fuseTerms, formPrologues, writeInPlaceOfCopies,
		separateConstants, overwriteDeadInputs, overwriteNormGradients, shortenTrainingNorms, findLifetimes, assignStrands)
}

func (g *Graph) run(o Options, passes ...func(*Graph, Options)) {
	for _, pass := range passes {
		g.index()
		pass(g, o)
	}
}

// index drops the nodes that a pass removed, and works out again who uses each value.
func (g *Graph) index() {
	g.Nodes = slices.DeleteFunc(g.Nodes, func(n *Node) bool { return n.removed })
	g.Values = g.Values[:0]
	meet := func(v *Value) {
		if listed := v.ID < len(g.Values) && g.Values[v.ID] == v; !listed {
			v.ID, v.users, v.lastWrite, v.result, v.Written = len(g.Values), v.users[:0], -1, false, false
			g.Values = append(g.Values, v)
		}
	}
	for _, v := range g.Inputs {
		meet(v)
	}
	for position, n := range g.Nodes {
		n.position = position
		for i := range n.Uses {
			meet(n.Uses[i].Value)
		}
		n.link()
	}
	for _, r := range g.Results {
		meet(r.Value)
		r.Value.result = true
	}
}

// link adds n to the users of its values.
func (n *Node) link() {
	for i := range n.Uses {
		u := &n.Uses[i]
		if u.Access.Writes() {
			u.Value.Written, u.Value.lastWrite = true, max(u.Value.lastWrite, n.position)
		}
		if at, found := findPosition(u.Value.users, n.position); !found {
			u.Value.users = slices.Insert(u.Value.users, at, n)
		}
	}
}

func (n *Node) unlink() {
	for _, u := range n.Uses {
		if at, found := findPosition(u.Value.users, n.position); found {
			u.Value.users = slices.Delete(u.Value.users, at, at+1)
		}
	}
}

// findPosition returns the index of the first of some nodes that is at or after a position, and whether it is at it.
func findPosition(nodes []*Node, position int) (int, bool) {
	return slices.BinarySearchFunc(nodes, position, func(n *Node, position int) int { return n.position - position })
}

func (n *Node) remove() {
	n.unlink()
	n.removed = true
}

// become makes n the operation that m is, at n's position.
func (n *Node) become(m *Node) {
	n.unlink()
	n.Op, n.Uses = m.Op, m.Uses
	n.link()
}

// private reports whether only the graph's nodes can see v.
func (v *Value) private() bool { return v.Role == Temporary && !v.result && !v.Steady }
