package compile_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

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

// unit is a residual block, as plain code.
type unit struct {
	Conv *conv.Layer
	Norm *batchnorm.Layer
}

func (u *unit) Forward(q cudnn.Queue, x T) T {
	return nn.SiLU(q, nn.Add(q, x, u.Norm.Forward(q, u.Conv.Forward(q, x))))
}

type units []*unit

func newUnits(t *testing.T, q cudnn.Queue, count int, seed uint64) (net units) {
	for range count {
		net = append(net, &unit{must(conv.NewConv2d(q, 8, 8, 3, conv.Same())), must(batchnorm.New2d(q, 8))})
	}
	for i, p := range must(nn.Parameters(net)) {
		if low := 0.5 - 0.75*float64(p.Value().Rank()/4); p.Value().DType().IsFloat() {
			require.NoError(t, tensor.FillUniform(q, p.Value(), low, low+0.5, 100*seed+uint64(i)))
		}
	}
	return net
}

func (net units) Forward(q cudnn.Queue, x T) T {
	for _, u := range net {
		x = u.Forward(q, x)
	}
	return x
}

func images(q cudnn.Queue, size int) T { return tensor.Randn(q, tensor.Float32, 1, 2, 8, size, size) }

// fusions returns the operators of each node, such as "conv2d+relu".
func fusions(t *testing.T, q cudnn.Queue, x T, body func(cudnn.Queue, T) T) (nodes []string) {
	t.Helper()
	f := must(compile.New(q.Device(), "f", body))
	defer func() { require.NoError(t, f.Close()) }()
	requireClose(t, q, body(q, x), f.Call(q, x), "the result")
	for _, n := range must(f.Explain(q, x)).Nodes {
		for i, call := range n.Calls {
			n.Calls[i], _, _ = strings.Cut(call, " ")
		}
		nodes = append(nodes, strings.Join(n.Calls, "+"))
	}
	return nodes
}

func TestWhatIsFused(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		q := s.Scope()
		u, x := newUnits(t, q, 1, 0)[0], tensor.Contiguous(q, images(q, 4), tensor.ChannelsLast)
		linear, gamma := must(nn.NewLinear(q, 8, 8)), u.Norm.Weight.Value()
		for want, body := range map[string]func(cudnn.Queue, T) T{
			"conv2d+batchnorm2d+add+silu": u.Forward,
			"sigmoid+tanh+mul+add":        func(q cudnn.Queue, x T) T { return nn.Add(q, x, nn.Mul(q, nn.Sigmoid(q, x), nn.Tanh(q, x))) },
			"conv2d+sigmoid+mul":          func(q cudnn.Queue, x T) T { h := u.Conv.Forward(q, x); return nn.Mul(q, h, nn.Sigmoid(q, h)) },
			"batchnorm2d+add+relu":        func(q cudnn.Queue, x T) T { return nn.ReLU(q, nn.Add(q, u.Norm.Forward(q, x), x)) },
			"tanh":                        func(q cudnn.Queue, x T) T { u.Forward(q, x); return nn.Tanh(q, x) },
			"mul":                         func(q cudnn.Queue, x T) T { return nn.Mul(q, x, nn.Tanh(q, gamma).Reshape(8, 1, 1)) },
			"conv2d+relu": func(q cudnn.Queue, x T) T {
				h := u.Conv.Forward(q, x)
				require.NoError(t, nn.ForwardTo(q, h, nn.ReLULayer(), h))
				return h
			},
			"linear+gelu linear+mul+add": func(q cudnn.Queue, x T) T {
				h := linear.Forward(q, nn.GELU(q, linear.Forward(q, x.Permute(0, 2, 3, 1))))
				return nn.Add(q, x, nn.Mul(q, h, gamma).Permute(0, 3, 1, 2))
			},
			"conv2d+silu+concat conv2d+batchnorm2d+relu+concat": func(q cudnn.Queue, x T) T {
				return nn.Concat(q, 1, nn.SiLU(q, u.Conv.Forward(q, x)), nn.ReLU(q, u.Norm.Forward(q, u.Conv.Forward(q, x))))
			},
			"conv2d+silu tanh+concat sigmoid": func(q cudnn.Queue, x T) T {
				h := nn.SiLU(q, u.Conv.Forward(q, x))
				return nn.Sigmoid(q, nn.Concat(q, 1, h.Slice(1, 0, 1), h.Slice(1, 1, 5), h.Slice(1, 5, 8), nn.Tanh(q, h.Slice(1, 5, 8))))
			},
			"avg_pool max_pool": func(q cudnn.Queue, x T) T {
				w := nn.Window{Kernel: []int{2}}
				return nn.Concat(q, 1, nn.AvgPool(q, x, w), nn.MaxPool(q, x, w))
			},
			"conv2d+batchnorm2d+add+silu conv2d+batchnorm2d+relu": func(q cudnn.Queue, x T) T {
				return nn.NewSequential(nn.Block(u), u.Conv, u.Norm, nn.ReLULayer()).Forward(q, x)
			},
		} {
			got := strings.Join(fusions(t, q, x, body), " ")
			assert.Equal(t, want, strings.ReplaceAll(got, "pool2d", "pool"))
		}
	})
}

