package kernels

import (
	"bytes"
	"embed"
	"encoding/binary"
	"flag"
	"fmt"
	"io/fs"
	"iter"
	"math/rand/v2"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/install"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/testing/subtest"
)

var (
	gpu        *Library       // with SAFEDNN_TEST_DEVICE=cuda:N
	offline    []*Library     // otherwise, with SAFEDNN_TEST_CUDA: each card, in two sizes
	compiler   *compilation   // of what those launch, after the tests
	gpuContext driver.Context // that of gpu
	floatList  = []op.DType{op.Float32, op.Float16, op.BFloat16, op.Float64}
)

var firstSeed = flag.Uint64("seed", 0, "draw other random cases and data")

// seeded returns one of many sequences, each of which -seed changes.
func seeded(test, sequence uint64) *rand.Rand {
	return rand.New(rand.NewPCG(test, sequence+*firstSeed<<8))
}

func TestMain(m *testing.M) {
	if err := runTests(m); err != nil {
		fmt.Fprintf(os.Stderr, "%+v\n", err)
		os.Exit(1)
	}
}

func runTests(m *testing.M) error {
	if name, ok := strings.CutPrefix(os.Getenv("SAFEDNN_TEST_DEVICE"), "cuda:"); ok {
		ordinal, err := strconv.Atoi(name)
		if err != nil {
			return err
		}
		ctx, err := install.Open(ordinal, 0)
		if err != nil {
			return err
		}
		gpu, gpuContext = New(ctx, ""), ctx
	} else if prefix := os.Getenv("SAFEDNN_TEST_CUDA"); prefix != "" {
		var err error
		if compiler, err = newCompilation(prefix); err != nil {
			return err
		}
		for _, c := range cards {
			offline = append(offline, c.library(fewMultiprocessors), compiler.watch(c))
		}
	}
	if m.Run() != 0 || compiler == nil {
		return nil
	}
	if err := compiler.finish(); err != nil || flag.Lookup("test.run").Value.String()+flag.Lookup("test.skip").Value.String() != "" {
		return err
	}
	for name, k := range everyKernel() {
		if !compiler.launched[name] {
			return fmt.Errorf("no test launches %s of %s", name, k.file)
		}
	}
	return nil
}

//go:embed */*.cu */*.cuh
var everySource embed.FS

// kernelSource is a kernel's file, and its text from after __global__.
type kernelSource struct{ file, text string }

// everyKernel yields the kernels of all families by name.
func everyKernel() iter.Seq2[string, kernelSource] {
	return func(yield func(string, kernelSource) bool) {
		files, _ := fs.Glob(everySource, "*/*.cu")
		for _, file := range files {
			source, _ := everySource.ReadFile(file)
			for _, text := range strings.Split(string(source), "__global__")[1:] {
				if !yield(regexp.MustCompile(`safednn_\w+`).FindString(text), kernelSource{file, text}) {
					return
				}
			}
		}
	}
}

// check runs a case as a parallel subtest. On a GPU its outputs must match the CPU's and come out the same twice,
// and nothing else may change. With only NVRTC it must lower for each card, and its launches join the [compilation].
func check(t *testing.T, name string, c testCase) {
	subtest.Run(t, name, func(t *testing.T) {
		t.Parallel()
		if c.lower == nil {
			c.lower = (*Library).Lower
		}
		c.key.Items = len(c.items)
		for _, l := range offline {
			_, err := c.lower(l, &c.key)
			require.NoError(t, err, l.Info.Name)
		}
		if offline != nil {
			return
		}
		s := newTestStream(t)
		lowered, err := c.lower(gpu, &c.key)
		require.NoError(t, err)
		want := newFixture(t, &c)
		got := s.execute(want, lowered)
		if !c.key.Kind.IsConv() {
			require.True(t, bytes.Equal(got.data, s.execute(want, lowered).data), "a second run gave other bits")
		}
		if c.verify != nil {
			c.verify(t, got)
			return
		}
		want.onCPU(&c.key)
		got.requireNear(want)
	})
}

// testStream is a stream on the GPU whose memory lasts until the end of the test.
type testStream struct {
	t      testing.TB
	stream driver.Stream
}

