package nn_test

import (
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

type T = *tensor.Tensor

// must returns the result of a call that cannot fail on the tests' arguments.
func must[V any](v V, err error) V {
	if err != nil {
		panic(err)
	}
	return v
}

func values(t *testing.T, q cudnn.Queue, x T) []float64 {
	t.Helper()
	data, err := tensor.ToSlice[float64](t.Context(), q, x)
	require.NoError(t, err)
	return data
}

// gate is a layer of a user's. It computes SiLU in two steps, or returns a tensor of its own.
type gate struct{ constant T }

func (g gate) Forward(q cudnn.Queue, x T) T {
	if g.constant != nil {
		return g.constant
	}
	return nn.Mul(q, x, nn.Sigmoid(q, x))
}

func (g gate) Train(q cudnn.Queue, x T) (T, tensor.Saved) {
	return g.Forward(q, x), tensor.Saved{Layer: x} // where no container can see it
}

func (g gate) Backward(q cudnn.Queue, saved tensor.Saved, dy T) T {
	if x, ok := saved.Layer.(T); ok && g.constant == nil {
		return nn.SiLUBackward(q, dy, x)
	}
	return nn.Scale(q, dy, 0)
}

// randomNetwork returns layers that keep the shape [2 4 3].
func randomNetwork(q cudnn.Queue, r *rand.Rand, depth int) nn.Layer {
	f64 := tensor.Float64
	switch pick := r.IntN(12 + 8*min(depth, 1)); {
	case depth > 2 || pick >= 16:
		s := nn.NewSequential()
		for range r.IntN(5) {
			s.Layers = append(s.Layers, randomNetwork(q, r, depth-1))
		}
		return s
	case pick >= 12:
		block := &nn.Residual{Body: randomNetwork(q, r, depth-1)}
		if r.IntN(2) == 0 {
			block.Shortcut = randomNetwork(q, r, depth-1)
		}
		block.Activation = []nn.Layer{nil, nn.ReLULayer(), nn.TanhLayer()}[r.IntN(3)]
		return nn.NewSequential(block)
	case pick < 3:
		return must(conv.NewConv1d(q, 4, 4, 3, conv.Same(), conv.DType(f64), []conv.Option{{}, {}, conv.ReLU()}[r.IntN(3)]))
	case pick < 6:
		return must(batchnorm.New(q, 4, batchnorm.DType(f64), []batchnorm.Option{{}, {}, batchnorm.ReLU(), batchnorm.TrackRunningStats(false)}[r.IntN(4)]))
	case pick < 8:
		return nn.ReLULayer()
	case pick < 9:
		return must(nn.NewLinear(q, 3, 3, nn.DType(f64)))
	}
	others := []nn.Layer{
		nn.LeakyReLULayer(0.1), nn.ScaleLayer(-2), nn.SiLULayer(), nn.SoftmaxLayer(1), new(nn.Op), gate{},
		gate{tensor.Randn(q, f64, 1, 2, 4, 3)},
	}
	return others[r.IntN(len(others))]
}

// naive runs each layer on its own, and frees nothing. back is nil in inference.
func naive(q cudnn.Queue, l nn.Layer, x T, training bool) (y T, back func(T) T) {
	switch l := l.(type) {
	case nil:
		return x, func(dy T) T { return dy }
	case *nn.Sequential:
		if len(l.Layers) == 0 {
			return naive(q, nil, x, training)
		}
		h, first := naive(q, l.Layers[0], x, training)
		y, rest := naive(q, nn.NewSequential(l.Layers[1:]...), h, training)
		return y, func(dy T) T { return first(rest(dy)) }
	case *nn.Residual:
		h, body := naive(q, l.Body, x, training)
		r, shortcut := naive(q, l.Shortcut, x, training)
		y, activation := naive(q, l.Activation, nn.Add(q, h, r), training)
		return y, func(dy T) T { dy = activation(dy); return nn.Add(q, body(dy), shortcut(dy)) }
	}
	if !training {
		return l.Forward(q, x), nil
	}
	y, saved := l.Train(q, x)
	return y, func(dy T) T { return l.Backward(q, saved, dy) }
}

// takeGradients returns the values of all gradients, and zeroes them.
func takeGradients(t *testing.T, q cudnn.Queue, model any) (all []float64) {
	t.Helper()
	for _, p := range must(nn.Parameters(model)) {
		if p.Trainable() {
			all = append(all, values(t, q, p.EnsureGrad(q))...)
			require.NoError(t, tensor.Fill(q, p.Grad(), 0))
		}
	}
	return all
}

func TestRandomNetworksMatchTheirLayersAlone(t *testing.T) {
	t.Parallel()
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		networks := uint64(300)
		if s.Device().String() != "cpu" {
			networks = 30 // the planning is the same on every device
		}
		for seed := range networks {
			q := s.Scope()
			net := nn.NewSequential(randomNetwork(q, rand.New(rand.NewPCG(seed, 0)), 3))
			for i, p := range must(nn.Parameters(net)) {
				if p.Value().DType().IsFloat() && p.Value().Rank() == 1 {
					require.NoError(t, tensor.FillUniform(q, p.Value(), 0.2, 1.2, uint64(i)))
				}
			}
			same := func(want []float64, got T, what string) {
				require.InDeltaSlice(t, want, values(t, q, got), 1e-8, "seed %d: %s", seed, what)
			}
			x, dy := tensor.Randn(q, tensor.Float64, 2*seed, 2, 4, 3), tensor.Randn(q, tensor.Float64, 2*seed+1, 2, 4, 3)
			xBefore, dyBefore := values(t, q, x), values(t, q, dy)
			want, _ := naive(q, net, x, false)
			same(values(t, q, want), net.Forward(q, x), "inference")

			want, back := naive(q, net, x, true)
			wantY, wantDX := values(t, q, want), back(dy)
			wantGrads := takeGradients(t, q, net)
			for _, form := range []string{"new", "added", "skipped"} {
				dx, tensors := tensor.Clone(q, x), s.Device().Stats().Tensors
				y, saved := net.Train(q, x)
				switch form {
				case "new":
					dx = net.Backward(q, saved, dy)
				case "added":
					require.NoError(t, net.BackwardInto(q, saved, dy, dx), seed)
				default:
					require.NoError(t, net.BackwardInto(q, saved, dy, nil), seed)
				}
				require.LessOrEqual(t, s.Device().Stats().Tensors-tensors, map[string]int64{"new": 1}[form]+1, "seed %d: only results are left", seed)
				same(wantY, y, "y")
				same(values(t, q, map[string]T{"new": wantDX, "added": nn.Add(q, wantDX, x), "skipped": x}[form]), dx, form+" dx")
				require.InDeltaSlice(t, wantGrads, takeGradients(t, q, net), 1e-8, "seed %d: %s", seed, form)
			}
			same(xBefore, x, "x")
			same(dyBefore, dy, "dy")
			require.NoError(t, errors.Join(q.Close(), net.Close()))
		}
		assert.Zero(t, s.Device().Stats().Tensors)
	})
}

