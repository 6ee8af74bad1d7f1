package main

import (
	"encoding/json"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/testing/testdev"

	"github.com/safednn/safednn/cudnn"
)

func TestResNetArithmeticIsThePublishedFigure(t *testing.T) {
	rows, err := (&options{rows: "resnet50-b1"}).selectRows()
	require.NoError(t, err)
	// torchvision documents 4.09 billion multiply-adds.
	assert.InEpsilon(t, 2*4.09e9, rates{"bytes": 1e30, "float16": 1e6}.floor(rows[0]), 0.002)
}

func TestOnlyRightAndComparableResultsCount(t *testing.T) {
	r := row{Name: "r", DType: "float32", Kind: "batchnorm", tolerance: 0.01, ours: []string{"a"}, peer: []string{"plain", "fast", "wrong"}}
	got := func(micros float64, y ...float32) result {
		return result{Micros: []float64{micros}, Samples: map[string][]float32{"y": y}, CuDNN: "9.19.0"}
	}
	conclude := func(ours result) *report {
		p := &report{
			out: new(strings.Builder), card: result{CuDNN: "9.19.0", Rates: rates{"bytes": 1e6, "float32": 1e6}}, ours: map[string]result{"r a": ours},
			peer: map[string]result{"r reference": got(0, 3, 4), "r plain": got(30, 3, 4), "r fast": got(20, 3, 4.01), "r wrong": got(1, 4, 3)},
		}
		p.row(r)
		return p
	}
	assert.Equal(t, []line{{Name: "r", Ours: 10, Peer: 20, Floor: 12}}, conclude(got(10, 3.01, 4)).lines)

	otherCuDNN := got(10, 3, 4)
	otherCuDNN.CuDNN = "9.14.0"
	for message, ours := range map[string]result{"WRONG": got(10, 3, 4.1), "+Inf": got(10, 3), "NOT COMPARABLE": otherCuDNN, "FAILED": {Error: "crash"}} {
		p := conclude(ours)
		assert.Empty(t, p.lines)
		assert.Equal(t, []string{"r"}, p.failed)
		assert.Contains(t, p.summaries[0], message)
	}
}

// In bfloat16 both sides' deep gradients are about 50% from the reference, and twice that is the distance of zeros.
func TestZeroedAndHalvedGradientsFail(t *testing.T) {
	rows, err := (&options{rows: "resnet50-train,training"}).selectRows()
	require.NoError(t, err)
	require.Len(t, rows, 3)
	gradient := func(scale, noise float64, seed uint64) result {
		truth, rounding, values := rand.New(rand.NewPCG(0, 0)), rand.New(rand.NewPCG(seed, 1)), make([]float32, samples)
		for i := range values {
			values[i] = float32(scale * (math.Sqrt(1-noise*noise)*truth.NormFloat64() + noise*rounding.NormFloat64()))
		}
		return result{Samples: map[string][]float32{"grad": values}}
	}
	for _, r := range rows {
		p := &report{peer: map[string]result{job{r, reference}.String(): gradient(1, 0, 1), job{r, r.peer[0]}.String(): gradient(1, 0.55, 2)}}
		passes := func(variant string, scale, noise float64) bool {
			_, ok := p.check(job{r, variant}, gradient(scale, noise, 3))
			return ok
		}
		timed, tight := r.ours[0], r.oursAside[len(r.oursAside)-1]
		assert.True(t, passes(timed, 1, 0.55), r.Name)
		assert.True(t, passes(tight, 1, 0.01), r.Name)
		for _, scale := range []float64{0, 0.5} {
			assert.False(t, passes(timed, scale, 0.55), "%s times %v", r.Name, scale)
			assert.False(t, passes(tight, scale, 0), "%s times %v", r.Name, scale)
		}
		assert.False(t, passes(tight, 0.95, 0), r.Name)
	}
}

func TestModelRowsGiveTheirPeaksAndGeometricMean(t *testing.T) {
	out := new(strings.Builder)
	p := &report{out: out, ours: map[string]result{}, peer: map[string]result{}}
	got := func(micros float64, mebibytes int64, y float32) result {
		return result{Micros: []float64{micros}, Allocated: mebibytes << 20, Samples: map[string][]float32{"y": {y}}}
	}
	for i, ours := range []result{got(50, 1, 1), got(12.5, 1, 1), got(1, 1, 2)} {
		r := modelRow("models", string(rune('a'+i)), "vae", nil)
		p.peer[job{r, reference}.String()] = got(0, 0, 1)
		p.peer[job{r, "eager first"}.String()] = got(300, 40, 1)
		p.peer[job{r, "folded eager last"}.String()] = got(400, 30, 1)
		p.peer[job{r, "compiled graph last"}.String()] = got(100, 2, 1)
		p.ours[job{r, "onnx eager last"}.String()] = got(60, 20, 1)
		p.ours[job{r, "onnx graph last"}.String()] = ours
		p.ours[job{r, lean}.String()] = got(2, 15, 1)
		p.row(r)
	}
	assert.EqualError(t, p.conclude(), "no sound result for model-c")
	assert.Equal(t, []line{{"model-a", 50, 100, 0, 20, 15, 30}, {"model-b", 12.5, 100, 0, 20, 15, 30}}, p.lines)
	assert.Regexp(t, `geometric mean +4.00x  over 2 of the 3`, out.String())
}

