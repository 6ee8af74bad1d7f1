package kernels

import (
	"bytes"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/cpu"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

const (
	poison = 0xff // NaN in every float type
	guard  = 256  // bytes of poison around every operand
	tag    = 77   // the op.BadData.Tag of every call
)

// testCase is an operation that [check] runs on the GPU and on the CPU.
type testCase struct {
	key     op.Key
	scalars [6]float64
	// same makes an operand the very view of another: {op.Y: op.X} works in place.
	same map[op.Slot]op.Slot
	// items are the lengths of a list operation's items, and uses says which of their arrays exist.
	items []int
	uses  struct{ master, first, second bool }
	// flagged starts with a standing report of bad data.
	flagged bool
	// prepare changes the data. Before it, floats are standard normal (RunningVar and InvStd are in [0.5, 1.5)),
	// integers are in [0, 100), and outputs that the operation does not read are poison.
	prepare func(*fixture)
	// lower replaces Library.Lower.
	lower func(*Library, *op.Key) (jit.Lowered, error)
	// verify replaces the comparison with the CPU. The fixture holds what the GPU left.
	verify func(*testing.T, *fixture)
}

// region is one array of a fixture.
type region struct {
	op.Desc
	start   int
	written bool
}

// fixture is all the memory of a case, in one block that is copied to the GPU as a whole.
type fixture struct {
	*testCase
	t       *testing.T
	rng     *rand.Rand
	data    []byte
	regions []region // the op.Slots operands, then six for each item
	report  op.BadData
}

func newFixture(t *testing.T, c *testCase) *fixture {
	f := &fixture{testCase: c, t: t, rng: seeded(uint64(crc32.ChecksumIEEE([]byte(t.Name()))), 1)}
	k := &c.key
	for s := range op.Slots {
		f.add(k.Operands[s], k.Writes(s))
	}
	for i, n := range c.items {
		array := func(t op.DType, n int, used bool) {
			d := op.Desc{}
			if used {
				d = op.Dense(t, op.ChannelsFirst, n)
			}
			if i%3 == 2 {
				d.Align = uint8(t.Size())
			}
			f.add(d, true)
		}
		array(k.ItemType, n, true)
		array(k.GradType(), n, true)
		array(op.Accumulator(k.ItemType), n, c.uses.master)
		array(op.Accumulator(k.ItemType), n, c.uses.first)
		array(op.Accumulator(k.ItemType), n, c.uses.second)
		array(op.Int64, 1, true)
	}
	for i, r := range f.regions {
		if s := op.Slot(i); r.Present() && (i >= int(op.Slots) || !r.written || readsOutput(k, s)) {
			f.fill(r, func(int) float64 { return f.random(r.DType, s == op.RunningVar || s == op.InvStd) })
		}
	}
	for s, other := range c.same {
		if f.regions[s].written {
			f.regions[s].start = f.regions[other].start
		} else {
			f.regions[other].start = f.regions[s].start
		}
	}
	if c.prepare != nil {
		c.prepare(f)
	}
	return f
}

// add places an array at exactly its alignment.
func (f *fixture) add(d op.Desc, written bool) {
	start := jit.CeilDiv(len(f.data), guard)*guard + guard + int(d.Align)
	if d.Present() {
		f.data = append(f.data, bytes.Repeat([]byte{poison}, start+d.Bytes()+guard-len(f.data))...)
	}
	f.regions = append(f.regions, region{d, start, written})
}

func readsOutput(k *op.Key, s op.Slot) bool {
	switch s {
	case op.RunningMean, op.RunningVar:
		return true
	case op.State:
		return k.Kind != op.SumSquares || k.Has(op.Accumulate)
	case op.DW:
		return k.Kind == op.Embedding || k.Has(op.AccumulateDW)
	case op.DBias:
		return k.Has(op.AccumulateDB)
	}
	return k.Has(op.Accumulate) && !k.Has(op.Check) && s != op.DResidual
}

func (f *fixture) random(t op.DType, positive bool) float64 {
	switch {
	case !t.IsFloat():
		return float64(f.rng.IntN(100))
	case positive:
		return 0.5 + f.rng.Float64()
	}
	return f.rng.NormFloat64()
}

// set gives an operand new values by logical index.
func (f *fixture) set(s op.Slot, value func(i int) float64) { f.fill(f.regions[s], value) }

// values returns an operand in logical order.
func (f *fixture) values(s op.Slot) []float64 { return f.read(f.regions[s]) }

func (f *fixture) fill(r region, value func(i int) float64) {
	for i, at := range r.offsets() {
		p, v := unsafe.Pointer(&f.data[at]), value(i)
		switch r.DType {
		case op.Float32:
			*(*float32)(p) = float32(v)
		case op.Float16:
			*(*uint16)(p) = op.ToFloat16(float32(v))
		case op.BFloat16:
			*(*uint16)(p) = op.ToBFloat16(float32(v))
		case op.Float64:
			*(*float64)(p) = v
		case op.Uint8, op.Bool:
			*(*uint8)(p) = uint8(v)
		case op.Int32:
			*(*int32)(p) = int32(v)
		case op.Int64:
			*(*int64)(p) = int64(v)
		}
	}
}

func (f *fixture) read(r region) []float64 {
	values := make([]float64, r.Len())
	for i, at := range r.offsets() {
		switch p := unsafe.Pointer(&f.data[at]); r.DType {
		case op.Float32:
			values[i] = float64(*(*float32)(p))
		case op.Float16:
			values[i] = float64(op.FromFloat16(*(*uint16)(p)))
		case op.BFloat16:
			values[i] = float64(op.FromBFloat16(*(*uint16)(p)))
		case op.Float64:
			values[i] = *(*float64)(p)
		case op.Uint8, op.Bool:
			values[i] = float64(*(*uint8)(p))
		case op.Int32:
			values[i] = float64(*(*int32)(p))
		case op.Int64:
			values[i] = float64(*(*int64)(p))
		}
	}
	return values
}

// offsets returns where each element lies in the fixture, in logical order.
func (r region) offsets() []int {
	offsets := []int{r.start}
	for axis, n := range r.Shape[:r.Rank] {
		next := make([]int, 0, len(offsets)*n)
		for _, at := range offsets {
			for i := range n {
				next = append(next, at+i*r.Strides[axis]*r.DType.Size())
			}
		}
		offsets = next
	}
	return offsets
}

// call returns the operation k on a copy of the fixture that starts at base.
func (f *fixture) call(k *op.Key, base uintptr) *op.Op {
	o := &op.Op{Key: *k, Args: op.Args{Scalars: f.scalars, Seed: 0x9e3779b97f4a7c15}}
	address := func(r region) uintptr {
		if !r.Present() {
			return 0
		}
		return base + uintptr(r.start)
	}
	for s := range op.Slots {
		if k.Operands[s].Present() {
			o.Ptr[s] = address(f.regions[s])
		}
	}
	for r := range slices.Chunk(f.regions[op.Slots:], 6) {
		o.List = append(o.List, op.Item{Value: address(r[0]), Grad: address(r[1]), Master: address(r[2]),
			First: address(r[3]), Second: address(r[4]), Step: address(r[5]), Len: r[0].Len()})
	}
	return o
}

// onCPU runs k, the case's key or another over the same operands, such as the forward pass of a gradient.
func (f *fixture) onCPU(k *op.Key) {
	if f.flagged {
		f.report.Tag = tag - 1
	}
	cpu.Execute(f.call(k, uintptr(unsafe.Pointer(unsafe.SliceData(f.data)))), &f.report, tag)
	runtime.KeepAlive(f.data)
}

func (f *fixture) clone() *fixture {
	g := *f
	g.data = slices.Clone(f.data)
	return &g
}

// requireNear compares the outputs within their tolerance, and every other byte exactly. It overwrites f's outputs.
func (f *fixture) requireNear(want *fixture) {
	for i, r := range f.regions {
		if !r.Present() || !r.written {
			continue
		}
		got, wanted := f.read(r), want.read(r)
		relative, absolute := tolerance(r.DType, wanted)
		for j, w := range wanted {
			near := math.Abs(got[j]-w) <= absolute+relative*math.Abs(w) && !math.IsInf(w, 0)
			if !near && got[j] != w && (!math.IsNaN(got[j]) || !math.IsNaN(w)) {
				f.t.Fatalf("operand %d %v, element %d: got %v, want %v", i, r.Dims(), j, got[j], w)
			}
		}
		for _, at := range r.offsets() {
			copy(f.data[at:at+r.DType.Size()], want.data[at:])
		}
	}
	for at := range f.data {
		if f.data[at] != want.data[at] {
			f.t.Fatalf("byte %d, which is in no output, changed; the operands are %+v", at, f.regions)
		}
	}
	require.Equal(f.t, want.report, f.report)
}

// tolerance allows a value one step of its own type, and the errors of the accumulator relative to the largest value.
func tolerance(t op.DType, want []float64) (relative, absolute float64) {
	if !t.IsFloat() {
		return 0, 0
	}
	largest := 0.0
	for _, w := range want {
		if !math.IsInf(w, 0) && !math.IsNaN(w) {
			largest = max(largest, math.Abs(w))
		}
	}
	absolute = 256 * op.Roundoff(op.Accumulator(t)) * largest
	if t == op.Float16 {
		absolute += 0x1p-24 // the spacing of its subnormal numbers
	}
	return 2 * op.Roundoff(t), absolute
}
