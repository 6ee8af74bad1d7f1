package main

import (
	"fmt"
	"slices"

	"github.com/safednn/safednn/examples/resnet"
)

// layer is a convolution with the shape of its input.
type layer struct {
	convolution
	input    []int
	residual bool
}

// resnetLayers lists the convolutions of ResNet-50.
func resnetLayers(input []int) (layers []layer) {
	add := func(x []int, out, kernel, stride int) []int {
		c := padded(stride, out, x[1], kernel, kernel)
		layers = append(layers, layer{convolution: c, input: x})
		return c.output(x)
	}
	x := add(input, 64, 7, 2)
	x = padded(2, 64, 64, 3, 3).output(x) // as the pooling does
	for stage, count := range resnet.ResNet50.Blocks {
		width, stride := 64<<stage, min(stage+1, 2)
		add(x, 4*width, 1, stride)
		for range count {
			x, stride = add(add(add(x, width, 1, 1), width, 3, stride), 4*width, 1, 1), 1
			layers[len(layers)-1].residual = true
		}
	}
	return layers
}

var (
	eager  = []string{"eager first", "eager last"}
	graphs = []string{"graph first", "graph last"}
	last   = []string{"graph last"}
	plain  = []string{"compiled eager last", "compiled graph last", "compiled frozen eager last", "compiled frozen graph last"}
)

// untilTuned is enough eager calls for both sides to have met every shape, and to have settled their memory.
const untilTuned = 20

// trainingTolerance leaves room for the ReLUs and maxima that rounding switches, which move deep gradients even in float32.
const trainingTolerance = 3e-2

func inference(name string, input []int) row {
	return row{
		Name: name, Kind: "resnet", DType: "float16", Input: input, ours: last, oursAside: slices.Concat([]string{"graph last markers"}, plain, []string{"tape head compiled eager last"}),
		peer: slices.Concat(eager, graphs, []string{"fused graph last", "compiled graph last", "compiled frozen graph last"}),
	}
}

func mainRows(shape func(...int) []int) []row {
	best := slices.Concat(eager, graphs, []string{"compiled graph first", "compiled graph last"})
	rows := []row{
		{
			Name: "call", Kind: "call", DType: "float16", Input: shape(1, 64, 8, 8), Convs: []convolution{padded(1, 64, 64, 1, 1)},
			Warmup: untilTuned, ours: []string{"eager last"}, oursAside: []string{"eager last function"}, peer: eager,
		},
		inference("resnet50-b1", shape(1, 3, 224, 224)),
		inference("resnet50-b128", shape(128, 3, 224, 224)),
		{
			Name: "resnet50-train", Kind: "train", DType: "bfloat16", Input: shape(128, 3, 224, 224), Backward: true, tolerance: trainingTolerance,
			Watch: []string{"conv1.weight.grad", "layer3.0.conv2.weight.grad", "fc.weight.grad", "fc.bias", "layer4.2.bn3.bias", "layer4.2.bn3.running_var"},
			ours:  []string{"graph last", "tape compiled graph last"}, oursAside: []string{"graph last markers", "tape compiled eager last", "tape eager last", "eager last exact", "tape compiled eager last exact"},
			peer: []string{"eager last autocast", "eager first autocast", "graph last autocast", "graph last master", "compiled graph last master"},
		},
		{
			Name: "conv2d-256", Kind: "conv", DType: "float32", Input: shape(1, 256, 128, 128), Bias: true, Backward: true,
			Convs: []convolution{padded(1, 256, 256, 3, 3)}, ours: graphs, peer: best,
		},
		{
			Name: "conv3d-net", Kind: "conv", DType: "float32", Input: shape(1, 1, 248, 248, 140), Bias: true, Loss: true, Backward: true,
			Convs: []convolution{padded(1, 8, 1, 3, 3, 3), padded(1, 16, 8, 3, 3, 3), padded(1, 1, 16, 3, 3, 3)}, ours: graphs, peer: best,
		},
		{
			Name: "bn-tall", Kind: "batchnorm", DType: "float32", Input: shape(100_000_000, 1), tolerance: 1e-4,
			ours: []string{"graph first"}, peer: []string{"eager first", "graph first", "compiled graph first"},
		},
		{Name: "bn-2d", Kind: "batchnorm", DType: "float16", Input: shape(128, 256, 56, 56), Backward: true, ours: last, peer: best},
	}
	for i := range rows {
		rows[i].group, rows[i].Window, rows[i].Warmup = "main", 0.3, max(rows[i].Warmup, 2)
	}
	return append(rows, row{
		Name: "eager-b1", group: "eager-b1", Kind: "resnet", DType: "float16", Input: shape(1, 3, 224, 224),
		Warmup: untilTuned, Window: 0.3, ours: []string{"eager last"}, oursAside: last, peer: eager,
	})
}

