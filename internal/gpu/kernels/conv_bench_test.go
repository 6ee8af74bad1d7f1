package kernels

import (
	"errors"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// convTargets are the layers that the variants are tuned on.
func convTargets() []op.Key {
	keys := append(f3Passes(op.ChannelsFirst, 248, 248, 140), f3Passes(op.ChannelsLast, 248, 248, 140)[3:6]...)
	for _, layout := range bothLayouts {
		keys = append(keys, convShape{op.Float16, layout, []int{1, 64, 8, 8}, []int{64, 64, 1, 1}, 1, 0}.key(op.ConvForward))
	}
	depthwise := convShape{op.Float32, op.ChannelsFirst, []int{32, 144, 56, 56}, []int{144, 1, 3, 3}, 1, 1}
	keys = append(keys, depthwise.key(op.ConvForward), depthwise.key(op.ConvWeight),
		linearConv(op.Float16, 1, 2048, 1000), linearConv(op.Float32, 8, 4096, 4096))
	for _, l := range [][6]int{ // ResNet-50
		{128, 3, 224, 64, 7, 2}, {1, 3, 224, 64, 7, 2},
		{1, 256, 56, 64, 1, 1}, {1, 64, 56, 64, 3, 1}, {1, 64, 56, 256, 1, 1},
		{1, 512, 28, 128, 1, 1}, {1, 128, 28, 128, 3, 1}, {1, 128, 28, 512, 1, 1},
		{1, 1024, 14, 256, 1, 1}, {1, 256, 14, 256, 3, 1}, {1, 256, 14, 1024, 1, 1},
		{1, 2048, 7, 512, 1, 1}, {1, 512, 7, 512, 3, 1}, {1, 512, 7, 2048, 1, 1}, {1, 1024, 14, 2048, 1, 2},
	} {
		k := withBias(imageConv(l[0], l[1], l[2], l[3], l[4], l[5]).key(op.ConvForward), l[3] == 4*l[1])
		k.Fn = op.ReLU
		keys = append(keys, k)
	}
	keys = append(keys, imageConv(128, 3, 224, 64, 7, 2).key(op.ConvWeight), imageConv(64, 3, 224, 64, 3, 1).key(op.ConvWeight))
	for _, s := range [][2][]int{
		{{1, 256, 128, 128}, {256, 256, 3, 3}}, {{64, 64, 56, 56}, {64, 64, 3, 3}}, {{64, 256, 14, 14}, {256, 256, 3, 3}}, {{2, 32, 64, 64, 64}, {32, 32, 3, 3, 3}},
	} {
		keys = append(keys, tf32Gradient(convShape{op.Float32, op.ChannelsLast, s[0], s[1], 1, 1}))
	}
	keys = append(keys, volumeLayers([]int{128, 128, 128})...)
	return append(keys, pointwiseLayers(128, 1)...)
}

// BenchmarkConvVariants reports the GPU's time for each variant, replayed in a graph with warm caches.
// Run it with -benchtime 5x.
func BenchmarkConvVariants(b *testing.B) {
	s := newTestStream(b)
	keys := convTargets()
	var compiling sync.WaitGroup
	largest := 0
	for _, k := range keys {
		largest = max(largest, k.Operands[op.X].Bytes(), k.Operands[op.W].Bytes(), k.Operands[op.Y].Bytes())
		for _, v := range gpu.Specialized(&k) {
			compiling.Go(func() {
				_, err := v.Build()
				assert.NoError(b, err)
			})
		}
	}
	compiling.Wait()

	var call op.Op
	for _, slot := range []op.Slot{op.X, op.W, op.Y, op.Bias, op.Residual} {
		call.Ptr[slot] = s.alloc(largest)
	}
	slots := jit.Bind(nil, &call)
	slots[jit.SlotWorkspace] = uint64(s.alloc(convWorkspace))

	fill := s.filler()
	for _, k := range keys {
		for slot, d := range k.Operands {
			fill(call.Ptr[slot], &d)
		}
		for _, v := range gpu.Specialized(&k) {
			b.Run(convName(&k)+"/"+v.Name, func(b *testing.B) {
				lowered, err := v.Build()
				require.NoError(b, err)
				require.LessOrEqual(b, lowered.Workspace, int64(convWorkspace))
				repeats := 2 + 98*jit.Bit(k.Products() < 1<<28)
				(&testStream{b, s.stream}).timeGraph(b, slots, lowered.Steps, repeats)
			})
		}
	}
}

// timeGraph reports the median time of some steps, each measurement being a graph that repeats them.
func (s *testStream) timeGraph(b *testing.B, slots []uint64, steps []driver.Step, repeats int) float64 {
	ctx := gpuContext
	require.NoError(b, ctx.BeginCapture(s.stream))
	s.queue(slots, slices.Repeat(steps, repeats)...)
	graph, err := ctx.EndCapture(s.stream)
	require.NoError(b, err)
	executable, err := ctx.Instantiate(graph)
	require.NoError(b, err)
	replay := driver.Step{Kind: driver.StepGraph, Args: []driver.Arg{{Add: uint64(executable)}}}
	var events [2]driver.Event
	for i := range events {
		events[i], err = ctx.CreateEvent(true)
		require.NoError(b, err)
	}
	var times []float64
	for b.Loop() {
		for _, event := range events { // the first replay hides the launch of the second
			s.queue(slots, replay)
			require.NoError(b, ctx.RecordEvent(event, s.stream))
		}
		micros, err := ctx.Elapsed(events[0], events[1])
		require.NoError(b, err)
		times = append(times, micros/float64(repeats))
	}
	slices.Sort(times)
	b.ReportMetric(times[len(times)/2], "us")
	b.ReportMetric(0, "ns/op")
	require.NoError(b, errors.Join(ctx.DestroyEvent(events[0]), ctx.DestroyEvent(events[1]), ctx.DestroyExecutable(executable), ctx.DestroyGraph(graph)))
	return times[len(times)/2]
}
