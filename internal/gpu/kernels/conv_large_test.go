package kernels

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/testing/subtest"
)

// convWorkspace is more than any convolution kernel needs in these tests.
const convWorkspace = 64 << 20

// filler returns a function that fills an operand on the device with a prime number of random values, repeated.
func (s *testStream) filler() func(uintptr, *op.Desc) {
	const period = 10007
	host, pinned := s.pin(period * 8)
	r := seeded(4, 1)
	return func(address uintptr, d *op.Desc) {
		if !d.Present() {
			return
		}
		block := op.Dense(d.DType, op.ChannelsFirst, period)
		(&fixture{data: host}).fill(region{Desc: block}, func(int) float64 { return r.Float64() })
		s.copy(address, pinned, min(block.Bytes(), d.Bytes()))
		for done := block.Bytes(); done < d.Bytes(); done *= 2 {
			s.copy(address+uintptr(done), address, min(done, d.Bytes()-done))
		}
		s.wait()
	}
}

// judgeLarge runs every lowering of a convolution that is too large for the CPU, and judges it by its check.
// The operands are positive, so a relative tolerance is enough.
func judgeLarge(t *testing.T, k op.Key) {
	s := newTestStream(t)
	skipUnlessLarge(t)
	out := k.Operands[k.Kind.Output()]
	call, fill := op.Op{Key: sampled(k, min(out.Len(), 256))}, s.filler()
	for slot, d := range call.Operands {
		if d.Present() {
			call.Ptr[slot] = s.alloc(d.Bytes())
			fill(call.Ptr[slot], &d)
		}
	}
	slots := jit.Bind(nil, &call)
	slots[jit.SlotWorkspace] = uint64(s.alloc(convWorkspace))
	judge, err := gpu.Lower(&call.Key)
	require.NoError(t, err)
	index := call.Operands[op.Index]
	host, pinned := s.pin(index.Bytes())

	direct := jit.Variant{Name: "direct kernel", Build: func() (jit.Lowered, error) { return gpu.Lower(&k) }}
	for _, v := range append(gpu.Specialized(&k), direct) {
		lowered, err := v.Build()
		require.NoError(t, err)
		require.LessOrEqual(t, lowered.Workspace, int64(convWorkspace))
		spoil := driver.Step{Kind: driver.StepSet, Args: []driver.Arg{jit.Operand(k.Kind.Output()), jit.Constant(poison), jit.Constant(out.Bytes())}}
		s.queue(slots, slices.Concat([]driver.Step{spoil}, lowered.Steps, judge.Steps)...)
		s.copy(pinned, call.Ptr[op.Index], index.Bytes())
		s.wait()
		for sample := range slices.Chunk((&fixture{data: host}).read(region{Desc: index}), 4) {
			require.InEpsilon(t, sample[2], sample[1], 2*op.Roundoff(out.DType)+1e-4, "%s, element %.0f", v.Name, sample[0])
		}
	}
}

func TestLargeCaseF3ThinKernels(t *testing.T) {
	for _, k := range append(f3Passes(op.ChannelsFirst, 248, 248, 140), f3Passes(op.ChannelsFirst, 250, 250, 150)[3:6]...) {
		subtest.Run(t, convName(&k), func(t *testing.T) { judgeLarge(t, k) })
	}
}

func TestLargeConvPast2To31Elements(t *testing.T) {
	for _, kind := range convKinds {
		k := convShape{op.BFloat16, op.ChannelsFirst, []int{2, 16, 1<<26 + 1000}, []int{2, 16, 3}, 1, 1}.key(kind)
		subtest.Run(t, passNames[kind], func(t *testing.T) { judgeLarge(t, k) })
	}
}

// In channels-last, such layers get the kernels for tensor cores.
func TestLargeChannelsLastConvPast2To31Elements(t *testing.T) {
	layer := func(channels, taps, stride int) convShape {
		return convShape{op.BFloat16, op.ChannelsLast, []int{2, channels, 8200, 8200}, []int{16, channels, taps, taps}, stride, (taps - 1) / 2}
	}
	for _, k := range []op.Key{
		layer(16, 3, 1).key(op.ConvForward), layer(16, 3, 1).key(op.ConvWeight), layer(16, 1, 1).key(op.ConvData),
		layer(1, 3, 1).key(op.ConvForward), layer(1, 3, 1).key(op.ConvWeight), layer(16, 2, 2).key(op.ConvData),
	} {
		subtest.Run(t, convName(&k), func(t *testing.T) { judgeLarge(t, k) })
	}
}

func TestLargeBatchOfAStem(t *testing.T) {
	stem := imageConv(128, 3, 224, 64, 7, 2)
	judgeLarge(t, withBias(stem.key(op.ConvForward), false))
	stem.dtype = op.BFloat16 // the sums are too large for float16
	judgeLarge(t, stem.key(op.ConvWeight))
}

func TestLargeBatchOfPointwiseLayers(t *testing.T) {
	for _, k := range pointwiseLayers(127, 1) {
		if !k.Has(op.Accumulate) { // judgeLarge poisons the output
			subtest.Run(t, convName(&k), func(t *testing.T) { judgeLarge(t, k) })
		}
	}
}
