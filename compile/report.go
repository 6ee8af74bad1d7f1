package compile

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/alloc"
	"github.com/safednn/safednn/internal/graph"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// Report says what a function became for some inputs.
type Report struct {
	Nodes []Node // in the order in which they run

	ActivationBytes int64 // of the block that holds the inputs, intermediates and results; each stream has one
	ConstantBytes   int64 // of what is computed once from the parameters, such as folded weights

	// [Func.Profile] sets the rest.
	Time, Floor time.Duration            // the sums over the nodes
	Bandwidth   float64                  // bytes a second, as measured on the device
	Rates       map[tensor.DType]float64 // FLOPs a second, likewise, for the types that the nodes multiply
}

// Node is one operation of a compiled function.
type Node struct {
	Calls []string // those that were fused into it, each with its line: conv2d "stem" (model.go:41)
	Shape []int    // of its output, if it has one
	DType tensor.DType
	// Branch counts from 1 if, in a graph on a GPU, the node runs beside those of its neighbours that have other numbers.
	Branch int

	Bytes int64   // that it must read and write
	FLOPs float64 // if it is a convolution or a matrix product

	// [Func.Profile] sets these, unless it must not run the node. The floor is the longer of Bytes at the report's Bandwidth
	// and FLOPs at its rate. A node whose operands fit in the device's cache can be faster.
	Time, Floor time.Duration
}

// Explain records the function for the inputs, if no call has yet, and says what became of it. It does not run it.
func (f *Func) Explain(q cudnn.Queue, inputs ...*tensor.Tensor) (*Report, error) {
	sc, err := f.check(q, inputs)
	if err != nil {
		return nil, err
	}
	v, err := f.variantFor(sc, inputs)
	if err != nil {
		return nil, err
	}
	return v.report(), nil
}

func (v *variant) report() *Report {
	r := &Report{ActivationBytes: int64(v.block.Bytes)}
	for _, value := range v.Graph.Values {
		if value.Role == graph.Constant {
			r.ConstantBytes += int64(value.Bytes)
		}
	}
	for _, n := range v.Graph.Nodes {
		out, key := n.Output().Desc, n.Key()
		node := Node{Shape: out.Dims(), DType: out.DType, Branch: int(n.Op.Strand), Bytes: int64(n.Traffic())}
		for _, origin := range n.Origins() {
			node.Calls = append(node.Calls, origin.String())
		}
		switch a := &key.Operands[op.A]; {
		case key.Kind.IsConv():
			node.FLOPs = 2 * key.Products()
		case key.Kind == op.Expand:
			node.FLOPs = 2 * float64(a.Len()/a.Shape[1]*key.Operands[op.W].Shape[0]*key.Operands[op.W].Shape[1]+out.Len()*key.Operands[op.SecondW].Len()/out.Shape[1])
		case key.Kind == op.FeedForward:
			node.FLOPs = 4 * float64(out.Len()) * float64(key.Operands[op.W].Shape[0])
		case key.Kind == op.MatMul:
			node.FLOPs = 2 * float64(out.Len()) * float64(a.Shape[a.Rank-1])
		}
		r.Nodes = append(r.Nodes, node)
	}
	return r
}

// String returns the report as a table.
func (r *Report) String() string {
	if r == nil {
		return "no report"
	}
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	calls, profiled := 0, r.Bandwidth > 0
	if profiled {
		_, _ = fmt.Fprintln(w, "node\t       µs\t    floor\toutput\tcalls")
	}
	for i, n := range r.Nodes {
		output := ""
		if n.DType != 0 {
			output = fmt.Sprint(n.DType, " ", n.Shape)
		}
		times := ""
		switch {
		case n.Time > 0:
			times = fmt.Sprintf("%9.1f\t%9.1f\t", micros(n.Time), micros(n.Floor))
		case profiled:
			times = "  not run\t\t"
		}
		number := fmt.Sprint(i)
		if n.Branch > 0 {
			number += fmt.Sprintf("%c", 'a'+n.Branch-1)
		}
		_, _ = fmt.Fprintf(w, "%s\t%s%s\t%s\n", number, times, output, strings.Join(n.Calls, " + "))
		calls += len(n.Calls)
	}
	_ = w.Flush() // a Builder does not fail
	fmt.Fprintf(&text, "%d calls in %d operations; %s of activations, %s of constants",
		calls, len(r.Nodes), alloc.Size(r.ActivationBytes), alloc.Size(r.ConstantBytes))
	if profiled {
		fmt.Fprintf(&text, "\n%.1f µs in all, and a floor of %.1f µs at %.1f GB/s", micros(r.Time), micros(r.Floor), r.Bandwidth/1e9)
		for _, dtype := range slices.Sorted(maps.Keys(r.Rates)) {
			fmt.Fprintf(&text, ", %.3g TFLOP/s in %v", r.Rates[dtype]/1e12, dtype)
		}
	}
	return text.String()
}

func micros(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