func TestK13InputsMayHaveAnyStrides(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		q := s.Scope()
		l := must(conv.NewConv2d(q, 4, 4, 3))
		part := tensor.Contiguous(q, images(q, 5), tensor.ChannelsLast).Slice(1, 4, 8)
		y := must(compile.New(s.Device(), "f", l.Forward)).Call(q, part)
		requireClose(t, q, l.Forward(q, tensor.Clone(q, part)), y, "the result")
		assert.True(t, y.IsContiguous(tensor.ChannelsLast))
	})
}

func TestS9ACallSeesAllOldOrAllNewWeights(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		x := images(s, 4)
		var paths []string
		var answers [][]float64
		for seed := range uint64(2) {
			net := newUnits(t, s, 6, seed)
			paths = append(paths, filepath.Join(t.TempDir(), "weights.safetensors"))
			require.NoError(t, nn.Save(t.Context(), s, net, paths[seed]))
			answers = append(answers, values(t, s, must(compile.New(s.Device(), "alone", net.Forward)).Call(s, x)))
		}
		net := newUnits(t, s, 6, 0)
		f, pool := must(compile.New(s.Device(), "served", net.Forward)), must(s.Device().NewPool(3))
		var seen [2]atomic.Int64
		group, ctx := errgroup.WithContext(t.Context())
		enough := func() bool { return ctx.Err() != nil || min(seen[0].Load(), seen[1].Load()) >= 100 }
		for range 4 {
			group.Go(func() (err error) {
				for err == nil && !enough() {
					err = pool.Do(t.Context(), func(sc *cudnn.Scope) error {
						y, err := tensor.ToSlice[float64](t.Context(), sc, f.Call(sc, x))
						i := slices.IndexFunc(answers, func(answer []float64) bool { return slices.Equal(answer, y) })
						if i < 0 {
							return errors.Join(err, errors.New("the answer is that of neither file"))
						}
						seen[i].Add(1)
						return nil
					})
				}
				return err
			})
		}
		for i := 0; !enough(); i++ {
			require.NoError(t, nn.Load(s, net, paths[i%2]))
			runtime.Gosched()
		}
		require.NoError(t, errors.Join(group.Wait(), pool.Close(), f.Close()))
	})
}

func TestAFunctionFollowsReplacedWeights(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		q := s.Scope()
		net, x := newUnits(t, q, 2, 0), images(q, 4)
		f := must(compile.New(s.Device(), "f", net.Forward))
		require.NoError(t, f.Call(q, x).Err())

		require.NoError(t, nn.Cast(q, net, tensor.Float64))
		require.ErrorIs(t, f.Call(q, x).Err(), cudnn.ErrDType)
		x = tensor.Cast(q, x, tensor.Float64)
		requireClose(t, q, net.Forward(q, x), f.Call(q, x), "after Cast")

		require.NoError(t, net[0].Conv.Bias.Replace(net[0].Conv.Bias.Value().Slice(0, 0, 4)))
		require.ErrorIs(t, f.Call(q, x).Err(), cudnn.ErrShape)

		require.NoError(t, errors.Join(f.Close(), f.Close(), nn.Close(net), q.Close()))
		assert.Zero(t, s.Device().Stats().InUse)
		assert.ErrorIs(t, f.Call(s, images(s, 4)).Err(), cudnn.ErrClosed)
	})
}

