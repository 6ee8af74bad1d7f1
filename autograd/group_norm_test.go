package autograd_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/autograd"
	"github.com/safednn/safednn/compile"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// As in a U-Net, the norm's result goes through a leaky ReLU into a concatenation.
func TestACompiledGroupNormTakesItsActivationInTraining(t *testing.T) {
	t.Parallel()
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		q := s.Scope()
		norms := []*nn.GroupNorm{must(nn.NewGroupNorm(q, 4, 8)), must(nn.NewGroupNorm(q, 8, 8))}
		for i, p := range must(nn.Parameters(norms)) {
			require.NoError(t, tensor.FillUniform(q, p.Value(), -1, 1, uint64(i)))
		}
		step := func(q cudnn.Queue, in []T) ([]T, error) {
			tape, x := autograd.Train(q), in[0]
			for _, norm := range norms {
				x = nn.LeakyReLU(tape, norm.Forward(tape, x), 0.2)
			}
			loss, _ := nn.MSE(tape, nn.Concat(tape, 1, x, in[0]), in[1])
			return []T{loss}, tape.Backward(loss)
		}
		images := func(channels int) T { return tensor.Randn(q, tensor.Float32, 1, 2, 5, 6, channels).Permute(0, 3, 1, 2) }
		in := []T{images(8), images(16)}
		wantLoss := values(t, q, must(step(q, in))[0])
		want := takeGradients(t, q, norms)

		f := must(compile.NewMany(q.Device(), "step", step))
		defer func() { assert.NoError(t, f.Close()) }()
		requireClose(t, wantLoss, values(t, q, must(f.CallMany(q, in...))[0]), 1e-5)
		requireClose(t, want, takeGradients(t, q, norms), 1e-5)
		nodes := must(f.Explain(q, in...)).Nodes
		for i, calls := range []string{"group_norm .* leaky_relu", "group_norm .* leaky_relu", "concat", "mse"} { // only the input is copied
			assert.Regexp(t, `^\[`+calls, nodes[i].Calls)
		}
	})
}
