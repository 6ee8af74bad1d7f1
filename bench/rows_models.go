package main

import (
	"fmt"
	"slices"
)

// lean is our variant that runs as PyTorch's eager ones do: with no graph, and with outputs in the row's dtype.
const lean = "onnx frozen lean eager last"

// modelRow is inference with a network from its ONNX file.
func modelRow(group, name, network string, input []int) row {
	r := row{
		Name: "model-" + name, group: group, Kind: "network", Network: network, Outputs: []string{"y"},
		DType: "float16", Input: input, Warmup: 2, Window: 0.3,
		ours: []string{"onnx eager last", "onnx graph last", "onnx frozen eager last"},
		peer: []string{"eager first", "folded eager last", "folded graph first", "folded graph last", "compiled graph last", "compiled frozen graph last"},
	}
	switch network {
	case "detector":
		r.Outputs = []string{"boxes", "scores"}
	case "convnext", "hifigan": // examples/networks has these in Go too
		r.oursAside = plain
	case "resnet50":
		r.oursAside = slices.Concat(last, plain)
	}
	r.oursAside = slices.Concat(r.oursAside, []string{lean})
	return r
}

func modelRows(shape func(...int) []int) (rows []row) {
	batches := func(network string, side int) {
		for _, batch := range []int{1, 32} {
			rows = append(rows, modelRow("models", fmt.Sprint(network, "-b", batch), network, shape(batch, 3, side, side)))
		}
	}
	single := func(network string, input ...int) {
		rows = append(rows, modelRow("models", network, network, input))
	}
	batches("convnext", 224)
	batches("efficientnet", 224)
	batches("mobilenetv3", 224)
	batches("detector", shape(1, 3, 640, 640)[2]/16*16) // it joins two scales
	single("densenet", shape(32, 3, 224, 224)...)
	single("deeplab", shape(1, 3, 520, 520)...)
	single("unet3d", shape(1, 1, 128, 128, 128)...)
	single("esrgan", shape(1, 3, 256, 256)...)
	single("hifigan", shape(1, 192, 400)...)
	side := shape(1, 3, 512, 512)[2] / 8
	single("vae", 1, 4, side, side)
	return rows
}

func onnxRows(shape func(...int) []int) (rows []row) {
	for _, batch := range []int{1, 128} {
		rows = append(rows, modelRow("onnx", fmt.Sprint("resnet50-b", batch), "resnet50", shape(batch, 3, 224, 224)))
	}
	return append(rows, row{
		Name: "onnx-startup", group: "onnx", Kind: "network", Network: "resnet50", Outputs: []string{"y"},
		DType: "float16", Input: shape(1, 3, 224, 224), Startup: true,
		ours: []string{"onnx eager last cold", "onnx eager last warm"}, peer: []string{"eager last"},
	})
}

// trainingRows are whole steps of SGD. Ours runs the U-Net from its file, and ConvNeXt-T as plain Go.
func trainingRows(shape func(...int) []int) []row {
	train := func(network, how string, input []int, watch ...string) row {
		return row{
			Name: "model-" + network + "-train", group: "training", Kind: "train", Network: network,
			DType: "bfloat16", Input: input, Backward: true, Watch: watch, Warmup: 2, Window: 0.3, tolerance: trainingTolerance,
			ours: []string{how + " eager last", how + " graph last"}, oursAside: []string{how + " eager last exact"},
			peer: []string{"eager last autocast", "graph first master", "graph last master", "compiled graph last master"},
		}
	}
	unet := train("unet3d", "onnx tape compiled", shape(2, 1, 96, 96, 96),
		"down.0.0.weight.grad", "bottom.3.weight.grad", "grow.0.weight.grad", "up.1.1.bias.grad", "head.weight.grad")
	unet.Loss, unet.Output = true, shape(2, 3, 96, 96, 96)
	return []row{unet, train("convnext", "tape compiled", shape(64, 3, 224, 224),
		"features.0.0.weight.grad", "features.5.4.block.0.weight.grad", "features.5.4.layer_scale.grad", "classifier.2.weight.grad")}
}