func TestTheCacheIsBoundedAndShapesShareMemory(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		net, recorded := newUnits(t, s, 2, 0), 0
		f := must(compile.New(s.Device(), "f", func(q cudnn.Queue, x T) T { recorded++; return net.Forward(q, x) }, compile.CacheSize(3)))
		call := func(size int) int64 {
			q := s.Scope()
			for range 2 { // on a GPU the first call is not captured
				requireClose(t, q, net.Forward(q, images(q, size)), f.Call(q, images(q, size)), fmt.Sprint("size ", size))
				require.NoError(t, s.Device().WaitTuned(t.Context()))
			}
			require.NoError(t, q.Close())
			return s.Device().Stats().InUse
		}
		largest := call(9)
		for _, size := range []int{8, 7, 9, 8, 7} {
			assert.Equal(t, largest, call(size))
		}
		assert.Equal(t, 3, recorded)
		call(6)
		assert.Equal(t, largest, call(9))
		assert.Equal(t, 5, recorded)
		runtime.KeepAlive(f)
	})
}

func TestAnUncapturedFunctionHoldsOnlyWhatIsAlive(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		dev, x := s.Device(), images(s, 16)
		body := func(q cudnn.Queue, x T) T { return nn.Tanh(q, nn.Softmax(q, nn.Scale(q, x, 3), 1)) }
		want, f := body(s, x), must(compile.New(dev, "f", body, compile.Capture(false)))
		for range 3 {
			require.NoError(t, errors.Join(dev.WaitTuned(t.Context()), s.Wait(t.Context())))
			before, size, q := dev.Stats().InUse, int64(4*x.Len()), s.Scope()
			dev.ResetPeaks()
			y := f.Call(q, x)
			assert.Equal(t, before+size, dev.Stats().InUse, "the result, and no block")
			assert.LessOrEqual(t, dev.Stats().Peak, before+2*size)
			requireClose(t, q, want, y, "the result")
			require.NoError(t, q.Close())
		}
	})
}

func TestManyGoroutinesWithChangingShapesAndStreams(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		net := newUnits(t, s, 2, 0)
		f := must(compile.New(s.Device(), "f", net.Forward, compile.CacheSize(2)))
		var want [4][]float64
		for i := range want {
			q := s.Scope()
			want[i] = values(t, q, net.Forward(q, images(q, 2+i)))
			require.NoError(t, q.Close())
		}
		var group errgroup.Group
		for worker := range 8 {
			group.Go(func() (err error) {
				for i := worker; i < worker+12 && err == nil; i++ {
					stream, done := s, func() error { return nil }
					if i%3 == 0 {
						stream = must(s.Device().NewStream())
						done = stream.Close
					}
					q := stream.Scope()
					got, failure := tensor.ToSlice[float64](t.Context(), q, f.Call(q, images(q, 2+i%4)))
					assert.InDeltaSlice(t, want[i%4], got, 1e-4)
					err = errors.Join(failure, q.Close(), done())
				}
				return err
			})
		}
		require.NoError(t, errors.Join(group.Wait(), f.Close(), nn.Close(net)))
		assert.Zero(t, s.Device().Stats().Tensors)
	})
}

func TestAWholeTrainingStepCompiles(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		q := s.Scope()
		x := images(q, 4)
		trainer := func() func(cudnn.Queue, T) T {
			u := newUnits(t, q, 1, 0)[0]
			net := nn.NewSequential(u.Conv, u.Norm, nn.TanhLayer())
			sgd := must(optim.NewSGD(q, net, optim.LearningRate(0.1), optim.Momentum(0.9)))
			return func(q cudnn.Queue, x T) T {
				require.NoError(t, sgd.ZeroGrad(q))
				y, saved := net.Train(q, x)
				loss, dy := nn.MSE(q, y, x)
				require.NoError(t, errors.Join(net.BackwardInto(q, saved, dy, nil), sgd.Step(q)))
				return loss
			}
		}
		eager, f := trainer(), must(compile.New(s.Device(), "step", trainer()))
		for step := range 4 {
			requireClose(t, q, eager(q, x), f.Call(q, x), fmt.Sprint("step ", step))
		}
	})
}

