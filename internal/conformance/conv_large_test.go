package conformance

import (
	"fmt"
	"log/slog"
	"os"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/testing/subtest"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// openLarge opens the GPU with the library's defaults, and logs the engines that the checker rejects.
func openLarge(t testing.TB, opts ...cudnn.Option) *cudnn.Stream {
	t.Helper()
	logger := slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	defaults := []cudnn.Option{cudnn.TF32(true), cudnn.Tuning(cudnn.TuneRecurring), cudnn.Logger(logger)}
	return testdev.Open(t, largeGPU(t), append(defaults, opts...)...)
}

// assertPlansWithin logs what ran, and checks its workspace.
func assertPlansWithin(t testing.TB, q cudnn.Queue, limit int64) {
	t.Helper()
	require.NotEmpty(t, q.Device().Plans())
	for _, p := range q.Device().Plans() {
		t.Logf("%s: %s, %d MiB, checked %t", p.Operation, p.Name, p.Workspace>>20, p.Checked)
		assert.LessOrEqual(t, p.Workspace, limit, p.Operation)
	}
	t.Logf("%d engines rejected", q.Device().Stats().EnginesRejected)
}

const defaultWorkspace = 4 << 30

// convolveLarge runs a forward pass on random data into a poisoned output, and checks it.
func convolveLarge(t testing.TB, q cudnn.Queue, dtype tensor.DType, input, weight []int, cfg conv.Config) (run func() error) {
	t.Helper()
	shape, err := conv.OutputShape(input, weight, cfg)
	require.NoError(t, err)
	x, w, y := tensor.Randn(q, dtype, 1, input...), tensor.Randn(q, dtype, 2, weight...), poisoned(q, dtype, tensor.ChannelsFirst, shape...)
	run = func() error { return conv.Forward(q, y, x, w, cfg) }
	require.NoError(t, run())
	checkConvPositions(t, q, cfg, x, w, y, 256)
	return run
}

func TestLargeCaseF3ThinVolumes(t *testing.T) {
	for _, size := range [][]int{{248, 248, 140}, {250, 250, 150}} {
		subtest.Run(t, fmt.Sprint(size), func(t *testing.T) {
			t.Parallel()
			q := openLarge(t)
			trainThinVolumes(t, q, size...)
			assertPlansWithin(t, q, defaultWorkspace)
		})
	}
}

func TestLargeCaseF5HundredMillionRows(t *testing.T) {
	q := openLarge(t)
	trainLongBatch(t, q, tensor.Float32, 100_000_000, 1)
	assertPlansWithin(t, q, defaultWorkspace)
}

func TestLargeCaseC2BatchNormPast32Bits(t *testing.T) {
	q := openLarge(t)
	trainLongBatch(t, q, tensor.Float16, 70, 32, 100, 100, 100)
	assertPlansWithin(t, q, defaultWorkspace)
}

func TestLargeCaseC3DeepVolume(t *testing.T) {
	q := openLarge(t)
	convolveLarge(t, q, tensor.Float16, []int{1, 64, 362, 370, 251}, []int{32, 64, 3, 3, 3}, conv.Config{Padding: []int{1}})
	assertPlansWithin(t, q, defaultWorkspace)
}

func TestLargeCaseC4SilentlyWrongEngine(t *testing.T) {
	run := func(t *testing.T, limit int64, opts ...cudnn.Option) {
		q := openLarge(t, opts...)
		convolveLarge(t, q, tensor.BFloat16, []int{1, 16, 124, 1282, 722}, []int{16, 16, 1, 3, 3}, conv.Config{})
		assertPlansWithin(t, q, limit)
	}
	subtest.Run(t, "defaults", func(t *testing.T) { run(t, defaultWorkspace) })
	subtest.Run(t, "no limit", func(t *testing.T) {
		run(t, cudnn.NoLimit, cudnn.Tuning(cudnn.HeuristicsOnly), cudnn.WorkspaceLimit(cudnn.NoLimit))
	})
}

func TestLargeCaseC6TransposedPointwise(t *testing.T) {
	q := openLarge(t, cudnn.Deterministic(true))
	x := tensor.Randn(q, tensor.Float16, 1, 1024, 1, 1024, 1024)
	y := poisoned(q, tensor.Float16, tensor.ChannelsFirst, x.Shape()...)
	require.NoError(t, conv.Forward(q, y, x, tensor.Full(q, tensor.Float16, -2, 1, 1, 1, 1), conv.Config{Transposed: true}))
	assertFinite(t, q, y)
	difference := nn.Sub(q, y, nn.Scale(q, x, -2)) // doubling is exact
	assert.Equal(t, []float64{0}, fetch(t, q, nn.Sum(q, nn.Mul(q, difference, difference))).data)
	assertClose(t, q, fetch(t, q, x.Slice(0, 1023, 1024)).times(-2), y.Slice(0, 1023, 1024), "the last sample")
	assertPlansWithin(t, q, defaultWorkspace)
}

func stridedBatch(t testing.TB, q cudnn.Queue, batch int) (run func() error) {
	t.Helper()
	return convolveLarge(t, q, tensor.BFloat16, []int{batch, 128, 513, 513}, []int{128, 128, 3, 3}, conv.Config{Stride: []int{2}})
}

func TestLargeCaseC7BatchPast32Bits(t *testing.T) {
	q := openLarge(t)
	stridedBatch(t, q, 64)
	assertPlansWithin(t, q, defaultWorkspace)
}

// BenchmarkCaseC7 compares the first batch size past 2^31 elements with the one before. The ratio should be at most 1.2.
func BenchmarkCaseC7(b *testing.B) {
	q := openLarge(b)
	runs := []func() error{stridedBatch(b, q, 63), stridedBatch(b, q, 64)}
	timed := func(run func() error) float64 {
		start := time.Now()
		require.NoError(b, run())
		require.NoError(b, q.Wait(b.Context()))
		return time.Since(start).Seconds() * 1000
	}
	for range 20 { // until both are tuned
		timed(runs[0])
		timed(runs[1])
	}
	var before, after float64
	for b.Loop() {
		before, after = before+timed(runs[0]), after+timed(runs[1])
	}
	b.ReportMetric(before/float64(b.N), "ms/batch63")
	b.ReportMetric(after/float64(b.N), "ms/batch64")
	b.ReportMetric(after/before, "ratio")
	assertPlansWithin(b, q, defaultWorkspace)
}

func residentMiB(t testing.TB) int {
	t.Helper()
	text, err := os.ReadFile("/proc/self/statm")
	require.NoError(t, err)
	var size, pages int
	_, err = fmt.Sscan(string(text), &size, &pages)
	require.NoError(t, err)
	return pages * os.Getpagesize() >> 20
}

func TestLargeCaseC8FiveThousandShapes(t *testing.T) {
	const shapes, interval = 5000, 500
	s := openLarge(t, cudnn.PlanCacheSize(256))
	dev := s.Device()
	l, err := conv.NewConv2d(s, 16, 32, 3, conv.Padding(1))
	require.NoError(t, err)
	debug.FreeOSMemory() // what earlier tests left would hide any growth
	took := make([]time.Duration, shapes)
	median := func(times []time.Duration) time.Duration { return slices.Sorted(slices.Values(times))[len(times)/2] }
	for start := 0; start < shapes && !t.Failed(); start += interval {
		for i := start; i < start+interval; i++ {
			took[i] = firstCall(t, s, l, 16+i%100, 16+i/100, i%97 == 0)
		}
		t.Logf("%d shapes: median first call %v, resident %d MiB, %d plans", start+interval, median(took[start:][:interval]), residentMiB(t), dev.Stats().Plans)
		assert.LessOrEqual(t, dev.Stats().Plans, 256)
	}
	t.Logf("median first call %v", median(took))
	assert.GreaterOrEqual(t, dev.Stats().PlansEvicted, int64(shapes-256))
	assert.Zero(t, dev.Stats().PlansTuned)
}

// TestLargeCaseC9FullGPU has another user of the GPU take all its memory, which no limit of ours knows about.
func TestLargeCaseC9FullGPU(t *testing.T) {
	s, other := openLarge(t), testdev.Open(t, largeGPU(t))
	l, err := conv.NewConv2d(s, 64, 64, 3, conv.Padding(1))
	require.NoError(t, err)
	x, taken := tensor.Randn(s, tensor.Float32, 1, 16, 64, 256, 256), other.Scope()
	require.NoError(t, s.Wait(t.Context()))
	for size := 1 << 36; size >= 32<<20; {
		if tensor.Empty(taken, tensor.Uint8, tensor.ChannelsFirst, size).Err() != nil {
			size /= 2
		}
	}
	e := requireError(t, l.Forward(s, x).Err(), cudnn.ErrOutOfMemory, "256 MiB wanted", "on the device")
	assert.NotErrorIs(t, e, cudnn.ErrNotSupported)
	t.Log(e)

	require.NoError(t, taken.Close())
	require.NoError(t, other.Device().Trim())
	require.NoError(t, tensor.Empty(other, tensor.Uint8, tensor.ChannelsFirst, 1).Err()) // with no pools, only this frees it at once
	checkConvForward(t, s, l, x, l.Forward(s, x))
}