func TestAVariantThatTrainsIsComparedBeforeItsWeightsMove(t *testing.T) {
	rows, err := (&options{rows: "resnet50-b1", small: true}).selectRows()
	require.NoError(t, err)
	dev := testdev.Open(t, "cpu").Device()
	logits := func(window float64) []float32 {
		r := rows[0]
		r.Window, r.Rounds, r.Settle, r.Warmup = window, 1, 0, 1
		got, err := measure(dev, job{r, "tape head compiled eager last"})
		require.NoError(t, err)
		require.NotEmpty(t, got.Samples["y"])
		return got.Samples["y"]
	}
	assert.Equal(t, logits(0), logits(1e-6), "untimed, it takes only one step")
}

func TestRowsOnTheCPUAreFloat32AndEager(t *testing.T) {
	for _, r := range (&options{threads: 2}).allRows() {
		assert.Equal(t, "float32", r.DType, r.Name)
		assert.NotEmpty(t, r.peer, r.Name)
		assert.Equal(t, r.peer, without(r.peer, "graph", "compiled"), r.Name)
		assert.Equal(t, r.ours, without(r.ours, "graph"), r.Name)
	}
}

// shell is a worker that does as its variant says, and reports its process as the time.
func shell(t *testing.T) worker {
	if runtime.GOOS == "windows" {
		t.Skip("a worker inherits a pipe, as it cannot on Windows")
	}
	return worker{timeout: 2 * time.Second, command: []string{"sh", "-c", `while read -r job; do
		case $job in *'"crash"'*) exit 1;; *'"hang"'*) sleep 60;; *) echo "{\"micros\":[$$],\"samples\":{\"y\":[1]}}" >&3;; esac
	done`}}
}

func TestAJobThatFailsCostsOnlyItself(t *testing.T) {
	w := shell(t)
	defer w.stop()
	run := func(variant string) result { return w.run(t.Context(), job{Variant: variant}) }
	first := run("fine")
	require.Len(t, first.Micros, 1)
	assert.Equal(t, first.Micros, run("fine").Micros, "one process serves many jobs")
	assert.Contains(t, run("crash").Error, "exit status 1")
	assert.Contains(t, run("hang").Error, "no result within 2s")
	assert.Empty(t, run("fine").Error)
}

func TestARowThatFailsLosesNoOther(t *testing.T) {
	o := &options{skip: regexp.MustCompile("^$"), json: filepath.Join(t.TempDir(), "results.json")}
	c := &comparison{
		options: o, pytorch: shell(t), ours: shell(t), ourPlans: map[string][]cudnn.Plan{},
		report: &report{out: new(strings.Builder), ours: map[string]result{}, peer: map[string]result{}},
	}
	fine := []string{"fine"}
	c.runRows(t.Context(), []row{
		{Name: "a", ours: fine, peer: []string{"crash", "fine"}},
		{Name: "b", ours: []string{"crash"}, peer: fine},
		{Name: "crash", ours: fine, peer: fine},
		{Name: "c", ours: fine, peer: fine},
	})
	assert.EqualError(t, c.report.conclude(), "no sound result for b, crash")
	data, err := os.ReadFile(o.json)
	require.NoError(t, err)
	var lines []line
	require.NoError(t, json.Unmarshal(data, &lines))
	require.Len(t, lines, 2)
	assert.Equal(t, []string{"a", "c"}, []string{lines[0].Name, lines[1].Name})
}

func TestPrepareExportsWhatTheCacheLacksOnce(t *testing.T) {
	o := &options{
		rows: "model-convnext-b1,model-convnext-b32,model-vae,startup-efficientnet", cache: t.TempDir(),
		skip: regexp.MustCompile("convnext.*compiled"), maxAutotune: true,
	}
	rows, err := o.selectRows()
	require.NoError(t, err)
	vae := filepath.Join(o.models(), rows[2].Folder)
	require.NoError(t, os.MkdirAll(vae, 0o777))
	require.NoError(t, os.WriteFile(filepath.Join(vae, onnxFile), nil, 0o666))
	out := new(strings.Builder)
	require.NoError(t, o.prepare(t.Context(), out, shell(t), rows))
	done := regexp.MustCompile(` +\d+ s\n`).Split(out.String(), -1)
	require.Len(t, done, 6)
	assert.ElementsMatch(t, []string{
		"model-convnext-b1 export", "startup-efficientnet export", "model-vae compiled graph last prepare", "model-vae compiled frozen graph last prepare",
	}, done[:4])
	assert.Equal(t, "model-vae compiled graph last autotuned prepare", done[4], "it comes last, and alone")
}
