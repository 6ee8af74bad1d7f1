package compile_test

import (
	"context"
	"errors"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/autograd"
	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/compile"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/optim"
	"github.com/safednn/safednn/tensor"
)

func TestProfileGivesEachNodeATimeAndAFloor(t *testing.T) {
	s := testdev.Open(t, testdev.Name())
	net, x := newUnits(t, s, 1, 1), images(s, 12)
	f := must(compile.New(s.Device(), "f", func(q cudnn.Queue, x T) T { return nn.GlobalAvgPool(q, net.Forward(q, x)) }))
	defer func() { require.NoError(t, f.Close()) }()
	y := f.Call(s, x)
	before := s.Device().Stats()

	r, err := f.Profile(t.Context(), s, x)
	require.NoError(t, err)
	require.Len(t, r.Nodes, 2)
	convolution, pool := r.Nodes[0], r.Nodes[1]
	assert.Equal(t, float64(2*(2*8*12*12)*(8*3*3)), convolution.FLOPs)
	assert.Equal(t, int64(4*(2*8*12*12+2*8)), pool.Bytes)
	assert.InDelta(t, max(convolution.FLOPs/r.Rates[tensor.Float32], float64(convolution.Bytes)/r.Bandwidth), convolution.Floor.Seconds(), 1e-9)
	assert.InDelta(t, float64(pool.Bytes)/r.Bandwidth, pool.Floor.Seconds(), 1e-9)
	assert.Positive(t, min(convolution.Time, pool.Time))
	assert.Equal(t, []time.Duration{convolution.Time + pool.Time, convolution.Floor + pool.Floor}, []time.Duration{r.Time, r.Floor})
	assert.Regexp(t, `(?m)^0 +\d+\.\d +\d+\.\d +float32 \[2 8 12 12\] +conv2d`, r.String())
	assert.Regexp(t, `µs in all, and a floor of .* GB/s, .* TFLOP/s in float32$`, r.String())
	assert.NotContains(t, must(f.Explain(s, x)).String(), "µs")

	after := s.Device().Stats()
	assert.Equal(t, []int64{before.InUse, int64(before.Streams)}, []int64{after.InUse, int64(after.Streams)})
	assert.Equal(t, values(t, s, y), values(t, s, f.Call(s, x)))
}

func TestAMatrixProductHasFLOPs(t *testing.T) {
	s := testdev.Open(t, testdev.Name())
	b := tensor.New(s, tensor.Float32, 2, 5, 7)
	f := must(compile.New(s.Device(), "f", func(q cudnn.Queue, a T) T { return nn.MatMul(q, a, b) }))
	defer func() { require.NoError(t, f.Close()) }()
	assert.Equal(t, float64(2*2*3*5*7), must(f.Explain(s, tensor.New(s, tensor.Float32, 2, 3, 5))).Nodes[0].FLOPs)
}

func TestProfileChangesNothingOfTheCallers(t *testing.T) {
	s := testdev.Open(t, testdev.Name())
	total, table, launches := tensor.New(s, tensor.Float32, 2, 4), must(nn.NewEmbedding(s, 3, 4)), 0
	f := must(compile.NewMany(s.Device(), "f", func(q cudnn.Queue, in []T) ([]T, error) {
		rows := table.Forward(q, in[0]) // an index that is out of range would fail the profile
		require.NoError(t, nn.ArithmeticTo(q, in[1], nn.Plus, in[1], rows))
		require.NoError(t, tensor.Launch(q, tensor.Kernel{Name: "mine", Reads: []T{in[1]}}, func(tensor.Raw) error { launches++; return nil }))
		return nil, nn.ArithmeticTo(q, total, nn.Plus, total, in[1])
	}))
	defer func() { require.NoError(t, f.Close()) }()
	x := tensor.New(s, tensor.Float32, 2, 4)

	r, err := f.Profile(t.Context(), s, tensor.FromSlice(s, []int{2, 1}), x)
	require.NoError(t, err)
	var timed []bool
	for _, n := range r.Nodes {
		timed = append(timed, n.Time > 0)
	}
	assert.Equal(t, []bool{true, true, false, true}, timed, r)
	assert.Equal(t, 1, strings.Count(r.String(), "not run"))
	assert.Zero(t, launches)
	assert.Equal(t, make([]float64, 8), values(t, s, total))
	assert.Equal(t, make([]float64, 8), values(t, s, x))
}

func TestProfileOfATrainingStepTimesItsGradientsAndTrainsNothing(t *testing.T) {
	s := testdev.Open(t, testdev.Name())
	model := nn.NewSequential(must(conv.NewConv2d(s, 3, 8, 3)), must(batchnorm.New2d(s, 8)))
	sgd := must(optim.NewSGD(s, model, optim.LearningRate(1)))
	f := must(compile.NewMany(s.Device(), "step", func(q cudnn.Queue, in []T) ([]T, error) {
		tape := autograd.Train(q)
		loss, _ := nn.MSE(tape, model.Forward(tape, in[0]), in[1])
		return nil, errors.Join(sgd.ZeroGrad(q), tape.Backward(loss), tape.Close(), sgd.Step(q))
	}))
	defer func() { require.NoError(t, errors.Join(f.Close(), sgd.Close(), model.Close())) }()
	state := func() (all [][]float64) {
		for _, p := range must(nn.Parameters(model)) {
			all = append(all, values(t, s, p.Value()))
			if p.Grad() != nil {
				all = append(all, values(t, s, p.Grad()))
			}
		}
		return all
	}
	x, target := tensor.New(s, tensor.Float32, 2, 3, 6, 6), tensor.New(s, tensor.Float32, 2, 8, 4, 4)
	require.NoError(t, tensor.FillUniform(s, x, -1, 1, 1))
	must(f.CallMany(s, x, target))
	before := state()

	r := must(f.Profile(t.Context(), s, x, target))
	for _, n := range r.Nodes {
		if n.FLOPs > 0 || strings.Contains(strings.Join(n.Calls, ""), "batchnorm") {
			assert.Positive(t, n.Time, r)
		}
	}
	assert.Contains(t, r.String(), "not run")
	assert.Equal(t, before, state())
}

func TestProfileFailsCleanly(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for name, c := range map[string]struct {
		ctx    context.Context
		checks bool
		want   error
	}{
		"an ended context": {ended, false, context.Canceled},
		"no context":       {nil, false, cudnn.ErrArgument},
		"CheckNumerics":    {t.Context(), true, cudnn.ErrArgument},
	} {
		s := testdev.Open(t, testdev.Name(), cudnn.CheckNumerics(c.checks))
		f, x := must(compile.New(s.Device(), "f", nn.ReLU)), images(s, 4)
		before := s.Device().Stats().InUse
		r, err := f.Profile(c.ctx, s, x)
		assert.ErrorIs(t, err, c.want, name)
		assert.Nil(t, r, name)
		assert.Equal(t, before, s.Device().Stats().InUse, name)
		runtime.KeepAlive(x)
		require.NoError(t, f.Close())
	}
}
