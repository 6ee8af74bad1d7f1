package autograd_test

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/autograd"
	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/compile"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/testing/fake"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// residualNet has each neighbour with which a compiled batch norm shares its work.
type residualNet struct {
	Convs []*conv.Layer
	Norms []*batchnorm.Layer

	meddle func(q cudnn.Queue, x T) // if set, it changes each norm's input
}

func newResidualNet(q cudnn.Queue) *residualNet {
	net := new(residualNet)
	for i, l := range [][3]int{{8, 16, 3}, {16, 32, 1}, {16, 32, 3}, {32, 8, 1}, {8, 32, 1}, {32, 8, 1}} { // channels, filters and taps
		c := must(conv.NewConv2d(q, l[0], l[1], l[2], conv.Padding(l[2]/2), conv.DType(tensor.Float16), conv.Layout(tensor.ChannelsLast), conv.Bias(false)))
		norm := must(batchnorm.New2d(q, l[1], batchnorm.DType(tensor.Float16)))
		for j, p := range []*tensor.Parameter{c.Weight, norm.Weight, norm.Bias} {
			must(0, tensor.FillUniform(q, p.Value(), -1, 1, uint64(3*i+j)))
		}
		net.Convs, net.Norms = append(net.Convs, c), append(net.Norms, norm)
	}
	return net
}

func (net *residualNet) step(q cudnn.Queue, in []T) ([]T, error) {
	tape := autograd.Train(q)
	unit := func(i int, x T) T {
		x = net.Convs[i].Forward(tape, x)
		if net.meddle != nil {
			net.meddle(tape, x)
		}
		return net.Norms[i].Forward(tape, x)
	}
	x := nn.MaxPool(tape, nn.ReLU(tape, unit(0, in[0])), nn.Window{Kernel: []int{3}, Stride: []int{2}, Padding: []int{1}})
	x = nn.ReLU(tape, nn.Add(tape, unit(1, x), unit(2, x)))
	x = nn.ReLU(tape, nn.Add(tape, unit(4, nn.ReLU(tape, unit(3, x))), x))
	loss, _ := nn.MSE(tape, unit(5, x), in[1])
	return []T{loss}, tape.Backward(loss)
}

// residualBatch returns images and their targets.
func residualBatch(q cudnn.Queue) []T {
	images := func(size int) T { return tensor.Randn(q, tensor.Float16, 1, 4, size, size, 8).Permute(0, 3, 1, 2) }
	return []T{images(13), images(7)}
}

// trainOnce returns the loss, and each gradient and running statistic, of one step of a new network.
func trainOnce(t *testing.T, q cudnn.Queue, compiled bool, meddle func(cudnn.Queue, T)) (outcome [][]float64, err error) {
	t.Helper()
	net := newResidualNet(q)
	net.meddle = meddle
	step := net.step
	if compiled {
		f := must(compile.NewMany(q.Device(), "step", step))
		defer func() { assert.NoError(t, f.Close()) }()
		step = func(q cudnn.Queue, in []T) ([]T, error) { return f.CallMany(q, in...) }
	}
	results, err := step(q, residualBatch(q))
	if err != nil {
		return nil, err
	}
	for _, p := range must(nn.Parameters(net)) {
		if p.Trainable() {
			results = append(results, p.Grad())
		} else {
			results = append(results, p.Value())
		}
	}
	for _, r := range results {
		outcome = append(outcome, values(t, q, r))
	}
	return outcome, nil
}

func requireTheEagerStep(t *testing.T, q cudnn.Queue, meddle func(cudnn.Queue, T)) {
	t.Helper()
	want := must(trainOnce(t, testdev.Open(t, "cpu").Scope(), false, meddle))
	for i, got := range must(trainOnce(t, q, true, meddle)) {
		requireClose(t, want[i], got, 0.03, "result %d", i)
	}
}

func TestCompiledNormsGiveTheEagerStep(t *testing.T) {
	t.Parallel()
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		requireTheEagerStep(t, s.Scope(), nil)
		requireTheEagerStep(t, s.Scope(), func(q cudnn.Queue, x T) { require.NoError(t, tensor.Fill(q, x.Slice(0, 0, 1), 5)) })
	})
}

// A constant channel has no deviation at all, so its norm is exactly the bias, whichever reader computes that.
func TestCompiledNormsSurviveALargeMean(t *testing.T) {
	t.Parallel()
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		q := s.Scope()
		net := newResidualNet(q)
		first, second, narrowing := net.Norms[1], net.Norms[2], net.Convs[3]
		x := tensor.Empty(q, tensor.Float16, tensor.ChannelsLast, 2, 32, 8, 8)
		require.NoError(t, tensor.Fill(q, x, 30000))
		for name, forward := range map[string]func(cudnn.Queue, T) T{
			"a pooling": func(q cudnn.Queue, x T) T { return nn.MaxPool(q, first.Forward(q, x), nn.Window{Kernel: []int{2}}) },
			"a norm":    func(q cudnn.Queue, x T) T { return nn.Add(q, first.Forward(q, x), second.Forward(q, x)) },
			"a convolution": func(q cudnn.Queue, x T) T {
				return narrowing.Forward(q, nn.Add(q, first.Forward(q, x), second.Forward(q, x)))
			},
		} {
			step := func(q cudnn.Queue, x T) T {
				tape := autograd.Train(q)
				y := forward(tape, x)
				loss, _ := nn.MSE(tape, y, tensor.New(q, y.DType(), y.Shape()...))
				require.NoError(t, tape.Backward(loss))
				return y
			}
			f := must(compile.New(q.Device(), name, step))
			requireClose(t, values(t, q, step(q, x)), values(t, q, f.Call(q, x)), 0.003, name)
			require.NoError(t, f.Close())
		}
	})
}