func bottleneck(q cudnn.Queue) *nn.Residual {
	pair := func(in, out, kernel int) nn.Layer {
		return nn.NewSequential(must(conv.NewConv2d(q, in, out, kernel, conv.Same(), conv.Bias(false))), must(batchnorm.New2d(q, out)))
	}
	return &nn.Residual{
		Body:       nn.NewSequential(pair(16, 4, 1), nn.ReLULayer(), pair(4, 4, 3), nn.ReLULayer(), pair(4, 16, 1)),
		Activation: nn.ReLULayer(),
	}
}

func TestBottleneckRunsNoNeedlessOperation(t *testing.T) {
	t.Parallel()
	s := testdev.Open(t, "cpu")
	q, net := s.Scope(), nn.NewSequential(bottleneck(s), bottleneck(s))
	x := tensor.Randn(q, tensor.Float32, 1, 2, 16, 8, 8)
	count := func(f func() error) int64 {
		before := s.Device().Stats().Operations
		require.NoError(t, f())
		return s.Device().Stats().Operations - before
	}
	require.NoError(t, nn.Prefold(q, net))
	assert.EqualValues(t, 6, count(func() error { return net.Forward(q, x).Err() }), "one for each convolution")

	takeGradients(t, q, net) // makes them
	var y T
	var saved tensor.Saved
	assert.EqualValues(t, 12, count(func() error { y, saved = net.Train(q, x); return y.Err() }), "and one for each norm")
	assert.EqualValues(t, 17, count(func() error { return net.BackwardInto(q, saved, y, nil) }), "two for each convolution but the first")
	assert.ErrorIs(t, net.Backward(q, saved, y).Err(), cudnn.ErrClosed)
}

