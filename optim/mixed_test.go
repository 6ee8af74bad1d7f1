package optim_test

import (
	"cmp"
	"math"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/autograd"
	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/optim"
	"github.com/safednn/safednn/tensor"
)

func TestS10SmallTermsAddUpInAFloat32Gradient(t *testing.T) {
	t.Parallel()
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		l, err := nn.NewLinear(s, 1, 3, nn.DType(tensor.BFloat16))
		require.NoError(t, err)
		o, err := optim.NewSGD(s, l, optim.LearningRate(1), optim.Float32Gradients(true))
		require.NoError(t, err)
		x, dy := tensor.Full(s, tensor.BFloat16, 1, 1, 1), tensor.Full(s, tensor.BFloat16, 0.1, 1, 3)
		for range 512 {
			sc := s.Scope()
			_, saved := l.Train(sc, x)
			require.NoError(t, cmp.Or(l.Backward(sc, saved, dy).Err(), sc.Close()))
		}
		const want = 51.25 // bfloat16's 0.1 is a thousandth too large
		assertAll(t, s, want, l.Weight.Grad())
		assertAll(t, s, want, l.Bias.Grad())
		assert.InEpsilon(t, want*math.Sqrt(6), values(t, s, o.ClipGradNorm(s, math.Sqrt(6)))[0], 1e-9)
		require.NoError(t, cmp.Or(tensor.Fill(s, l.Bias.Value(), 3), o.Step(s)))
		assertAll(t, s, 2, l.Bias.Value())
	})
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestEveryLayerAddsToFloat32Gradients(t *testing.T) {
	t.Parallel()
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		images := tensor.Contiguous(s, tensor.Randn(s, tensor.Float16, 1, 2, 4, 4, 4), tensor.ChannelsLast)
		for name, l := range map[string]nn.Layer{
			"conv": must(conv.NewConv2d(s, 4, 4, 3)), "transposed": must(conv.NewConvTranspose2d(s, 4, 2, 3)),
			"batch norm": must(batchnorm.New(s, 4)), "group norm": must(nn.NewGroupNorm(s, 2, 4)), "layer norm": must(nn.NewLayerNorm(s, []int{4})),
			"linear": must(nn.NewLinear(s, 4, 3)), "prelu": must(nn.NewPReLU(s, 4)), "embedding": must(nn.NewEmbedding(s, 5, 3)),
		} {
			x := images
			if name == "embedding" {
				x = tensor.FromSlice(s, []int64{4, 0, 4})
			}
			require.NoError(t, cmp.Or(nn.Cast(s, l, tensor.Float16), nn.SetLayout(s, l, tensor.ChannelsLast)))
			if name == "linear" || name == "embedding" {
				require.NoError(t, nn.SetLayout(s, l, tensor.ChannelsFirst))
			}
			pass := func() {
				y, saved := l.Train(s, x)
				require.NoError(t, l.Backward(s, saved, tensor.Randn(s, tensor.Float16, 2, y.Shape()...)).Err(), name)
			}
			pass()
			once := map[*tensor.Parameter][]float64{}
			for _, p := range must(nn.Parameters(l)) {
				if p.Trainable() {
					once[p.Parameter] = values(t, s, nn.Scale(s, p.Grad(), 2))
				}
			}
			must(optim.NewSGD(s, l, optim.Float32Gradients(true)))
			pass()
			for p, twice := range once {
				require.Equal(t, tensor.Float32, p.Grad().DType(), name)
				for i, v := range values(t, s, p.Grad()) {
					assert.InDelta(t, twice[i], v, 0x1p-9*math.Abs(v)+1e-4, name)
				}
			}
		}
	})
}

func TestClippingDoesNotHideAnInfiniteGradient(t *testing.T) {
	t.Parallel()
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		p := parameter(t, s, tensor.Float32, math.Inf(1))
		o := must(optim.NewSGD(s, p, optim.WeightDecay(1)))
		require.NoError(t, cmp.Or(o.ClipGradNorm(s, 1).Err(), o.Step(s)))
		assertRefused(t, s.Wait(t.Context()), cudnn.ErrWrongResult, "gradient has NaN")
		assertAll(t, s, 1, p.Value())
	})
}

func TestOnlyAnOverflowIsSkippedInSilence(t *testing.T) {
	t.Parallel()
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		large, late := parameter(t, s, tensor.Float16, 60000), parameter(t, s, tensor.Float32, math.NaN())
		o := must(optim.NewSGD(s, []any{large, late}, optim.LearningRate(8), optim.Group(late, optim.CheckFinite(false)),
			optim.LossScaling(optim.Scaling{Initial: 4, Interval: 1})))
		assertRefused(t, o.Step(s), cudnn.ErrArgument, "no loss was scaled")
		assert.Equal(t, []float64{240000}, values(t, s, o.ScaleLoss(s, tensor.Full(s, tensor.Float16, 60000))))

		require.NoError(t, o.Step(s))
		assert.Equal(t, []float64{2}, values(t, s, o.LossScale()), "the overflow in the last group comes first")
		require.NoError(t, cmp.Or(tensor.Fill(s, late.Grad(), 0), o.Step(s)))
		assertRefused(t, s.Wait(t.Context()), cudnn.ErrWrongResult, "would give the parameter -Inf")
		assert.Equal(t, []float64{2}, values(t, s, o.LossScale()), "a refused step does not count")

		require.NoError(t, cmp.Or(tensor.Fill(s, o.LossScale(), 0x1p-126), tensor.Fill(s, large.Grad(), math.NaN()), o.Step(s)))
		assertRefused(t, s.Wait(t.Context()), cudnn.ErrWrongResult, "gradient has NaN")
		assertAll(t, s, 1, large.Value())

		require.NoError(t, cmp.Or(tensor.Fill(s, o.LossScale(), 0x1p127), o.ZeroGrad(s), o.Step(s)))
		assert.Equal(t, []float64{0x1p127}, values(t, s, o.LossScale()), "it never becomes infinite")
	})
}

