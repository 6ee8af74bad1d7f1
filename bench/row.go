package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/safednn/safednn/conv"
)

// row is one piece of work, described once for both sides.
type row struct {
	Name     string        `json:"name"`
	Kind     string        `json:"kind"` // call, conv, batchnorm, resnet, network or train; rates measures the device
	DType    string        `json:"dtype"`
	Input    []int         `json:"input"`
	Output   []int         `json:"output"`
	Convs    []convolution `json:"convs"` // one after another
	Bias     bool          `json:"bias"`
	Loss     bool          `json:"loss"` // it ends in a mean squared error
	Backward bool          `json:"backward"`
	Watch    []string      `json:"watch"`   // the parameters and gradients that are compared after training
	Startup  bool          `json:"startup"` // the time is that from the start of a process to its first result
	Repeat   int           `json:"repeat"`  // steps in one graph, so that its launch does not count
	Warmup   int           `json:"warmup"`  // steps before timing
	Window   float64       `json:"window"`  // seconds of timing
	Rounds   int           `json:"rounds"`  // timed loops that share them
	Settle   int           `json:"settle"`  // untimed loops before those, in which the GPU finds the clock that it can sustain

	// Service is what is measured of single requests in a new process: the worst, the median at new sizes, or the latest
	// return after deadlines.
	Service  string `json:"service,omitempty"`
	Requests int    `json:"requests,omitempty"`

	// Network is one that pytorch/networks.py defines. The peer draws its weights, and exports it to the Folder.
	Network string   `json:"network"`
	Folder  string   `json:"folder"`
	Outputs []string `json:"outputs"`

	group     string
	tolerance float64 // of the error relative to the reference, in the Euclidean norm
	memory    bool    // the row compares memory, not time

	// A variant is a list of words. The best of each side counts, and asides are only shown.
	//
	//	eager, graph        how steps are launched; markers is the capture option
	//	first, last         the layout of inputs and weights
	//	function            conv.Forward and not a layer
	//	untuned             cudnn.HeuristicsOnly; or without cudnn.benchmark
	//	cold, warm          the state of the caches on disk
	//	folded, fused       batch norms folded; and then also cuDNN's fused calls
	//	compiled            torch.compile, after folding in inference; autotuned is its mode max-autotune
	//	compiled            for ours, the network as plain structs through package compile; eager is then a direct Call
	//	onnx                the file that PyTorch exports, through package onnx
	//	frozen              with compile.FreeFoldedWeights; or with torch.compile's freezing
	//	lean                with compile.Capture(false) and onnx.OutputDType
	//	product             the convolution as a matrix product
	//	tape, head          a training step through package autograd; with all but the last layer frozen
	//	autocast, master    float32 weights under autocast; or half weights with float32 masters, as ours are
	//	exact               one untimed step in float32 without TF32, which must agree with the reference closely
	ours, peer, oursAside, peerAside []string
}

// alone reports whether the row needs a process of its own, with empty caches.
func (r row) alone() bool { return r.Startup || r.Service != "" }

type convolution struct {
	Weight     []int `json:"weight"`
	Stride     int   `json:"stride"` // 0 for the size of the kernel
	Padding    int   `json:"padding"`
	Dilation   int   `json:"dilation"`
	Groups     int   `json:"groups"`
	Transposed bool  `json:"transposed"`
}

// padded returns a convolution that keeps the size of its input, but for the stride.
func padded(stride int, weight ...int) convolution {
	return convolution{Weight: weight, Stride: stride, Padding: weight[2] / 2, Dilation: 1, Groups: 1}
}

func (c convolution) config() conv.Config {
	stride := []int{c.Stride}
	if c.Stride == 0 {
		stride = c.Weight[2:]
	}
	return conv.Config{Stride: stride, Padding: []int{c.Padding}, Dilation: []int{c.Dilation}, Groups: c.Groups, Transposed: c.Transposed}
}

func (c convolution) output(input []int) []int {
	shape, err := conv.OutputShape(input, c.Weight, c.config())
	if err != nil {
		panic(err) // the shapes are this program's
	}
	return shape
}