func TestForwardHoldsTwoIntermediatesAtMost(t *testing.T) {
	t.Parallel()
	s := testdev.Open(t, "cpu")
	net := nn.NewSequential()
	for range 5 {
		net.Layers = append(net.Layers, nn.NewSequential(must(conv.NewConv1d(s, 4, 4, 1)), must(batchnorm.New(s, 4)), nn.GELULayer(), must(nn.NewDropout(s, 0.5))))
	}
	require.NoError(t, nn.Prefold(s, net))
	x := tensor.New(s, tensor.Float32, 1, 4, 1024)
	before := s.Device().Stats().InUse
	s.Device().ResetPeaks()
	y := net.Forward(s, x)
	require.NoError(t, y.Err())
	assert.EqualValues(t, 2*4*x.Len(), s.Device().Stats().Peak-before)
	assert.EqualValues(t, 4*x.Len(), s.Device().Stats().InUse-before)
	x.Free()
	y.Free()
	require.NoError(t, net.Close())
	assert.Zero(t, s.Device().Stats().InUse)
}

func TestBackwardCanBeRetriedAfterABadGradient(t *testing.T) {
	t.Parallel()
	q := testdev.Open(t, "cpu").Scope()
	net := bottleneck(q)
	y, saved := net.Train(q, tensor.Randn(q, tensor.Float32, 1, 2, 16, 4, 4))
	require.ErrorIs(t, net.Backward(q, saved, y.Slice(0, 0, 1)).Err(), cudnn.ErrShape)
	require.ErrorIs(t, bottleneck(q).Backward(q, saved, y).Err(), cudnn.ErrArgument)
	require.ErrorIs(t, net.BackwardInto(q, saved, y, y), cudnn.ErrAliasing)
	require.NoError(t, net.Backward(q, saved, y).Err())
	require.NoError(t, q.Close())
}

func TestAnErrorDeepInANetworkHasTheCallersLine(t *testing.T) {
	q := testdev.Open(t, "cpu")
	var net nn.Layer = nn.NewSequential(must(conv.NewConv1d(q, 5, 4, 1)), must(batchnorm.New(q, 4)), nn.TanhLayer())
	for range 2 {
		net = nn.NewSequential(&nn.Residual{Body: net})
	}
	x := tensor.New(q, tensor.Float32, 2, 4, 3)
	trained, _ := net.Train(q, x)
	for _, y := range []T{net.Forward(q, x), trained} {
		var e *cudnn.Error
		require.ErrorAs(t, y.Err(), &e)
		assert.Contains(t, e.Site, "sequential_test.go:")
	}
}

func TestABackwardPassThatFailsLeavesNoGradient(t *testing.T) {
	s := testdev.Open(t, "cpu")
	closed, err := s.Device().NewStream()
	require.NoError(t, err)
	require.NoError(t, closed.Close())
	net, sc := nn.NewSequential(), s.Scope() // making the gradient is all of its pass
	y, saved := net.Train(sc, tensor.Randn(sc, tensor.Float32, 1, 2, 3))
	assert.ErrorIs(t, net.Backward(closed, saved, y).Err(), cudnn.ErrClosed)
	require.NoError(t, sc.Close())
	assert.Zero(t, s.Device().Stats().Tensors)
}
