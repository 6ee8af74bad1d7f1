package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/safednn/safednn/compile"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/examples/networks"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/onnx"
	"github.com/safednn/safednn/tensor"
)

// file returns the path of one that the peer has written for the row's network.
func (w *work) file(name string) string {
	return filepath.Join(os.Getenv(modelsVariable), w.Row.Folder, name)
}

// plainModel returns the row's network as plain Go structs, and its parameters by name.
func (w *work) plainModel() (model nn.Forwarder, parameters map[string]*tensor.Parameter, err error) {
	switch w.Row.Network {
	case "convnext":
		model, err = networks.NewConvNeXt(w.data, networks.ConvNeXtTiny, w.dtype())
	case "hifigan":
		model, err = networks.NewHiFiGAN(w.data, networks.HiFiGANPiper, w.dtype())
	default:
		model, err = networks.NewResNet50(w.data, w.dtype())
	}
	if err != nil {
		return nil, nil, err
	}
	w.closers = append(w.closers, func() error { return nn.Close(model) })
	parameters, err = w.seed(model)
	return model, parameters, err
}

// compiled is the step of that network through package compile.
func (w *work) compiled() (step, error) {
	model, parameters, err := w.plainModel()
	if err != nil {
		return nil, err
	}
	f, err := compile.New(w.data.Device(), w.Row.Name, model.Forward, compile.FreeFoldedWeights(w.has("frozen")))
	if err != nil {
		return nil, err
	}
	w.closers = append(w.closers, f.Close)
	x := w.input("x", w.Row.Input)
	w.describeWith(parameters,
		func() (*compile.Report, error) { return f.Explain(w.data, x) },
		func() (*compile.Report, error) { return f.Profile(context.Background(), w.data, x) })
	return w.forwardFrom(x, func(q cudnn.Queue, x *tensor.Tensor) *tensor.Tensor { return f.Call(q, x) }), nil
}

// onnxModel returns the row's network as PyTorch has exported it, and its parameters by name.
func (w *work) onnxModel() (*onnx.Model, map[string]*tensor.Parameter, error) {
	opts := []onnx.Option{onnx.DType(w.dtype()), onnx.Compile(compile.FreeFoldedWeights(w.has("frozen")))}
	if w.has("lean") {
		opts = append(opts, onnx.OutputDType(w.dtype()), onnx.Compile(compile.Capture(false)))
	}
	model, err := onnx.Open(context.Background(), w.data.Device(), w.file(onnxFile), opts...)
	if err != nil {
		return nil, nil, err
	}
	w.closers = append(w.closers, model.Close)
	return model, model.Weights, nil
}

// opened is the step of that network.
func (w *work) opened() (step, error) {
	model, parameters, err := w.onnxModel()
	if err != nil {
		return nil, err
	}
	x := w.input("x", w.Row.Input)
	inputs := map[string]*tensor.Tensor{"x": x}
	w.describeWith(parameters,
		func() (*compile.Report, error) { return model.Explain(w.data, inputs) },
		func() (*compile.Report, error) { return model.Profile(context.Background(), w.data, inputs) })
	free := func() {
		for _, y := range w.outputs {
			y.Free()
		}
	}
	w.closers = append(w.closers, func() error { free(); return nil })
	return func(q cudnn.Queue) error {
		free()
		outputs, err := model.CallMany(q, x)
		for i, y := range outputs {
			w.outputs[w.Row.Outputs[i]] = y
		}
		return err
	}, nil
}

// describeWith has the result say where its memory went, and give the profile if that was asked for.
func (w *work) describeWith(parameters map[string]*tensor.Parameter, explain, profile func() (*compile.Report, error)) {
	if w.has("graph") { // it has the eager variant's nodes, and its temporaries count only as reserved memory
		return
	}
	w.describe = func(r *result) error {
		report, err := explain()
		if err != nil {
			return err
		}
		r.Notes = memoryUse(r.Allocated, report, parameters)
		if os.Getenv(profileVariable) != "true" {
			return nil
		}
		report, err = profile()
		if err != nil { // the timing still stands
			r.Notes += "\nno profile: " + err.Error()
			return nil
		}
		r.Notes += "\n" + report.String()
		return nil
	}
}

func memoryUse(peak int64, report *compile.Report, parameters map[string]*tensor.Parameter) string {
	activations, largest := peak-report.ConstantBytes, 0.0
	for _, p := range parameters {
		if p.Value().Err() == nil { // it has not been folded away
			activations -= int64(p.Value().Len() * p.Value().DType().Size())
		}
	}
	for _, n := range report.Nodes {
		largest = max(largest, count(n.Shape)*float64(n.DType.Size()))
	}
	return fmt.Sprintf("%d operations; %.1f MiB of constants; all but those and the weights peak at %.1f MiB, %.2f times the largest tensor (%.2f as planned)",
		len(report.Nodes), mebibytes(report.ConstantBytes), mebibytes(activations), float64(activations)/largest, float64(report.ActivationBytes)/largest)
}