// allRows returns every row, as the options have it run.
func (o *options) allRows() []row {
	shape := func(sizes ...int) []int {
		if o.small {
			sizes[0] = min(sizes[0], 3)
			for i := 2; i < len(sizes); i++ {
				sizes[i] = min(sizes[i], []int{64, 33, 12}[len(sizes)-3])
			}
		}
		return sizes
	}
	rows := slices.Concat(mainRows(shape), modelRows(shape), trainingRows(shape), onnxRows(shape), patchRows(shape),
		layerRows(shape), startupRows(shape), serviceRows(shape), firstPlanRows(shape))
	for i := range rows {
		o.complete(&rows[i])
	}
	return rows
}

// complete fills in what follows from the rest of a row, and from the options.
func (o *options) complete(r *row) {
	if r.Output == nil {
		r.Output = r.Input
	}
	for _, c := range r.Convs {
		r.Output = c.output(r.Output)
	}
	r.Repeat, r.Rounds, r.Settle = max(r.Repeat, 1), 7, 7
	if o.threads > 0 {
		r.moveToCPU()
	}
	r.tolerance = cmp.Or(r.tolerance, map[string]float64{"float32": 3e-3, "float16": 5e-3, "bfloat16": 3e-2}[r.DType])
	if o.small {
		r.Repeat, r.Rounds, r.Settle, r.Warmup, r.Window = min(r.Repeat, 2), 1, 0, 1, r.Window/100
		r.Requests = min(r.Requests, 3)
	}
	if r.Network != "" {
		size := strings.Trim(strings.ReplaceAll(fmt.Sprint(r.Input[1:]), " ", "x"), "[]")
		r.Folder = strings.Join([]string{r.Network, size, r.DType, digest("pytorch/networks.py", "pytorch/models.py")}, "-")
	}
	if i := slices.IndexFunc(r.peer, func(v string) bool { return strings.HasPrefix(v, "compiled graph last") }); i >= 0 && o.maxAutotune {
		r.peer = slices.Concat(r.peer, []string{r.peer[i] + " autotuned"})
	}
}

// moveToCPU makes a row float32, and eager against eager. A network runs in both layouts.
func (r *row) moveToCPU() {
	r.DType, r.Settle, r.Warmup, r.Window = "float32", 0, 1, 3*r.Window
	if !r.Backward {
		r.tolerance = 1e-4
	}
	r.ours, r.peer, r.oursAside, r.peerAside = eagerly(r.ours), eagerly(without(r.peer, "compiled", "autocast")), nil, nil
	if r.Kind == "network" && !r.Startup {
		r.ours = []string{"onnx frozen eager first", "onnx frozen eager last"}
		r.peer = slices.Concat(eager, []string{"folded eager first", "folded eager last"})
	}
}

// without returns the variants that have none of the words.
func without(variants []string, words ...string) []string {
	return slices.DeleteFunc(slices.Clone(variants), func(v string) bool { return slices.ContainsFunc(words, job{Variant: v}.has) })
}

// eagerly returns the distinct variants that are left when none is a graph.
func eagerly(variants []string) (list []string) {
	for _, v := range variants {
		v = strings.Replace(v, "graph", "eager", 1)
		if !slices.Contains(list, v) {
			list = append(list, v)
		}
	}
	return list
}

// selectRows returns the rows that the list of names and groups asks for.
func (o *options) selectRows() ([]row, error) {
	rows, wanted := o.allRows(), strings.Split(o.rows, ",")
	var groups, names []string
	for _, r := range rows {
		groups, names = append(groups, r.group), append(names, r.Name)
	}
	slices.Sort(groups)
	known := slices.Concat([]string{"all"}, slices.Compact(groups), names)
	for _, name := range wanted {
		if !slices.Contains(known, name) {
			return nil, fmt.Errorf("there is no row %q: use any of %s", name, strings.Join(known, ", "))
		}
	}
	return slices.DeleteFunc(rows, func(r row) bool {
		return !slices.ContainsFunc(wanted, func(name string) bool { return name == "all" || name == r.Name || name == r.group })
	}), nil
}
