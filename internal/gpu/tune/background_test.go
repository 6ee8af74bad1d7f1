package tune_test

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/backend"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/testing/fake"
	"github.com/safednn/safednn/tensor"
)

// gate holds up the builds of an engine until it opens, which it does before the test's device closes.
type gate struct {
	waiting atomic.Int32
	opened  chan struct{}
	open    func()
}

// gated starts a device whose fastest engine, which only tuning tries, is behind a gate.
func gated(t *testing.T, opts ...backend.Option) (*rig, *gate) {
	g := &gate{opened: make(chan struct{})}
	g.open = sync.OnceFunc(func() { close(g.opened) })
	r := start(t, fake.New(t, misranked[0], fake.Engine{Index: 2, Micros: fast, Build: func() { g.waiting.Add(1); <-g.opened }}), opts...)
	t.Cleanup(g.open)
	return r, g
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, time.Minute, time.Millisecond)
}

// until returns a scope of the rig's stream that has a context.
func (r *rig) until(ctx context.Context) *cudnn.Scope {
	root, err := core.Resolve(r.Stream)
	require.NoError(r.t, err)
	return core.Public[cudnn.Scope](root.ChildWith(ctx))
}

func (r *rig) stall() (release func()) {
	require.NoError(r.t, tensor.Launch(r, tensor.Kernel{}, func(raw tensor.Raw) error { release = r.Stall(raw.Stream); return nil }))
	return release
}

