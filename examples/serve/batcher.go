package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/examples/imagenet"
	"github.com/safednn/safednn/tensor"
)

// batcher runs all the photos that are waiting as one batch. It never waits for more: an idle server answers at once,
// and batches grow by themselves when the device is busy.
type batcher struct {
	stream  *cudnn.Stream
	pixels  *tensor.Tensor // the input of every graph, of which the smaller ones read the first rows
	graphs  []graph        // by rising size
	jobs    chan job
	staging []byte
	metrics *metrics
}

type graph struct {
	*cudnn.Graph
	probabilities *tensor.Tensor // [size classes], which each launch overwrites
}

type job struct {
	pixels []byte
	queued time.Time
	answer chan answer // with room for it, as the client may have gone
}

type answer struct {
	probabilities []float32
	err           error
}

// newBatcher captures graphs for batches of 1, 8, 64 and so on, and of the largest size. They last as long as the device.
func newBatcher(dev *cudnn.Device, weights string, largest int, m *metrics) (*batcher, error) {
	s, err := dev.NewStream()
	if err != nil {
		return nil, err
	}
	classifier, err := imagenet.Load(s, weights)
	if err != nil {
		return nil, err
	}
	b := &batcher{stream: s, pixels: tensor.New(s, tensor.Uint8, largest, imagenet.Size, imagenet.Size, 3), jobs: make(chan job), metrics: m}
	for step := 1; step < 8*largest; step *= 8 {
		var g graph
		size := min(step, largest)
		g.Graph, err = s.Capture(fmt.Sprint("batch of ", size), func(sc *cudnn.Scope) error {
			g.probabilities = classifier.Probabilities(sc, b.pixels.Slice(0, 0, size))
			return g.probabilities.Err()
		}, cudnn.Markers(true)) // so that a fault names the layer
		if err != nil {
			return nil, err
		}
		b.graphs = append(b.graphs, g)
	}
	return b, nil
}

// classify returns the probability of each class.
func (b *batcher) classify(ctx context.Context, pixels []byte) ([]float32, error) {
	j := job{pixels, time.Now(), make(chan answer, 1)}
	select {
	case b.jobs <- j:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	a := <-j.answer
	return a.probabilities, a.err
}

// run answers jobs until ctx ends.
func (b *batcher) run(ctx context.Context) {
	for {
		select {
		case first := <-b.jobs:
			batch := b.gather(first)
			all, err := b.launch(ctx, batch)
			classes := len(all) / len(batch)
			for i, j := range batch {
				j.answer <- answer{all[i*classes:][:classes], err}
			}
		case <-ctx.Done():
			return
		}
	}
}

func (b *batcher) gather(first job) []job {
	batch := []job{first}
	for len(batch) < b.pixels.Dim(0) {
		select {
		case j := <-b.jobs:
			batch = append(batch, j)
		default:
			return batch
		}
	}
	return batch
}

// launch runs the smallest graph that holds the batch. Its other rows work on old photos, and nobody reads them.
func (b *batcher) launch(ctx context.Context, batch []job) ([]float32, error) {
	n := len(batch)
	b.metrics.batchSize.Observe(float64(n))
	defer b.metrics.spent("batch", time.Now())
	b.staging = b.staging[:0]
	for _, j := range batch {
		b.metrics.spent("wait_batch", j.queued)
		b.staging = append(b.staging, j.pixels...)
	}
	g := b.graphs[slices.IndexFunc(b.graphs, func(g graph) bool { return g.probabilities.Dim(0) >= n })]
	if err := cmp.Or(tensor.CopyFrom(b.stream, b.pixels.Slice(0, 0, n), b.staging), g.Launch()); err != nil {
		return nil, err
	}
	return tensor.ToSlice[float32](ctx, b.stream, g.probabilities.Slice(0, 0, n))
}
