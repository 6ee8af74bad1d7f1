package compile_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/catalog"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

func TestWhatBecomesAFeedForward(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		q := s.Scope()
		if must(core.Resolve(q)).Device().Backend.Info().NotHopper {
			t.Skip("only sm_90 has the kernel")
		}
		for seed := range uint64(6) {
			c := catalog.FeedForwardProgram.New(q, seed)
			require.NoError(t, c.Refill(q, seed))
			nodes := fusions(t, q, c.Inputs[0], func(q cudnn.Queue, x T) T { return c.Run(q, []T{x})[0] })
			assert.Regexp(t, `^layer_norm\+linear\+\w+\+linear\+add$`, strings.Join(nodes, " "), "seed %d", seed)
		}

		up, down := must(nn.NewLinear(q, 32, 64)), must(nn.NewLinear(q, 64, 32))
		norm, planes := must(nn.NewLayerNorm(q, []int{32})), must(nn.NewLayerNorm(q, []int{32, 32}))
		require.NoError(t, nn.Cast(q, []any{up, down, norm, planes}, tensor.Float16))
		layers := func(q cudnn.Queue, x T) T { return down.Forward(q, nn.GELU(q, up.Forward(q, x))) }
		x := tensor.Randn(q, tensor.Float16, 1, 3, 32, 32)
		for want, body := range map[string]func(cudnn.Queue, T) T{
			"linear+gelu+linear+tanh":           func(q cudnn.Queue, x T) T { return nn.Tanh(q, layers(q, x)) },
			"layer_norm linear+gelu+linear":     func(q cudnn.Queue, x T) T { return layers(q, planes.Forward(q, x)) },
			"layer_norm linear+gelu+linear+add": func(q cudnn.Queue, x T) T { h := norm.Forward(q, x); return nn.Add(q, layers(q, h), h) },
			"linear+gelu linear+mul":            func(q cudnn.Queue, x T) T { return nn.Mul(q, layers(q, x), x) },
			"tanh layer_norm fill linear+gelu+linear+add": func(q cudnn.Queue, x T) T {
				h := nn.Tanh(q, x)
				normal := norm.Forward(q, h)
				require.NoError(t, tensor.Fill(q, h.Slice(0, 0, 1), 2))
				return nn.Add(q, layers(q, normal), h)
			},
		} {
			assert.Equal(t, want, strings.Join(fusions(t, q, x, body), " "))
		}
	})
}