func TestTheAverageKeepsWhatAHalfTypeWouldLose(t *testing.T) {
	t.Parallel()
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		p, wide := parameter(t, s, tensor.BFloat16, 1), parameter(t, s, tensor.Float32, 0)
		o := must(optim.NewSGD(s, p, optim.LearningRate(0x1p-12), optim.Average(0.99)))
		require.NoError(t, cmp.Or(tensor.Fill(s, wide.Value(), 7), o.CopyAverage(t.Context(), s, wide)))
		assertAll(t, s, 1, wide.Value())
		want := 1 - 0x1p-12
		for step := range 20 {
			require.NoError(t, o.Step(s))
			want += 0.01 * (1 - float64(step+1)*0x1p-12 - want)
		}
		require.NoError(t, o.CopyAverage(t.Context(), s, wide))
		assertAll(t, s, want, wide.Value())

		assertRefused(t, o.CopyAverage(t.Context(), s, parameter(t, s, tensor.Float16, 0)), cudnn.ErrDType, "nn.Cast")
		assertRefused(t, o.CopyAverage(t.Context(), s, []any{wide}), cudnn.ErrArgument, "lacks the key")
		assertRefused(t, must(optim.NewSGD(s, p)).CopyAverage(t.Context(), s, wide), cudnn.ErrArgument, "keeps no average")
	})
}

func TestACheckpointWithNoScaleOrAverageLoads(t *testing.T) {
	t.Parallel()
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		_, plain := trained(t, s, 2)
		m, _ := trained(t, s, 0)
		o := must(optim.NewAdam(s, m, optim.Average(0.5), optim.LossScaling(optim.Scaling{Initial: 1})))
		require.NoError(t, cmp.Or(o.LossScale().Err(), o.Step(s)))
		must(o.Load(t.Context(), s, saved(t, s, plain, nil)))
		require.NoError(t, cmp.Or(o.Step(s), o.Step(s), o.CopyAverage(t.Context(), s, m)))
		assertAll(t, s, (0.625+0.5)/2, m.Gain.Value())

		_, err := plain.Load(t.Context(), s, saved(t, s, o, nil))
		assertRefused(t, err, cudnn.ErrArgument, "safednn/average/gain")
	})
}

func TestMistakesInScalingAndSchedules(t *testing.T) {
	t.Parallel()
	s := testdev.Open(t, "cpu")
	p := parameter(t, s, tensor.Float32, 1)
	for phrase, option := range map[string]optim.Option{
		"first scale is -1": optim.LossScaling(optim.Scaling{Initial: -1}), "backoff 2": optim.LossScaling(optim.Scaling{Backoff: 2}),
		"interval is -1": optim.LossScaling(optim.Scaling{Interval: -1}), "one scale": optim.Group(p, optim.LossScaling(optim.Scaling{})),
		"average is 2": optim.Average(2),
	} {
		_, err := optim.NewSGD(s, p, option)
		assertRefused(t, err, cudnn.ErrArgument, phrase)
	}
	o := must(optim.NewSGD(s, p))
	for phrase, schedule := range map[string]optim.Schedule{
		"empty": optim.Linear(0, 1, 5).Then(5, optim.Schedule{}), "steps is 0": optim.Cosine(1, 0, 0),
		"rate is -1": optim.StepDecay(-1, 0.5, 1), "growth is 0": optim.CosineRestarts(1, 0, 5, 0), "+Inf": optim.StepDecay(1, 1e300, 1),
	} {
		assertRefused(t, o.FollowSchedule(s, schedule, 3), cudnn.ErrArgument, phrase)
	}
	require.NoError(t, cmp.Or(o.FollowSchedule(s, optim.Linear(0, 1, 4), 1), o.Step(s)))
	assertAll(t, s, 0.75, p.Value())
}

func TestAScaledLossLeavesOnlyItselfAndHasAGradient(t *testing.T) {
	t.Parallel()
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		o := must(optim.NewSGD(s, parameter(t, s, tensor.Float32, 1), optim.LearningRate(1), optim.LossScaling(optim.Scaling{Initial: 4})))
		for _, dtype := range []tensor.DType{tensor.Float16, tensor.BFloat16, tensor.Float32, tensor.Float64} {
			loss := tensor.Full(s, dtype, 3)
			before := s.Device().Stats().Tensors
			scaled := o.ScaleLoss(s, loss)
			assert.Equal(t, before+1, s.Device().Stats().Tensors, dtype)
			assert.Equal(t, []float64{12}, values(t, s, scaled), dtype)

			tape := autograd.Train(s)
			tracked := tape.Track(loss)
			require.NoError(t, tape.Backward(o.ScaleLoss(tape, tracked)))
			grad := tape.Grad(tracked)
			assert.Equal(t, []float64{4}, values(t, s, grad), dtype)
			require.NoError(t, tape.Close())
			grad.Free()
			scaled.Free()
			assert.Equal(t, before, s.Device().Stats().Tensors, "%v: nothing is left for the collector, which would change the next count", dtype)
			loss.Free()
		}
		runtime.KeepAlive(o)
	})
}
