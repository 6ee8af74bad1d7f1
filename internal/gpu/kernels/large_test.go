package kernels

import (
	"fmt"
	"math"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

func skipUnlessLarge(t *testing.T) {
	if os.Getenv("SAFEDNN_TEST_LARGE") == "" {
		t.Skip("needs 24 GiB of GPU memory: set SAFEDNN_TEST_LARGE=1")
	}
}

// addresses are an operation's, by slot.
type addresses map[op.Slot]uintptr

// bind lowers an operation on device memory, and returns its slots and steps. It allocates the operands that have no
// address: floats uniform in [0, 1) with the seed 0, and integers zero.
func (s *testStream) bind(o op.Op, at addresses) ([]uint64, []driver.Step) {
	for slot, d := range o.Operands {
		if o.Ptr[slot] = at[op.Slot(slot)]; d.Present() && o.Ptr[slot] == 0 {
			o.Ptr[slot] = s.uniform(d)
		}
	}
	lowered, err := gpu.Lower(&o.Key)
	require.NoError(s.t, err)
	slots := jit.Bind(nil, &o)
	slots[jit.SlotWorkspace] = uint64(s.alloc(int(lowered.Workspace) + 1))
	if o.Reports() || o.Items > 0 {
		slots[jit.SlotFlag] = uint64(s.uniform(nchw(op.Int32)))
	}
	return slots, lowered.Steps
}

func (s *testStream) run(k op.Key, at addresses, scalars ...float64) {
	o := op.Op{Key: k}
	copy(o.Scalars[:], scalars)
	slots, steps := s.bind(o, at)
	s.queue(slots, steps...)
}

func (s *testStream) uniform(d op.Desc) uintptr {
	address, all := s.alloc(d.Bytes()), operands{op.Out: nchw(d.DType, d.Bytes()/d.DType.Size())}
	if d.DType.IsFloat() {
		s.run(keyOf(op.Random, op.Uniform, 0, all), addresses{op.Out: address}, 0, 1)
	} else {
		s.run(keyOf(op.Map, op.Fill, 0, all), addresses{op.Out: address})
	}
	return address
}

// fetch returns n dense elements from the device, starting at an offset in elements.
func (s *testStream) fetch(address uintptr, t op.DType, offset, n int) []float64 {
	host, pinned := s.pin(n * t.Size())
	s.copy(pinned, address+uintptr(offset*t.Size()), len(host))
	s.wait()
	return (&fixture{data: host}).read(region{Desc: nchw(t, n)})
}

func TestLargeTensorsPast2To31Elements(t *testing.T) {
	s := newTestStream(t)
	skipUnlessLarge(t)
	const batch, channels, side = 3, 8, 9500
	const plane = side * side
	first, last := nchw(op.Float16, batch, channels, side, side), nhwc(op.Float16, batch, channels, side, side)
	drawn := func(channel, fromEnd int) float64 { // in the last sample
		u := (float64(op.Philox(0, uint64(((batch-1)*channels+channel+1)*plane-1-fromEnd), 0)[0]) + 0.5) / (1 << 32)
		return float64(op.FromFloat16(op.ToFloat16(float32(u))))
	}
	x, y, pooled := s.uniform(first), s.alloc(last.Bytes()), nhwc(op.Float16, batch, channels, side/2, side/2)
	s.run(keyOf(op.Map, op.Identity, 0, operands{op.Out: last, op.A: first}), addresses{op.Out: y, op.A: x})
	pool, maxima := keyOf(op.Pool, op.Max, 0, operands{op.X: last, op.Y: pooled}), s.alloc(pooled.Bytes())
	pool.Kernel, pool.Stride = [3]int{1, 2, 2}, [3]int{1, 2, 2}
	s.run(pool, addresses{op.X: y, op.Y: maxima})
	corner, cornerMaxima := s.fetch(y, op.Float16, last.Len()-channels, channels), s.fetch(maxima, op.Float16, pooled.Len()-channels, channels)
	for c := range channels {
		assert.Equal(t, drawn(c, 0), corner[c], "a change of layout")
		assert.Equal(t, max(drawn(c, 0), drawn(c, 1), drawn(c, side), drawn(c, side+1)), cornerMaxima[c], "pooling")
	}

	means := func(address uintptr, d op.Desc) []float64 {
		out := s.alloc(batch * channels * 4)
		s.run(keyOf(op.Reduce, op.Identity, 0, operands{op.Out: nchw(op.Float32, batch, channels, 1, 1), op.A: d}),
			addresses{op.Out: out, op.A: address}, 1.0/plane)
		return s.fetch(out, op.Float32, 0, batch*channels)
	}
	fromFirst, fromLast := means(x, first), means(y, last)
	assert.InDeltaSlice(t, fromFirst, fromLast, 2e-6)
	for _, mean := range fromFirst {
		assert.InDelta(t, 0.5, mean, 2e-4) // six deviations
	}

	scan := func() float64 {
		index := s.alloc(8)
		s.run(keyOf(op.Scan, 0, 0, operands{op.X: last, op.Index: nchw(op.Int64, 1)}), addresses{op.X: y, op.Index: index})
		return s.fetch(index, op.Int64, 0, 1)[0]
	}
	assert.Equal(t, -1.0, scan())
	s.run(keyOf(op.Map, op.Fill, 0, operands{op.Out: nchw(op.Float16)}), addresses{op.Out: y + uintptr(last.Bytes()-2)}, 0, math.NaN())
	assert.Equal(t, float64(last.Len()-1), scan())
}

func benchmarkOperation(b *testing.B, name string, k op.Key) {
	b.Run(name, func(b *testing.B) {
		s, bytes := newTestStream(b), 0
		for _, d := range k.Operands {
			bytes += d.Bytes()
		}
		slots, steps := s.bind(op.Op{Key: k, Args: op.Args{Scalars: [6]float64{0.5}}}, nil)
		s.timeGraph(b, slots, steps, 4)
		b.ReportMetric(float64(bytes)/1e6, "MB")
	})
}

// BenchmarkOperations reports the GPU's time for a run within a graph, and the bytes of the operands.
// Runs repeat on the same memory, so small shapes stay in the L2 cache.
func BenchmarkOperations(b *testing.B) {
	run := func(name string, k op.Key) { benchmarkOperation(b, name, k) }
	const half = op.Float16
	copyOf := func(to, from op.Desc) op.Key { return keyOf(op.Map, op.Identity, 0, operands{op.Out: to, op.A: from}) }
	for _, shape := range [][]int{{128, 256, 56, 56}, {128, 1024, 14, 14}, {128, 3, 224, 224}, {16, 64, 113, 113}} {
		first, last := nchw(half, shape...), nhwc(half, shape...)
		run(fmt.Sprint("to last", shape), copyOf(last, first))
		run(fmt.Sprint("to first", shape), copyOf(first, last))
		for _, x := range []op.Desc{first, last} {
			run(fmt.Sprint("epilogue ", x.Layout(), shape), keyOf(op.Map, op.ReLU, 0, operands{op.Out: x, op.A: x, op.B: perChannel(x), op.C: x}))
			run(fmt.Sprint("channel sums ", x.Layout(), shape), keyOf(op.Reduce, op.Identity, 0, operands{op.Out: nchw(half, 1, shape[1], 1, 1), op.A: x}))
		}
	}
	large, padded := nchw(half, 1<<28), part(nhwc(half, 128, 4, 224, 224), 1, 0, 3)
	run("copy", copyOf(large, large))
	run("pad from first", copyOf(padded, nchw(half, 128, 3, 224, 224)))
	run("pad from last", copyOf(padded, nhwc(half, 128, 3, 224, 224)))
	run("uniform", keyOf(op.Random, op.Uniform, 0, operands{op.Out: large}))
	run("normal", keyOf(op.Random, op.Normal, 0, operands{op.Out: large}))
	run("scan", keyOf(op.Scan, 0, 0, operands{op.X: large, op.Index: nchw(op.Int64, 1)}))
	for _, n := range []int{1, 128} {
		x, y := nhwc(half, n, 64, 112, 112), nhwc(half, n, 64, 56, 56)
		for name, k := range map[string]op.Key{"max pool ": keyOf(op.Pool, op.Max, 0, operands{op.X: x, op.Y: y}),
			"max pool gradient ": keyOf(op.Pool, op.Max, op.Gradient, operands{op.X: x, op.DX: x, op.DY: y})} {
			k.Kernel, k.Stride, k.Pad, k.PadEnd = [3]int{1, 3, 3}, [3]int{1, 2, 2}, [3]int{0, 1, 1}, [3]int{0, 1, 1}
			run(fmt.Sprint(name, n), k)
		}
		x, y = nhwc(half, n, 2048, 7, 7), nhwc(half, n, 2048, 1, 1)
		run(fmt.Sprint("global pool ", n), keyOf(op.Pool, op.Average, op.Adaptive, operands{op.X: x, op.Y: y}))
		run(fmt.Sprint("global pool gradient ", n), keyOf(op.Pool, op.Average, op.Adaptive|op.Gradient, operands{op.DX: x, op.DY: y}))
	}
	for _, x := range []op.Desc{nchw(half, 128, 1000), nchw(op.Float32, 8, 21, 512, 512), nhwc(op.Float32, 8, 21, 512, 512)} {
		softmax := keyOf(op.Softmax, 0, 0, operands{op.X: x, op.Y: x})
		softmax.Axis = 1
		run(fmt.Sprint("softmax ", x.Layout(), x.Dims()), softmax)
		run(fmt.Sprint("cross-entropy ", x.Layout(), x.Dims()), keyOf(op.CrossEntropy, 0, op.Averaged,
			operands{op.X: x, op.DX: x, op.Y: nchw(op.Float32), op.Index: nchw(op.Int64, append([]int{x.Shape[0]}, x.Dims()[2:]...)...)}))
	}
}

// BenchmarkLists is BenchmarkOperations for full lists of bfloat16 parameters with master weights.
func BenchmarkLists(b *testing.B) {
	for name, kind := range map[string]op.Kind{"zero": op.ScaleGrads, "SGD": op.SGD, "Adam": op.Adam, "SGD guard": op.GuardSGD, "Adam guard": op.GuardAdam} {
		for _, n := range []int{256, 400_000} {
			b.Run(fmt.Sprint(name, " ", n), func(b *testing.B) {
				s, o := newTestStream(b), op.Op{Key: op.Key{Kind: kind, Items: op.MaxItems, ItemType: op.BFloat16}}
				if kind != op.ScaleGrads {
					o.Operands[op.State], o.Scalars = nchw(op.Float64), [6]float64{1e-4, 0.9, 0.5, 1e-3}
					o.Operands[op.Index] = nchw(op.Int64)
				}
				for range op.MaxItems {
					item := op.Item{Value: s.uniform(nchw(op.BFloat16, n)), Grad: s.uniform(nchw(op.BFloat16, n)),
						Master: s.uniform(nchw(op.Float32, n)), First: s.uniform(nchw(op.Float32, n)), Step: s.uniform(nchw(op.Int64)), Len: n}
					if kind == op.Adam || kind == op.GuardAdam {
						item.Second = s.uniform(nchw(op.Float32, n))
					}
					o.List = append(o.List, item)
				}
				slots, steps := s.bind(o, nil)
				s.timeGraph(b, slots, steps, 4)
			})
		}
	}
}