func TestCompiledNormsCanBeProfiled(t *testing.T) {
	t.Parallel()
	q := testdev.Open(t, "cpu").Scope()
	f := must(compile.NewMany(q.Device(), "step", newResidualNet(q).step))
	assert.Positive(t, must(f.Profile(t.Context(), q, residualBatch(q)...)).Time)
	require.NoError(t, f.Close())
}

func openFake(t *testing.T, g *fake.GPU, opts ...cudnn.Option) cudnn.Queue {
	t.Helper()
	d := must(g.OpenPublic("", append(opts, cudnn.CacheDir(""))...))
	t.Cleanup(func() { assert.NoError(t, d.Close()) })
	return must(d.NewStream()).Scope()
}

// A data gradient that finishes a norm writes over its own input, so after a failure no other plan can repeat it.
func TestAFailedEngineNeverGivesAWrongGradient(t *testing.T) {
	t.Parallel()
	gradient := func(failing int32) ([]float64, error) {
		var runs atomic.Int32
		fail := func(o *op.Op) errs.Status {
			if o.Kind == op.ConvData && o.Operands[op.Y].Shape[1] == 32 && runs.Add(1) == failing {
				return errs.StatusExecutionFailed
			}
			return 0
		}
		q := openFake(t, fake.New(t, fake.Engine{Index: 1, Fail: fail}, fake.Engine{Index: 2}), cudnn.Tuning(cudnn.HeuristicsOnly))
		net := newResidualNet(q)
		f := must(compile.NewMany(q.Device(), "step", func(q cudnn.Queue, in []T) ([]T, error) {
			tape := autograd.Train(q)
			x := nn.ReLU(tape, net.Norms[4].Forward(tape, net.Convs[4].Forward(tape, net.Convs[3].Forward(tape, in[0]))))
			loss, _ := nn.MSE(tape, net.Convs[5].Forward(tape, x), in[1])
			return []T{loss}, tape.Backward(loss)
		}))
		defer func() { require.NoError(t, f.Close()) }()
		images := func(channels int) T { return tensor.Randn(q, tensor.Float16, 1, 4, 7, 7, channels).Permute(0, 3, 1, 2) }
		if _, err := f.CallMany(q, images(32), images(8)); err != nil {
			return nil, err
		}
		return values(t, q, net.Convs[3].Weight.Grad()), nil
	}
	want, refusals := must(gradient(0)), 0
	for failing := range int32(4) {
		got, err := gradient(1 + failing)
		if err != nil {
			require.ErrorIs(t, err, errs.StatusExecutionFailed)
			refusals++
			continue
		}
		assert.Equal(t, want, got, "with run %d failing", 1+failing)
	}
	assert.Positive(t, refusals)
}

func TestEveryPlanOfAConvolutionGivesItsSums(t *testing.T) {
	t.Parallel()
	const limit = 8 << 10
	for name, engines := range map[string][]fake.Engine{
		"direct kernel": nil,
		"engine":        {{Index: 1}},
		"pieces":        {{Index: 1, Workspace: func(k *op.Key) int64 { return int64(k.Operands[op.Y].Shape[0]) * limit / 2 }}},
	} {
		g, seen := fake.New(t, engines...), new(sync.Map)
		g.Kernel = func(o *op.Op) {
			has := func(s op.Slot) bool { return o.Operands[s].Present() }
			for form, is := range map[string]bool{"sums": o.Kind == op.ConvForward && o.HasSums(), "gated sums": has(op.Factor),
				"signs with no residual": has(op.Signs) && has(op.Y) && o.Kind == op.BatchNorm && !has(op.Residual),
				"marks":                  o.Kind == op.Pool && has(op.Index), "deferred to a pooling": o.Kind == op.Pool && o.Has(op.Rectified),
				"finished": has(op.FinishedSigns), "finished gradient": o.Kind == op.ConvData && o.FinishesNorm()} {
				if is {
					seen.Store(form, true)
				}
			}
			fake.Execute(o)
		}
		q := openFake(t, g, cudnn.WorkspaceLimit(limit))
		requireTheEagerStep(t, q, nil)
		for _, form := range []string{"sums", "gated sums", "signs with no residual", "marks", "deferred to a pooling", "finished", "finished gradient"} {
			_, ok := seen.Load(form)
			assert.True(t, ok, "%s, %s", name, form)
		}
		assert.Contains(t, fmt.Sprint(q.Device().Plans()), name)
		assert.Zero(t, q.Device().Stats().EnginesRejected)
	}
}

func TestWrongSumsAreCaught(t *testing.T) {
	t.Parallel()
	for name, wrong := range map[string]func(o *op.Op){
		"a sum of channel": func(o *op.Op) {
			fake.Execute(o)
			out := &o.Operands[o.Kind.Output()]
			out.Shape[0]--
			o.Set(op.OnlySums, true)
			fake.Execute(o)
		},
		"sampled values are wrong": func(o *op.Op) {
			o.Operands[op.Signs], o.Operands[op.Factor] = op.Desc{}, op.Desc{}
			fake.Execute(o)
		},
	} {
		g := fake.New(t)
		g.Kernel = func(o *op.Op) {
			if o.Kind.IsConv() && o.HasSums() && !o.Has(op.Check) {
				wrong(o)
			} else {
				fake.Execute(o)
			}
		}
		_, err := trainOnce(t, openFake(t, g), true, nil)
		assert.Contains(t, fmt.Sprintf("%+v", err), name)
	}
}
