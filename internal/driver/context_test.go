//go:build cgo && linux

package driver_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/gpu/install"
)

const source = `struct Params { unsigned char *bytes; long long add; };
extern "C" __global__ void bump(Params p) { p.bytes[blockIdx.x * blockDim.x + threadIdx.x] += p.add; }`

const size = 256

// rig is a stream with a kernel, device memory, and pinned memory whose last word is a marker.
type rig struct {
	driver.Context
	tb             testing.TB
	stream         driver.Stream
	bump           driver.Function
	host           []byte
	pinned, device uintptr
}

func newRig(tb testing.TB) *rig {
	var ordinal int
	if _, err := fmt.Sscanf(os.Getenv("SAFEDNN_TEST_DEVICE"), "cuda:%d", &ordinal); err != nil {
		tb.Skip("needs SAFEDNN_TEST_DEVICE=cuda:N")
	}
	c, err := install.Open(ordinal, 0)
	require.NoError(tb, err)
	r := &rig{Context: c, tb: tb}
	r.stream, err = c.CreateStream()
	require.NoError(tb, err)
	r.host, r.pinned, err = c.AllocHost(size + 4)
	require.NoError(tb, err)
	r.device, err = c.Alloc(size)
	require.NoError(tb, err)
	code, err := c.Compile("bump.cu", source, nil, nil)
	require.NoError(tb, err)
	module, err := c.LoadModule(code)
	require.NoError(tb, err)
	r.bump, err = c.Function(module, "bump", 64<<10)
	require.NoError(tb, err)
	tb.Cleanup(func() {
		r.wait()
		assert.NoError(tb, errors.Join(c.UnloadModule(module), c.Free(r.device), c.FreeHost(r.host), c.DestroyStream(r.stream), c.Close()))
	})
	return r
}

func constants(values ...uintptr) []driver.Arg {
	args := make([]driver.Arg, len(values))
	for i, v := range values {
		args[i].Add = uint64(v)
	}
	return args
}

func (r *rig) add(n uintptr) driver.Step {
	return driver.Step{Function: r.bump, Grid: [3]uint32{2, 1, 1}, Block: [3]uint32{size / 2, 1, 1}, Shared: 64 << 10,
		Args: []driver.Arg{{Slot: 1}, {Add: uint64(n)}}}
}

func (r *rig) download() driver.Step {
	return driver.Step{Kind: driver.StepCopy, Args: constants(r.pinned, r.device, size)}
}

func (r *rig) submission(steps ...driver.Step) *driver.Submission {
	return &driver.Submission{Stream: r.stream, Program: driver.NewProgram(steps...), Slots: []uint64{0, uint64(r.device)}}
}

func (r *rig) wait() {
	for {
		idle, err := r.Query(r.stream)
		require.NoError(r.tb, err)
		if idle {
			return
		}
		time.Sleep(100 * time.Microsecond)
	}
}

func (r *rig) marker() uint32 { return binary.NativeEndian.Uint32(r.host[size:]) }

func TestRunQueuesStepsInOrderAndThenTheMarker(t *testing.T) {
	r := newRig(t)
	want := make([]byte, size)
	for i := range want {
		r.host[i] = byte(rand.Uint32())
		want[i] = r.host[i] + 3
	}
	want[5], want[6] = 12, 12
	s := r.submission(
		driver.Step{Kind: driver.StepCopy, Args: constants(r.device, r.pinned, size)},
		driver.Step{Kind: driver.StepSet, Args: []driver.Arg{{Slot: 1, Add: 5}, {Add: 9}, {Add: 2}}},
		r.add(3), r.download())
	s.Marker, s.Value = r.pinned+size, 637
	require.NoError(t, r.Run(s))
	r.wait()
	assert.Equal(t, want, r.host[:size])
	assert.EqualValues(t, 637, r.marker())
	assert.Zero(t, testing.AllocsPerRun(20, func() { _ = r.Run(s) }))
}

func TestARefusedStepStillWritesTheMarker(t *testing.T) {
	r := newRig(t)
	wide, unbound := r.add(1), r.add(1)
	wide.Block[0], unbound.Args[0].Slot = 4096, 2
	for i, step := range []driver.Step{wide, unbound, {Kind: driver.StepCopy}} {
		s := r.submission(step)
		s.Marker, s.Value = r.pinned+size, uint32(i+1)
		err := r.Run(s)
		assert.ErrorIs(t, err, errs.ErrArgument)
		t.Log(err)
		r.wait()
		assert.Equal(t, s.Value, r.marker())
	}
}

