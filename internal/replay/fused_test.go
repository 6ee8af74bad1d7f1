package replay

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/casefile"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/testing/fake"
	"github.com/safednn/safednn/internal/testing/testdev"
)

const scaleAndClamp = `"epilogue": [{"fn": "mul", "in": ["result", "extra0"], "dtype": "float32"}, {"fn": "clamp", "in": ["step0"], "s1": "-0.5", "s2": "+Inf"}],
	"operands": {"extra0": {"strides": [0, 1, 0, 0], "dtype": "float32"}}, "dtype": "float16", "residual": true}`

var fusedCases = []string{
	`{"op": "conv", "input": [2, 3, 8, 8], "weight": [4, 3, 3, 3], ` + scaleAndClamp,
	`{"op": "conv_transpose", "input": [2, 3, 4, 4], "weight": [3, 4, 2, 2], "stride": 2, ` + scaleAndClamp,
	`{"op": "conv", "input": [2, 3, 3, 3], "weight": [4, 3, 3, 3], ` + strings.Replace(scaleAndClamp, `"operands": {`, `"operands": {"y": {"strides": [9, 1, 1, 1]}, `, 1),
	`{"op": "batchnorm", "input": [2, 4, 5, 5], ` + scaleAndClamp,
}

func start(t *testing.T, q cudnn.Queue, text string, given *Values) *Call {
	c, err := Parse(strings.NewReader(text))
	require.NoError(t, err)
	call, err := New(q, c, given)
	require.NoError(t, err)
	return call
}

// run returns what a call read and what it wrote.
func run(t *testing.T, call *Call) (in, out *Values) {
	in, err := call.Fetch(t.Context(), call.Reads)
	require.NoError(t, errors.Join(err, call.Run()))
	out, err = call.Fetch(t.Context(), call.Writes)
	require.NoError(t, err)
	return in, out
}

func TestACaseRunsItsEpilogue(t *testing.T) {
	q := testdev.Open(t, testdev.Name())
	for _, text := range fusedCases {
		call := start(t, q, text, new(Values))
		in, got := run(t, call)
		want, err := call.Reference(t.Context(), testdev.Open(t, "cpu"), in, got)
		require.NoError(t, err)
		for _, d := range call.Compare(in, got, want) {
			assert.True(t, d.OK(), d)
		}

		bare := *call.Case
		bare.Epilogue, bare.Operands = nil, nil
		_, plain := run(t, start(t, q, bare.String(), in))
		for i, y := range plain[op.Y] {
			product := max(y*in[op.Extra][i], -0.5)
			require.InDelta(t, product, got[op.Y][i], 0.004*(1+max(product, -product)), "value %d of %s", i, text)
		}
	}
}

// withEpilogues returns a fake GPU on which change sees each of the module's kernels that has an epilogue, before it runs.
func withEpilogues(t *testing.T, change func(*op.Op)) *cudnn.Stream {
	g := fake.New(t)
	g.Kernel = func(o *op.Op) {
		if o.Epilogue.Present() {
			change(o)
		}
		fake.Execute(o)
	}
	return fake.Stream(t, g.Start())
}

func TestAWrongEpilogueIsAnErrorWhoseCaseHasIt(t *testing.T) {
	for _, text := range fusedCases {
		var first, second op.Key
		require.NoError(t, start(t, withEpilogues(t, func(o *op.Op) { first = o.Key }), text, new(Values)).Run())

		wrongAxis := func(o *op.Op) { o.Operands[op.Extra].Strides = [op.MaxRank]int{0: 1} }
		err := start(t, withEpilogues(t, wrongAxis), text, new(Values)).Run()
		require.ErrorIs(t, err, cudnn.ErrWrongResult)

		require.NoError(t, start(t, withEpilogues(t, func(o *op.Op) { second = o.Key }), fmt.Sprintf("%+v", err), new(Values)).Run())
		assert.True(t, first.Epilogue.Present())
		assert.Equal(t, first, second)
	}
}

func TestACaseRunsItsPrologueAndKeepsItsResult(t *testing.T) {
	const text = `{"op": "conv", "input": [2, 3, 4, 4], "weight": [4, 3, 1, 1], "prologue": ["scale", "shift", "relu"], "keep_result": true,
		"epilogue": [{"fn": "abs", "in": ["result"]}], "bias": false,
		"operands": {"x": {"strides": [128, 1, 32, 8]}, "scale": {"strides": [3, 1, 0, 0]}, "shift": {"strides": [0, 1, 0, 0]}}}`
	call := start(t, testdev.Open(t, testdev.Name()), text, new(Values))
	in, got := run(t, call)
	for i, y := range got[op.Y] {
		sum := 0.0
		for c := range 3 {
			at := (i/64*3+c)*16 + i%16
			sum += max(in[op.X][at]*in[op.Scale][at]+in[op.Shift][at], 0) * in[op.W][i/16%4*3+c]
		}
		require.InDeltaSlice(t, []float64{sum, max(sum, -sum)}, []float64{got[op.Own][i], y}, 0.02)
	}
	want, err := call.Reference(t.Context(), testdev.Open(t, "cpu"), in, got)
	require.NoError(t, err)
	for _, d := range call.Compare(in, got, want) {
		assert.True(t, d.OK(), d)
	}

	var first, second op.Key
	require.NoError(t, start(t, withEpilogues(t, func(o *op.Op) { first = o.Key }), text, new(Values)).Run())
	written := casefile.Of(&op.Op{Key: first}, "")
	require.NoError(t, start(t, withEpilogues(t, func(o *op.Op) { second = o.Key }), written, new(Values)).Run())
	assert.Equal(t, first, second)

	err = start(t, testdev.Open(t, "cpu"), strings.Replace(text, "[3, 1, 0, 0]", "[48, 16, 4, 1]", 1), new(Values)).Run()
	assert.ErrorContains(t, err, "repeat a dense vector")
}