// patchRows has the patch embedding of a video transformer, whose kernel is as large as its input.
func patchRows(shape func(...int) []int) []row {
	return []row{{
		Name: "patch-embedding", group: "patches", Kind: "conv", DType: "bfloat16", Input: append(shape(9216, 3), 2, 16, 16),
		Convs:  []convolution{{Weight: []int{1024, 3, 2, 16, 16}, Dilation: 1, Groups: 1}},
		Repeat: 10, Warmup: 2, Window: 0.3, ours: graphs, peer: []string{"product graph first"}, peerAside: graphs,
	}}
}

func layerRows(shape func(...int) []int) (rows []row) {
	add := func(kind string, c convolution, input []int, ours []string) {
		name := fmt.Sprintf("%s-%d-%d-k%d-s%d-at%d", kind, input[1], c.output(input)[1], c.Weight[2], c.Stride, input[2])
		if !slices.ContainsFunc(rows, func(r row) bool { return r.Name == name }) {
			rows = append(rows, row{
				Name: name, group: "layers", Kind: "conv", DType: "float16", Input: input, Convs: []convolution{c},
				Repeat: 10, Warmup: 2, Window: 0.3, ours: ours, peer: graphs,
			})
		}
	}
	for _, l := range resnetLayers(shape(128, 3, 224, 224)) {
		add("resnet", l.convolution, l.input, last)
	}
	add("depthwise", convolution{[]int{144, 1, 3, 3}, 1, 1, 1, 144, false}, shape(64, 144, 56, 56), last)
	add("depthwise", convolution{[]int{240, 1, 5, 5}, 2, 2, 1, 240, false}, shape(64, 240, 28, 28), last)
	add("grouped", convolution{[]int{256, 8, 3, 3}, 1, 1, 1, 32, false}, shape(64, 256, 28, 28), last)
	add("dilated", convolution{[]int{256, 256, 3, 3}, 1, 2, 2, 1, false}, shape(16, 256, 64, 64), last)
	add("1d", padded(1, 256, 256, 5), shape(32, 256, 1024), last)
	add("transposed", convolution{[]int{256, 128, 4, 4}, 2, 1, 1, 1, true}, shape(32, 256, 32, 32), last)
	add("transposed", convolution{[]int{128, 64, 2, 2}, 2, 0, 1, 1, true}, shape(16, 128, 128, 128), last)
	return rows
}

func startupRows(shape func(...int) []int) (rows []row) {
	for _, how := range []string{"eager", "graph"} {
		rows = append(rows, row{
			Name: "startup-" + how, group: "startup", Kind: "resnet", DType: "float16", Input: shape(1, 3, 224, 224), Startup: true,
			ours: []string{how + " last cold", how + " last warm"}, peer: []string{how + " last"},
		})
	}
	rows = append(rows, row{
		Name: "startup-efficientnet", group: "startup", Kind: "network", Network: "efficientnet", Outputs: []string{"y"},
		DType: "float16", Input: shape(1, 3, 224, 224), Startup: true,
		ours: []string{"onnx graph last cold", "onnx graph last warm"}, peer: last,
	})
	for _, batch := range []int{1, 128} {
		rows = append(rows, row{
			Name: fmt.Sprint("memory-b", batch), group: "startup", Kind: "resnet", DType: "float16", Input: shape(batch, 3, 224, 224),
			memory: true, Warmup: untilTuned, Window: 0.01, ours: []string{"eager last"}, oursAside: slices.Concat(last, plain),
			peer: []string{"eager last", "fused eager last"}, peerAside: []string{"fused graph last"},
		})
	}
	return rows
}