func TestCapturesSurviveAllocationAndChainInOrder(t *testing.T) {
	r := newRig(t)
	var parts []driver.Graph
	for _, step := range []driver.Step{{Kind: driver.StepSet, Args: constants(r.device, 40, size)}, r.add(2), r.download()} {
		require.NoError(t, r.BeginCapture(r.stream))
		require.NoError(t, r.Run(r.submission(step)))
		address, err := r.Alloc(1 << 20)
		require.NoError(t, err)
		if r.Info().NoPools { // freeing then waits for the whole context, which no capture survives
			defer func() { assert.NoError(t, r.Free(address)) }()
		} else {
			require.NoError(t, r.Free(address))
		}
		part, err := r.EndCapture(r.stream)
		require.NoError(t, err)
		parts = append(parts, part)
	}
	chain, err := r.Branch(parts, [][]int{nil, {0}, {1}})
	require.NoError(t, err)
	names, err := r.KernelNames(chain)
	require.NoError(t, err)
	assert.Equal(t, []string{"bump"}, names)
	x, err := r.Instantiate(chain)
	require.NoError(t, err)
	for _, g := range append(parts, chain) {
		require.NoError(t, r.DestroyGraph(g))
	}
	clear(r.host)
	require.NoError(t, r.Run(r.submission(driver.Step{Kind: driver.StepGraph, Args: constants(uintptr(x))})))
	r.wait()
	assert.EqualValues(t, 42, r.host[size-1])
	assert.NoError(t, r.DestroyExecutable(x))
}

func TestInspectTellsKindsOfMemoryApart(t *testing.T) {
	r := newRig(t)
	device, err := r.Inspect(r.device + 8)
	require.NoError(t, err)
	assert.True(t, device.Device)
	assert.Equal(t, r.Info().Ordinal, device.Ordinal)
	assert.LessOrEqual(t, device.Start, r.device)
	assert.GreaterOrEqual(t, device.Start+uintptr(device.Size), r.device+size)
	pinned, err := r.Inspect(r.pinned)
	require.NoError(t, err)
	assert.False(t, pinned.Device)
	assert.NotZero(t, pinned.Size)
	unknown, err := r.Inspect(4096)
	require.NoError(t, err)
	assert.Zero(t, unknown)
}

func TestRunningOutOfMemoryLeavesTheContextWorking(t *testing.T) {
	r := newRig(t)
	_, err := r.Alloc(2 * r.Info().Memory)
	assert.ErrorIs(t, err, errs.ErrOutOfMemory)
	assert.NoError(t, r.Run(r.submission(r.add(1))))
}

func TestAnAdoptedContextOutlivesItsAdopter(t *testing.T) {
	r := newRig(t)
	adopter, err := install.Open(99, r.Info().Context)
	require.NoError(t, err)
	want := r.Info()
	want.Adopted = true
	assert.Equal(t, want, adopter.Info())
	owner, err := adopter.StreamContext(r.stream)
	require.NoError(t, err)
	assert.Equal(t, want.Context, owner)
	require.NoError(t, adopter.Close())
	assert.NoError(t, r.Bind(func() error { return r.Run(r.submission(r.add(1))) }))
}

func TestAHandleMovesBetweenStreams(t *testing.T) {
	r := newRig(t)
	handle, err := r.CreateHandle(0)
	require.NoError(t, err)
	assert.NoError(t, errors.Join(r.SetStream(handle, r.stream), r.DestroyHandle(handle)))
}

func TestARefusalByCuDNNCarriesItsStatus(t *testing.T) {
	r := newRig(t)
	plan, err := r.CreateDescriptor(driver.DescPlan)
	require.NoError(t, err)
	// The variant pack is sound, but there is no handle and the plan is empty.
	err = r.Run(r.submission(driver.Step{Kind: driver.StepEngine, Engine: plan, Args: constants(0, 'x', r.device, 'y', r.device)}))
	assert.ErrorContains(t, err, "cudnnBackendExecute returned CUDNN_STATUS_")
	t.Log(err)
	assert.NoError(t, r.DestroyDescriptor(plan))
}

func BenchmarkRun(b *testing.B) {
	r := newRig(b)
	marked := r.submission()
	marked.Marker = r.pinned + size
	for name, s := range map[string]*driver.Submission{"nothing": r.submission(), "marker": marked, "kernel": r.submission(r.add(1))} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if err := r.Run(s); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
