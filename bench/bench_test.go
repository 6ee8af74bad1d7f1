package main

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestResNetArithmeticIsThePublishedFigure(t *testing.T) {
	rows, err := selectRows("resnet50-b1", false)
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
			out: new(strings.Builder), card: result{CuDNN: "9.19.0", Rates: rates{"bytes": 1e6}}, ours: map[string]result{"r a": ours},
			peer: map[string]result{"r reference": got(0, 3, 4), "r plain": got(30, 3, 4), "r fast": got(20, 3, 4.01), "r wrong": got(1, 4, 3)},
		}
		p.row(r)
		return p
	}
	assert.Equal(t, []line{{"r", 10, 20, 12}}, conclude(got(10, 3.01, 4)).lines)

	otherCuDNN := got(10, 3, 4)
	otherCuDNN.CuDNN = "9.14.0"
	for message, ours := range map[string]result{"WRONG": got(10, 3, 4.1), "+Inf": got(10, 3), "NOT COMPARABLE": otherCuDNN, "FAILED": {Error: "crash"}} {
		p := conclude(ours)
		assert.Empty(t, p.lines)
		assert.Equal(t, []string{"r"}, p.failed)
		assert.Contains(t, p.summaries[0], message)
	}
}

func TestAJobThatFailsCostsOnlyItself(t *testing.T) {
	script := `for variant in $(grep -o '"variant":"[a-z]*' | cut -d'"' -f4); do
		case $variant in crash) exit 1;; hang) sleep 60;; *) echo '{"micros":[1]}' >&3;; esac
	done`
	var errors []string
	jobs := []job{{Variant: "fine"}, {Variant: "crash"}, {Variant: "hang"}, {Variant: "fine"}}
	worker{command: []string{"sh", "-c", script}, timeout: 2 * time.Second}.run(t.Context(), jobs, func(_ job, r result) {
		errors = append(errors, r.Error)
	})
	require.Len(t, errors, 4)
	assert.Empty(t, errors[0]+errors[3])
	assert.Contains(t, errors[1], "exit status 1")
	assert.Contains(t, errors[2], "no result within 2s")
}
