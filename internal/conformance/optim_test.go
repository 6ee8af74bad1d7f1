package conformance

import (
	"math"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/optim"
	"github.com/safednn/safednn/tensor"
)

type twoParameters struct{ A, B *tensor.Parameter }

// optimizerOf repeats OPTIMIZERS in training_fixtures.py.
func optimizerOf(q cudnn.Queue, name string, m twoParameters) (*optim.Optimizer, error) {
	rate, decay := optim.LearningRate(0.1), optim.WeightDecay(0.1)
	switch name {
	case "sgd":
		return optim.NewSGD(q, m)
	case "sgd momentum":
		return optim.NewSGD(q, m, rate, decay, optim.Momentum(0.9), optim.Dampening(0.25))
	case "sgd nesterov":
		return optim.NewSGD(q, m, rate, optim.Momentum(0.8), optim.Nesterov(true))
	case "sgd groups":
		return optim.NewSGD(q, m, optim.Group(m.B, optim.LearningRate(0.02), optim.Momentum(0), optim.WeightDecay(0)), rate, decay, optim.Momentum(0.9))
	case "adam":
		return optim.NewAdam(q, m)
	case "adam options":
		return optim.NewAdam(q, m, rate, decay, optim.Betas(0.5, 0.9), optim.Eps(0.01))
	case "adamw":
		return optim.NewAdamW(q, m, rate)
	}
	return optim.NewAdamW(q, m, rate, optim.WeightDecay(0.5), optim.Group(m.B, optim.WeightDecay(0)))
}

func TestOptimizersMatchPyTorch(t *testing.T) {
	t.Parallel()
	cases := loadFixtures(t, "optim")
	eachForm(t, func(t *testing.T, q *cudnn.Scope, dtype tensor.DType, layout tensor.Layout) {
		for _, f := range cases {
			m := twoParameters{tensor.NewParameter(f.arrays["a"].on(q, dtype, layout)), tensor.NewParameter(f.arrays["b"].on(q, dtype, layout))}
			o, err := optimizerOf(q, f.name, m)
			require.NoError(t, err)
			setGrad := func(p *tensor.Parameter, all *array, step int) {
				n := p.Value().Len()
				require.NoError(t, tensor.CopyFrom(q, p.EnsureGrad(q), all.data[step*n:][:n]))
			}
			for step := range 6 {
				if setGrad(m.A, f.arrays["da"], step); step >= 2 {
					setGrad(m.B, f.arrays["db"], step)
				}
				if step == 3 {
					require.NoError(t, o.SetLearningRate(q, 0.05))
				}
				require.NoError(t, o.Step(q))
			}

			// A checkpoint shows the master weights, which must be as exact as float32 ones.
			state := checkpointOf(t, q, o)
			for name, p := range map[string]*tensor.Parameter{"a": m.A, "b": m.B} {
				want, exact, share := f.arrays[name+"_after"], name, math.Min(tolerance(dtype), 1e-6)
				if assertClose(t, q, want, p.Value(), f.name); dtype.Size() == 2 {
					exact = "safednn/master/" + name
				}
				assert.Empty(t, mismatch(want, state[exact], share, 0), f.name)
			}
		}
	})
}

// checkpointOf returns all that a checkpoint would hold now.
func checkpointOf(t *testing.T, q cudnn.Queue, o *optim.Optimizer) map[string]*array {
	t.Helper()
	path := filepath.Join(t.TempDir(), "checkpoint.safetensors")
	require.NoError(t, o.Save(t.Context(), q, path, nil))
	file, err := tensor.Load(q, path)
	require.NoError(t, err)
	state := map[string]*array{}
	for name, x := range file.Tensors {
		state[name] = fetch(t, q, x)
		x.Free()
	}
	return state
}