// newTestStream skips the test if there is no GPU.
func newTestStream(t testing.TB) *testStream {
	if gpu == nil {
		t.Skip("needs SAFEDNN_TEST_DEVICE=cuda:N, or SAFEDNN_TEST_CUDA to compile only")
	}
	stream, err := gpuContext.CreateStream()
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, gpuContext.DestroyStream(stream)) })
	return &testStream{t, stream}
}

func (s *testStream) alloc(bytes int) uintptr {
	address, err := gpuContext.Alloc(int64(bytes))
	require.NoError(s.t, err)
	s.t.Cleanup(func() { assert.NoError(s.t, gpuContext.Free(address)) })
	return address
}

func (s *testStream) pin(bytes int) ([]byte, uintptr) {
	memory, address, err := gpuContext.AllocHost(bytes)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { assert.NoError(s.t, gpuContext.FreeHost(memory)) })
	return memory, address
}

func (s *testStream) queue(slots []uint64, steps ...driver.Step) {
	require.NoError(s.t, gpuContext.Run(&driver.Submission{Stream: s.stream, Program: driver.NewProgram(steps...), Slots: slots}))
}

func (s *testStream) copy(to, from uintptr, bytes int) {
	s.queue([]uint64{0}, driver.Step{Kind: driver.StepCopy, Args: []driver.Arg{{Add: uint64(to)}, {Add: uint64(from)}, jit.Constant(bytes)}})
}

func (s *testStream) wait() {
	for {
		idle, err := gpuContext.Query(s.stream)
		require.NoError(s.t, err)
		if idle {
			return
		}
		time.Sleep(50 * time.Microsecond)
	}
}

// mirror is device memory beside as much pinned memory. Cases pass them on, as pinning costs more than most cases do.
type mirror struct {
	host           []byte
	pinned, device uintptr
}

var idleMirrors = make(chan mirror, 1024)

func (s *testStream) borrow(bytes int) (m mirror) {
	select {
	case m = <-idleMirrors:
	default:
	}
	if len(m.host) < bytes { // a smaller one stays allocated until the process ends
		size := max(jit.PowerOfTwo(bytes), 4<<20)
		var err error
		m.device, err = gpuContext.Alloc(int64(size))
		require.NoError(s.t, err)
		m.host, m.pinned, err = gpuContext.AllocHost(size)
		require.NoError(s.t, err)
	}
	return m
}

// execute runs a lowering on a copy of a fixture, and returns that copy.
func (s *testStream) execute(f *fixture, lowered jit.Lowered) *fixture {
	// On the device the flag, the workspace and its guard follow the fixture. On the host the report follows those.
	flag := jit.CeilDiv(len(f.data), guard) * guard
	workspace := flag + guard
	size := workspace + int(lowered.Workspace) + guard
	m := s.borrow(size + binary.Size(f.report))
	defer func() { idleMirrors <- m }()
	device, host, pinned := m.device, m.host, m.pinned
	copy(host, bytes.Repeat([]byte{poison}, size))
	copy(host, f.data)
	report := op.BadData{Tag: int64(jit.Bit(f.flagged) * (tag - 1))}
	binary.NativeEndian.PutUint32(host[flag:], uint32(jit.Bit(f.flagged)))
	_, err := binary.Encode(host[size:], binary.NativeEndian, report)
	require.NoError(s.t, err)

	slots := jit.Bind(nil, f.call(&f.key, device))
	slots[jit.SlotWorkspace], slots[jit.SlotFlag] = uint64(device)+uint64(workspace), uint64(device)+uint64(flag)
	slots[jit.SlotReport], slots[jit.SlotTag] = uint64(pinned)+uint64(size), tag
	s.copy(device, pinned, size)
	s.queue(slots, lowered.Steps...)
	s.copy(pinned, device, size)
	s.wait()

	got := f.clone()
	copy(got.data, host)
	_, err = binary.Decode(host[size:], binary.NativeEndian, &got.report)
	require.NoError(s.t, err)
	require.Equal(s.t, got.report.Tag != 0, binary.NativeEndian.Uint32(host[flag:]) != 0, "the flag and the report disagree")
	require.Equal(s.t, guard, bytes.Count(host[size-guard:size], []byte{poison}), "a kernel wrote past the workspace")
	return got
}