func TestMistakesAreErrorsAtTheirLines(t *testing.T) {
	s := testdev.Open(t, "cpu")
	u, x := newUnits(t, s, 1, 0)[0], images(s, 4)
	_, saved := u.Conv.Train(s, x)
	var self *compile.Func
	for want, body := range map[string]func(cudnn.Queue, T) T{
		"has 4 channels":               func(q cudnn.Queue, x T) T { return u.Forward(q, x.Slice(1, 0, 4)) },
		"negative size":                func(q cudnn.Queue, x T) T { tensor.New(q, tensor.Float32, -1); return x },
		"a copy from Go memory":        func(q cudnn.Queue, _ T) T { return tensor.FromSlice(q, []float32{1}) },
		"waiting cannot be":            func(q cudnn.Queue, _ T) T { return tensor.Failed(q, q.Wait(context.Background())) },
		"nothing there has written":    func(q cudnn.Queue, _ T) T { return tensor.Empty(q, tensor.Float32, tensor.ChannelsFirst, 1) },
		"a result is nil":              func(cudnn.Queue, T) T { return nil },
		"was freed":                    func(q cudnn.Queue, x T) T { y := nn.ReLU(q, x); y.Free(); return y },
		"and has no values":            func(_ cudnn.Queue, x T) T { return nn.ReLU(s, x) },
		"inside the function that":     func(_ cudnn.Queue, x T) T { x.Address(); return x },
		"cannot call itself":           func(q cudnn.Queue, x T) T { return self.Call(q, x) },
		"the function that is calling": func(cudnn.Queue, T) T { return self.Call(s, x) },
		"run both passes inside it":    func(q cudnn.Queue, x T) T { return u.Conv.Backward(q, saved, x) },
		"that it then frees":           func(q cudnn.Queue, _ T) T { return nn.ReLU(q, tensor.WrapSlice(q, []float32{1})) },
		"shares memory with another":   func(q cudnn.Queue, in T) T { require.NoError(t, tensor.Fill(q, x, 0)); return in },
	} {
		self = must(compile.New(s.Device(), "f", body))
		var e *cudnn.Error
		require.ErrorAs(t, self.Call(s, x).Err(), &e, want)
		assert.ErrorContains(t, e, want)
		if want != "cannot call itself" {
			assert.Contains(t, e.Site, "compile_test.go:", want)
		}
		require.NoError(t, self.Close())
	}

	var escaped T
	f := must(compile.New(s.Device(), "leaky", func(q cudnn.Queue, x T) T { escaped = nn.ReLU(q, x); return x }))
	require.NoError(t, f.Call(s, x).Err())
	require.ErrorContains(t, nn.ReLU(s, escaped).Err(), `was made while function "leaky" was being recorded`)
	require.ErrorContains(t, f.Call(s, x, x).Err(), "takes one input")
	require.ErrorIs(t, f.Call(testdev.Open(t, "cpu"), x).Err(), cudnn.ErrPlacement)
	require.ErrorIs(t, f.Call(s, x.Slice(9, 0, 1)).Err(), cudnn.ErrArgument)
	require.ErrorIs(t, (*compile.Func)(nil).Call(s, x).Err(), cudnn.ErrArgument)
	_, err := compile.New(s.Device(), "f", u.Forward, compile.CacheSize(0))
	require.ErrorIs(t, err, cudnn.ErrArgument)
}

func TestAFrozenFunctionHoldsEachWeightOnce(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		net, twin := newUnits(t, s, 2, 0), newUnits(t, s, 2, 0)
		f := must(compile.New(s.Device(), "f", net.Forward, compile.FreeFoldedWeights(true), compile.CacheSize(1)))
		for _, size := range []int{4, 1, 5, 4} {
			q := s.Scope()
			requireClose(t, q, twin.Forward(q, images(q, size)), f.Call(q, images(q, size)), fmt.Sprint("size ", size))
			require.NoError(t, q.Close())
		}
		require.NoError(t, nn.Close(twin))
		assert.EqualValues(t, 2*3+1, s.Device().Stats().Tensors, "a weight, a bias and a count for each unit, and the block")
		x := images(s, 4)
		require.ErrorContains(t, net.Forward(s, x).Err(), "compile.FreeFoldedWeights")
		x.Free()
		require.NoError(t, errors.Join(f.Close(), nn.Close(net)))
		assert.Zero(t, s.Device().Stats().InUse)
	})
}

