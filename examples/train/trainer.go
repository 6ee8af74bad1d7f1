package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/optim"
	"github.com/safednn/safednn/tensor"
)

const (
	batchSize = 100
	peakRate  = 3e-3
	warmUp    = 0.2 // the share of the steps in which the rate rises
	readEvery = 50  // steps whose losses one wait reads
)

func newNetwork(q cudnn.Queue) (*nn.Sequential, error) {
	var layers []nn.Layer
	var first error
	add := func(l nn.Layer, err error) { layers, first = append(layers, l), cmp.Or(first, err) }
	block := func(in, out int) {
		add(conv.NewConv2d(q, in, out, 3, conv.Padding(1), conv.Bias(false)))
		add(batchnorm.New2d(q, out))
		add(nn.ReLULayer(), nil)
	}
	halve := nn.MaxPoolLayer(nn.Window{Kernel: []int{2}})

	block(1, 32)
	add(halve, nil)
	block(32, 64)
	add(halve, nil)
	block(64, 128)
	add(nn.FlattenLayer(), nil)
	add(nn.NewDropout(q, 0.3))
	add(nn.NewLinear(q, 128*(side/4)*(side/4), classes))
	return nn.NewSequential(layers...), first
}

type trainer struct {
	stream    *cudnn.Stream
	net       *nn.Sequential
	optimizer *optim.Optimizer
	losses    []float32 // one for each step made

	// A whole step is one graph, which reads images and labels and writes loss.
	step                 *cudnn.Graph
	images, labels, loss *tensor.Tensor
}

func newTrainer(dev *cudnn.Device) (*trainer, error) {
	s, err := dev.NewStream()
	if err != nil {
		return nil, err
	}
	t := &trainer{stream: s, images: tensor.New(s, tensor.Uint8, batchSize, 1, side, side), labels: tensor.New(s, tensor.Uint8, batchSize)}
	if t.net, err = newNetwork(s); err != nil {
		return nil, err
	}
	if t.optimizer, err = optim.NewAdamW(s, t.net, optim.WeightDecay(0.05)); err != nil {
		return nil, err
	}
	t.step, err = s.Capture("step", func(sc *cudnn.Scope) error {
		logits, saved := t.net.Train(sc, normalize(sc, t.images))
		loss, grad := nn.CrossEntropy(sc, logits, t.labels)
		t.loss = loss
		return cmp.Or(t.optimizer.ZeroGrad(sc), t.net.BackwardInto(sc, saved, grad, nil), t.optimizer.Step(sc))
	})
	return t, err
}

func normalize(q cudnn.Queue, images *tensor.Tensor) *tensor.Tensor {
	return nn.Scale(q, tensor.Cast(q, images, tensor.Float32), 1.0/255)
}

// learningRate rises and then falls, in straight lines.
func learningRate(step, steps int) float64 {
	at := (float64(step) + 0.5) / float64(steps)
	return peakRate * min(at/warmUp, (1-at)/(1-warmUp))
}

// train goes on until it has made the steps, or ctx ends.
func (t *trainer) train(ctx context.Context, data *dataset, steps int, progress io.Writer) error {
	step := len(t.losses)
	if step >= steps {
		return nil
	}
	bar := progressbar.NewOptions(steps-step, progressbar.OptionSetWriter(progress), progressbar.OptionShowCount(),
		progressbar.OptionThrottle(200*time.Millisecond))
	defer fmt.Fprintln(progress)

	// Losses gather on the device, so that the host prepares batches while the GPU works.
	recent := tensor.New(t.stream, tensor.Float32, readEvery)
	defer recent.Free()
	batches := sampler{data: data}
	for step < steps && ctx.Err() == nil {
		n := 0
		for ; n < readEvery && step < steps && ctx.Err() == nil; n, step = n+1, step+1 {
			images, labels := batches.batch(step)
			if err := cmp.Or(
				tensor.CopyFrom(t.stream, t.images, images),
				tensor.CopyFrom(t.stream, t.labels, labels),
				t.optimizer.SetLearningRate(t.stream, learningRate(step, steps)),
				t.step.Launch(),
				tensor.Copy(t.stream, recent.Slice(0, n, n+1), t.loss.Reshape(1)),
			); err != nil {
				return err
			}
			_ = bar.Add(1) // training goes on without a terminal
		}
		losses, err := tensor.ToSlice[float32](context.WithoutCancel(ctx), t.stream, recent.Slice(0, 0, n))
		if err != nil {
			return err
		}
		t.losses = append(t.losses, losses...)
		bar.Describe(fmt.Sprintf("loss %.3f", mean(losses)))
	}
	return nil
}

// accuracy returns the share of the images that the network gets right.
func (t *trainer) accuracy(ctx context.Context, data *dataset) (float64, error) {
	right := 0
	for start := 0; start < len(data.labels); start += batchSize {
		labels := data.labels[start:min(start+batchSize, len(data.labels))]
		sc := t.stream.Scope()
		images := tensor.FromSlice(sc, data.pixels[start*area:][:len(labels)*area], len(labels), 1, side, side)
		guesses, err := tensor.ToSlice[int](ctx, sc, nn.ArgMax(sc, t.net.Forward(sc, normalize(sc, images)), 1))
		if err := cmp.Or(ctx.Err(), err, sc.Close()); err != nil {
			return 0, err
		}
		for i, guess := range guesses {
			if guess == int(labels[i]) {
				right++
			}
		}
	}
	return float64(right) / float64(len(data.labels)), nil
}

func (t *trainer) save(ctx context.Context, path string) error {
	losses, err := json.Marshal(t.losses)
	if err != nil {
		return fmt.Errorf("the training diverged: %w", err)
	}
	return t.optimizer.Save(ctx, t.stream, path, map[string]string{"losses": string(losses)})
}

func (t *trainer) resume(ctx context.Context, path string) error {
	metadata, err := t.optimizer.Load(ctx, t.stream, path)
	if err != nil {
		return err
	}
	return json.Unmarshal([]byte(metadata["losses"]), &t.losses)
}