func soon(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func TestCaseT1NoCallWaitsForTuning(t *testing.T) {
	r, g := gated(t)
	b := small.Bind(r)
	for range 40 {
		r.requireRight(b)
	}
	eventually(t, func() bool { return g.waiting.Load() > 0 })
	sized(1).Check(t, r)
	r.requireRight(b)
	assert.Equal(t, "engine 1 (k2=7)", r.plan().Name)
	require.ErrorIs(t, r.device.WaitTuned(soon(t)), context.DeadlineExceeded)

	g.open()
	require.NoError(t, r.device.WaitTuned(t.Context()))
	r.requireRight(b)
	assert.Equal(t, "engine 2 (k2=7)", r.plan().Name)
	assert.EqualValues(t, 2, r.stats().Tuned, "the shape that ran once too")
}

func TestCloseEndsTuningAndAWaitForIt(t *testing.T) {
	r, g := gated(t)
	small.Check(t, r)
	waited, closed := make(chan error), make(chan error)
	go func() { waited <- r.device.WaitTuned(t.Context()) }()
	eventually(t, func() bool { return g.waiting.Load() > 0 })
	go func() { closed <- r.device.Close() }()
	require.ErrorIs(t, <-waited, cudnn.ErrClosed)
	g.open()
	require.NoError(t, <-closed)
}

func TestTimedRunsWaitForTheCallersWork(t *testing.T) {
	var runs atomic.Int32
	r := start(t, fake.New(t, fake.Engine{Index: 1, Micros: 100, Run: func(o *op.Op) { runs.Add(1); fake.Execute(o) }}))
	small.Check(t, r)
	release, before, done := r.stall(), runs.Load(), make(chan error)
	go func() { done <- r.device.WaitTuned(t.Context()) }()
	time.Sleep(50 * time.Millisecond)
	assert.LessOrEqual(t, runs.Load(), before+1, "only a run that loads the kernels")
	sized(1).Check(t, fake.Stream(t, r.device)) // an idle stream is not held for long
	release()
	require.NoError(t, <-done)
	assert.Greater(t, runs.Load(), before+3)
}

func TestBackgroundTuningCostsNoCallerItsMemory(t *testing.T) {
	r := start(t, fake.New(t, fake.Engine{Index: 1, Micros: slow}, fake.Engine{Index: 2, Micros: fast, Workspace: needs(10 << 20)}))
	b := small.Bind(r)
	r.requireRight(b)
	r.Leave(16 << 20)
	for range 60 {
		require.NoError(t, b.Queue(r))
		large := tensor.Empty(r, tensor.Uint8, tensor.ChannelsFirst, 12<<20)
		require.NoError(t, large.Err())
		large.Free()
	}
	r.requireRight(b)
}

func TestACallerShortOfMemoryWaitsForNoBuild(t *testing.T) {
	r, g := gated(t)
	r.Special, r.Engines[1].Compiled = slow, true // so the engine at the gate is built after others have been timed
	b := small.Bind(r)
	for range 20 {
		r.requireRight(b)
	}
	eventually(t, func() bool { return g.waiting.Load() > 0 })
	r.Leave(16 << 20)
	var refused atomic.Bool
	go func() { refused.Store(tensor.Empty(r, tensor.Uint8, tensor.ChannelsFirst, 64<<20).Err() != nil) }()
	eventually(t, refused.Load)
	g.open()
	eventually(t, func() bool { return r.stats().Tuned == 1 })
	r.requireRight(b)
	assert.Contains(t, r.plan().Name, "engine 2")
}

func TestACapturesShapesArePlannedTogether(t *testing.T) {
	r, g := gated(t)
	shapes := []fake.Conv{small, sized(1), sized(2), small}
	var bound []*fake.Bound
	for _, c := range shapes {
		bound = append(bound, c.Bind(r))
	}
	graph, err := r.Capture("net", func(sc *cudnn.Scope) error {
		for _, b := range bound {
			require.NoError(t, b.Queue(sc))
		}
		g.open() // so none of those has waited for its plan
		return nil
	})
	require.NoError(t, err)
	assert.EqualValues(t, 3, r.stats().Tuned)
	require.NoError(t, graph.Launch())
	for i, b := range bound {
		got, err := b.Read(r)
		require.NoError(t, err)
		assert.Equal(t, shapes[i].Want(t), got)
	}
}

func TestAShapeThatComesWhileAnotherIsBuiltIsBuiltBesideIt(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	r, g := gated(t)
	r.Engines[1].Takes = demands[0] // so that each shape has one build at the gate
	bound := []*fake.Bound{sized(1).Bind(r), sized(2).Bind(r), sized(3).Bind(r)}
	_, err := r.Capture("net", func(sc *cudnn.Scope) error {
		for i, b := range bound {
			require.NoError(t, b.Queue(sc))
			eventually(t, func() bool { return int(g.waiting.Load()) > i })
		}
		g.open()
		return nil
	})
	require.NoError(t, err)
	assert.EqualValues(t, 3, r.stats().Tuned)
}

func TestAShapeIsTimedWhileAnotherIsBuilt(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	r, g := gated(t)
	r.Engines[1].Takes = func(k *op.Key) bool { return demands[0](k) && k.Operands[op.X].Shape[0] == small.X[0] }
	held, free := small.Bind(r), sized(1).Bind(r)
	_, err := r.Capture("net", func(sc *cudnn.Scope) error {
		require.NoError(t, held.Queue(sc))
		eventually(t, func() bool { return g.waiting.Load() > 0 })
		require.NoError(t, free.Queue(sc))
		eventually(t, func() bool { return r.stats().Tuned == 1 })
		g.open()
		return nil
	})
	require.NoError(t, err)
	assert.EqualValues(t, 2, r.stats().Tuned)
}

func TestCaseT2ANewSizeTakesItsNeighboursEngine(t *testing.T) {
	engines := []fake.Engine{misranked[0], {Index: 2, Micros: fast, Run: func(o *op.Op) {
		if o.Operands[op.X].Shape[3] != 3+12 { // at which it writes nothing
			fake.Execute(o)
		}
	}}}
	r := start(t, fake.New(t, engines...))
	sized(10).Check(t, r)
	require.NoError(t, r.device.WaitTuned(t.Context()))
	for n, want := range map[int]string{11: "engine 2 (k2=7)", 12: "engine 1 (k2=7)", 100: "engine 1 (k2=7)"} {
		sized(n).Check(t, r)
		assert.Equal(t, want, r.plan().Name, n)
		assert.True(t, r.plan().Checked)
	}
	exact := sized(13)
	exact.Config.Deterministic = true
	exact.Check(t, r)
	assert.Equal(t, "engine 1 (k2=7)", r.plan().Name)
}

func TestCaseT3AContextEndsTheWaitForAPlan(t *testing.T) {
	opened := make(chan struct{})
	r := start(t, fake.New(t, fake.Engine{Index: 1, Build: func() { <-opened }}))
	b := small.Bind(r)
	require.ErrorIs(t, b.Queue(r.until(soon(t))), context.DeadlineExceeded)
	close(opened)
	r.requireRight(b)
	assert.EqualValues(t, 1, r.stats().Built)
}

func TestCaseT3AContextEndsTheWaitForAFullQueueOrATransfer(t *testing.T) {
	r := start(t, fake.New(t, misranked...))
	b := small.Bind(r)
	r.requireRight(b)
	release := r.stall()
	require.ErrorIs(t, tensor.FromSlice(r.until(soon(t)), make([]float32, 2<<20)).Err(), context.DeadlineExceeded)
	x := tensor.Empty(r, tensor.Float32, tensor.ChannelsFirst, 1)
	var err error
	for sc := r.until(soon(t)); err == nil; {
		err = tensor.Fill(sc, x, 1)
	}
	require.ErrorIs(t, err, context.DeadlineExceeded)
	release()
	r.requireRight(b)
}

// The fake fails a test in which a graph, a heuristic or a plan is made with a handle that another thread is building with.
func TestCaseM9EachPlanningThreadHasItsOwnHandle(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	var building, overlaps atomic.Int32
	build := func() {
		overlaps.Add(building.Add(1) - 1)
		time.Sleep(time.Millisecond)
		building.Add(-1)
	}
	var engines []fake.Engine
	for i := range int64(6) {
		engines = append(engines, fake.Engine{Index: i, Micros: fast, Build: build})
	}
	r := start(t, fake.New(t, engines...))
	var all sync.WaitGroup
	for n := range 4 {
		s := fake.Stream(t, r.device)
		all.Go(func() { sized(n).Check(t, s) })
	}
	all.Wait()
	require.NoError(t, r.device.WaitTuned(t.Context()))
	assert.EqualValues(t, 4, r.stats().Tuned)
	assert.Positive(t, overlaps.Load(), "or else nothing was tested")
}

func TestCaseT4A3DDepthwiseLayerStartsOnOurKernel(t *testing.T) {
	r := start(t, fake.New(t, misranked...))
	fake.Conv{X: []int{1, 4, 3, 3, 3}, W: []int{4, 1, 3, 3, 3}, Config: conv.Config{Groups: 4, Padding: []int{1}}}.Check(t, r)
	assert.Equal(t, "direct kernel", r.plan().Name)
	require.NoError(t, r.device.WaitTuned(t.Context()))
	assert.Equal(t, "engine 2 (k2=7)", r.plan().Name)
}

func TestALosingKernelIsUnloaded(t *testing.T) {
	modules := func(special float64) int {
		g := fake.New(t, misranked...)
		g.Special = special
		r := start(t, g, tuneAtOnce)
		// It is too large for the general kernel to be a candidate, whose code the fake's special one has.
		fake.Conv{X: []int{1, 64, 4200}, W: []int{64, 64, 1}}.Check(t, r)
		return r.Live()["*fake.module"]
	}
	assert.Equal(t, modules(fast/2)-1, modules(100*slow))
}

func TestAnEvictedShapeIsNotTuned(t *testing.T) {
	r, g := gated(t, cacheSize(4))
	for n := range 12 {
		b := sized(n).Bind(r)
		for range 16 {
			require.NoError(t, b.Queue(r))
		}
	}
	g.open()
	require.NoError(t, r.device.WaitTuned(t.Context()))
	assert.LessOrEqual(t, r.stats().Tuned, int64(1+4), "the one that had begun, and those in the cache")
}