func TestS4AFoldThatOverflowsIsReportedUntilItFits(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		for _, freed := range []bool{false, true} {
			net, x := newUnits(t, s, 1, 0), tensor.Contiguous(s, tensor.Cast(s, images(s, 4), tensor.Float16), tensor.ChannelsLast)
			net[0].Conv.Name = "stem"
			require.NoError(t, nn.Cast(s, net, tensor.Float16))
			setWeights := func(value float64) {
				require.NoError(t, errors.Join(tensor.Fill(s, net[0].Conv.Weight.Value(), value), tensor.Fill(s, net[0].Norm.Weight.Value(), value)))
			}
			f, other := must(compile.New(s.Device(), "f", net.Forward, compile.FreeFoldedWeights(freed))), must(s.Device().NewStream())
			if !freed {
				values(t, s, f.Call(s, x))
			}
			setWeights(1e3)
			for _, q := range []*cudnn.Stream{s, s, other, s, other} {
				require.NoError(t, f.Call(q, x).Err())
				require.ErrorContains(t, q.Wait(t.Context()), `fold "stem": its weight or bias does not fit float16`)
			}
			if !freed {
				setWeights(0.5)
				values(t, s, f.Call(s, x))
				values(t, other, f.Call(other, x))
			}
		}
	})
}

func TestCallRunsNothingIfThereAreSeveralResults(t *testing.T) {
	s := testdev.Open(t, "cpu")
	x := tensor.New(s, tensor.Float32, 1)
	f := must(compile.NewMany(s.Device(), "f", func(q cudnn.Queue, in []T) ([]T, error) { return []T{in[0], in[0]}, tensor.Fill(q, in[0], 1) }))
	require.ErrorContains(t, f.Call(s, x).Err(), "use CallMany")
	assert.Equal(t, []float64{0}, values(t, s, x))
}

func TestAWriteToACopyOfAStridedInputLeavesTheInputAlone(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		q := s.Scope()
		body := func(q cudnn.Queue, x T) T {
			y := tensor.Contiguous(q, x, tensor.ChannelsFirst)
			require.NoError(t, tensor.Fill(q, y.Slice(0, 0, 1), 9))
			return y
		}
		f := must(compile.New(s.Device(), "f", body))
		for _, view := range []func(T) T{
			func(x T) T { return x },
			func(x T) T { return x.Slice(1, 0, 2) },
			func(x T) T { return x.Slice(0, 0, 1).Expand(2, 3) },
		} {
			outer := must(compile.New(s.Device(), "outer", func(q cudnn.Queue, x T) T { return f.Call(q, view(x)) }))
			for name, call := range map[string]func(T) T{
				"alone":     func(x T) T { return f.Call(q, view(x)) },
				"nested":    func(x T) T { return outer.Call(q, x) },
				"on a tape": func(x T) T { return f.Call(autograd.Infer(q), view(x)) },
			} {
				want, got := tensor.Randn(q, tensor.Float32, 1, 2, 3), tensor.Randn(q, tensor.Float32, 1, 2, 3)
				assert.Equal(t, values(t, q, body(q, view(want))), values(t, q, call(got)), name)
				assert.Equal(t, values(t, q, want), values(t, q, got), name)
			}
		}
	})
}

func TestAFunctionThatCallsItselfOnAStridedInputIsRefused(t *testing.T) {
	s := testdev.Open(t, "cpu")
	var f *compile.Func
	f = must(compile.New(s.Device(), "f", func(q cudnn.Queue, x T) T { return f.Call(q, x.Slice(1, 0, 1).Expand(2, 2)) }))
	require.ErrorContains(t, f.Call(s, tensor.New(s, tensor.Float32, 2, 2)).Err(), "cannot call itself")
}
