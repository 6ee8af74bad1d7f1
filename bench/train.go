package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/safednn/safednn/autograd"
	"github.com/safednn/safednn/compile"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/examples/networks"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/optim"
	"github.com/safednn/safednn/tensor"
)

// trainer makes the optimizer and the batch of a training step, and lists the outputs that the row compares.
func (w *work) trainer(model any, parameters map[string]*tensor.Parameter) (sgd *optim.Optimizer, x, labels *tensor.Tensor, err error) {
	sgd, err = optim.NewSGD(w.data, model, optim.LearningRate(0.001), optim.Momentum(0.9))
	w.closers = append(w.closers, sgd.Close)
	for _, name := range w.Row.Watch {
		key, gradient := strings.CutSuffix(name, ".grad")
		if parameters[key] == nil {
			return nil, nil, nil, fmt.Errorf("the model has no parameter %q", key)
		}
		w.outputs[name] = parameters[key].Value()
		if gradient {
			w.outputs[name] = parameters[key].EnsureGrad(w.data)
		}
	}
	w.outputs["loss"] = tensor.New(w.data, tensor.Float32)
	return sgd, w.input("x", w.Row.Input), w.labels(), err
}

// labels are a target for the mean squared error, or else classes.
func (w *work) labels() *tensor.Tensor {
	if w.Row.Loss {
		return w.input("target", w.Row.Output)
	}
	classes := make([]int, w.Row.Input[0])
	for i := range classes {
		classes[i] = i * 37 % 1000
	}
	return tensor.FromSlice(w.data, classes)
}

// training is a step through a Sequential's Train and Backward.
func (w *work) training() (step, error) {
	model, parameters, err := w.resnet50()
	if err != nil {
		return nil, err
	}
	sgd, x, labels, err := w.trainer(model, parameters)
	return func(q cudnn.Queue) error {
		sc := q.Scope()
		err := sgd.ZeroGrad(sc)
		logits, saved := model.Train(sc, x)
		_, dy := nn.CrossEntropy(sc, logits, labels, nn.LossTo(w.outputs["loss"], nil))
		return cmp.Or(err, model.BackwardInto(sc, saved, dy, nil), sgd.Step(sc), sc.Close())
	}, err
}

// taped is a step of the network, as plain code or from its file, through package autograd.
func (w *work) taped() (step, error) {
	var model nn.Forwarder
	var parameters map[string]*tensor.Parameter
	var err error
	if w.has("onnx") {
		model, parameters, err = w.onnxModel()
	} else {
		model, parameters, err = w.plainModel()
	}
	if resnet, ok := model.(*networks.ResNet50); ok && w.has("head") {
		err = cmp.Or(err, nn.Freeze(model), nn.Unfreeze(resnet.FC))
		w.outputs["y"] = tensor.New(w.data, w.dtype(), w.Row.Input[0], 1000)
	}
	if err != nil {
		return nil, err
	}
	criterion := nn.CrossEntropy
	if w.Row.Loss {
		criterion = nn.MSE
	}
	sgd, x, labels, err := w.trainer(model, parameters)
	run := func(q cudnn.Queue, in []*tensor.Tensor) ([]*tensor.Tensor, error) {
		err, tape := sgd.ZeroGrad(q), autograd.Train(q)
		logits := model.Forward(tape, in[0])
		if y := w.outputs["y"]; y != nil {
			err = cmp.Or(err, tensor.Copy(q, y, logits))
		}
		loss, _ := criterion(tape, logits, in[1], nn.LossTo(w.outputs["loss"], nil))
		return nil, cmp.Or(err, tape.Backward(loss), tape.Close(), sgd.Step(q))
	}
	if w.has("compiled") && err == nil {
		var f *compile.Func
		f, err = compile.NewMany(w.data.Device(), w.Row.Name, run)
		w.closers = append(w.closers, f.Close)
		w.describeWith(parameters,
			func() (*compile.Report, error) { return f.Explain(w.data, x, labels) },
			func() (*compile.Report, error) { return f.Profile(context.Background(), w.data, x, labels) })
		run = func(q cudnn.Queue, in []*tensor.Tensor) ([]*tensor.Tensor, error) { return f.CallMany(q, in...) }
	}
	return func(q cudnn.Queue) error {
		_, err := run(q, []*tensor.Tensor{x, labels})
		return err
	}, err
}
