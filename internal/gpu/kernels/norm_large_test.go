package kernels

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/testing/subtest"
)

// onDevice gives slots and steps for some operations in a row, on operands too large for a fixture.
// The outputs of X's shape are poison, and the rest repeat a prime number of values near 1.
func (s *testStream) onDevice(keys ...op.Key) ([]uint64, []driver.Step) {
	const period = 10007
	lowered, err := inOrder(keys...)(gpu, nil)
	require.NoError(s.t, err)
	call, rng := op.Op{Args: op.Args{Scalars: normScalars}}, seeded(1, 2)
	for _, k := range keys {
		call.Key = withOperandsOf(call.Key, k)
	}
	host, pinned := s.pin(period * 8)
	for slot, d := range call.Operands {
		if !d.Present() {
			continue
		}
		address, block := s.alloc(d.Bytes()), op.Dense(d.DType, op.ChannelsFirst, period)
		call.Ptr[slot] = address
		if slices.Contains([]op.Slot{op.Y, op.DX, op.DResidual}, op.Slot(slot)) {
			s.queue([]uint64{0}, driver.Step{Kind: driver.StepSet, Args: []driver.Arg{{Add: uint64(address)}, {Add: poison}, jit.Constant(d.Bytes())}})
			continue
		}
		(&fixture{data: host}).fill(region{Desc: block}, func(int) float64 { return 0.25 + 1.5*rng.Float64() })
		s.copy(address, pinned, min(block.Bytes(), d.Bytes()))
		for done := block.Bytes(); done < d.Bytes(); done *= 2 {
			s.copy(address+uintptr(done), address, min(done, d.Bytes()-done))
		}
		s.wait()
	}
	slots := jit.Bind(nil, &call)
	slots[jit.SlotWorkspace] = uint64(s.alloc(int(lowered.Workspace) + 1))
	return slots, lowered.Steps
}

// checkLarge runs operations, and judges the last by its check.
func checkLarge(t *testing.T, keys ...op.Key) {
	s, k := newTestStream(t), checkOf(keys[len(keys)-1])
	skipUnlessLarge(t)
	slots, steps := s.onDevice(append(keys, k)...)
	s.queue(slots, steps...)
	index := k.Operands[op.Index]
	host, pinned := s.pin(index.Bytes())
	s.copy(pinned, uintptr(slots[jit.Operand(op.Index).Slot]), index.Bytes())
	s.wait()
	for slot, worst := range worstErrors(&k, (&fixture{data: host}).read(region{Desc: index})) {
		require.Less(t, worst, 1.0, "operand %d", slot)
	}
}

func TestLargeCaseF5TallBatchNorm(t *testing.T) {
	forward, backward := normPasses(op.Dense(op.Float32, op.ChannelsFirst, 100_000_000, 1), op.ReLU, false)
	subtest.Run(t, "forward", func(t *testing.T) { checkLarge(t, forward) })
	subtest.Run(t, "backward", func(t *testing.T) { checkLarge(t, forward, backward) })
}

func TestLargeCaseC2BatchNormPast2To31(t *testing.T) {
	for _, layout := range []op.Layout{op.ChannelsFirst, op.ChannelsLast} {
		forward, backward := normPasses(op.Dense(op.Float16, layout, 70, 32, 100, 100, 100), op.Identity, false)
		subtest.Run(t, fmt.Sprint(layout, " forward"), func(t *testing.T) { checkLarge(t, forward) })
		subtest.Run(t, fmt.Sprint(layout, " backward"), func(t *testing.T) { checkLarge(t, forward, backward) })
	}
}

// BenchmarkNorm reports the GPU's time for a run within a graph, and the rate at which it moves tensors of X's size.
// Runs repeat on the same memory, so small shapes stay in the L2 cache.
func BenchmarkNorm(b *testing.B) {
	run := func(name string, tensors int, keys ...op.Key) {
		x := keys[0].Operands[op.X]
		b.Run(fmt.Sprint(name, "/", x.DType, x.Dims()), func(b *testing.B) {
			s := newTestStream(b)
			slots, steps := s.onDevice(keys...)
			micros := s.timeGraph(b, slots, steps, 4)
			b.ReportMetric(float64(tensors*x.Bytes())/micros/1e3, "GB/s")
		})
	}
	tall, _ := normPasses(op.Dense(op.Float32, op.ChannelsFirst, 100_000_000, 1), op.Identity, false)
	run("tall", 3, tall)
	run("check", 2, checkOf(tall))
	for _, layout := range []op.Layout{op.ChannelsLast, op.ChannelsFirst} {
		x := op.Dense(op.Float16, layout, 128, 256, 56, 56)
		forward, backward := normPasses(x, op.Identity, false)
		run(layout.String()+"/both", 8, forward, backward)
		run(layout.String()+"/group", 8, asGroupNorm(forward, 32), asGroupNorm(backward, 32))
		run(layout.String()+"/inference", 2, normKey(x, 0, op.ReLU, op.Y, op.W, op.Bias, op.RunningMean, op.RunningVar))
	}
	// ResNet-50's layers as channels, side and whether there is a residual.
	for _, l := range [][3]int{{64, 112}, {64, 56}, {256, 56, 1}, {128, 28}, {512, 28, 1}, {256, 14}, {1024, 14, 1}, {512, 7}, {2048, 7, 1}} {
		forward, backward := normPasses(op.Dense(op.BFloat16, op.ChannelsLast, 128, l[0], l[1], l[1]), op.ReLU, l[2] == 1)
		run("resnet/forward", 3+l[2], forward)
		run("resnet/both", 8+3*l[2], forward, backward)
	}
}
