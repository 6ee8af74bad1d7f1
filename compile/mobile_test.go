package compile_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/compile"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/catalog"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

func skipBeforeAmpere(t *testing.T, q cudnn.Queue) {
	if must(core.Resolve(q)).Device().Backend.Info().BeforeAmpere {
		t.Skip("layers are joined from sm_80")
	}
}

func TestAMobileBlockJoinsItsLayers(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		skipBeforeAmpere(t, s)
		for seed := range uint64(12) {
			q := s.Scope()
			c := catalog.MobileProgram.New(q, seed)
			require.NoError(t, c.Refill(q, seed))
			nodes := fusions(t, q, c.Inputs[0], func(q cudnn.Queue, x T) T { return c.Run(q, []T{x})[0] })
			assert.Regexp(t, `^conv2d\+\w+\+conv2d\+\w+( avg_pool\+|\+avg_pool )conv2d\+\w+\+conv2d\+\w+ mul\+conv2d\+batchnorm$`, strings.Join(nodes, " "), "seed %d", seed)
		}
	})
}

func TestWhichLayersAreJoined(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		skipBeforeAmpere(t, s)
		q := s.Scope()
		layer := func(taps int, opts ...conv.Option) func(cudnn.Queue, T) T {
			return must(conv.NewConv2d(q, 16, 16, taps, append(opts, conv.DType(tensor.Float16))...)).Forward
		}
		strided := layer(3, conv.Groups(16), conv.Stride(2))
		mix, depthwise := layer(1), layer(3, conv.Groups(16), conv.Padding(1))
		dilated, padded := layer(3, conv.Groups(16), conv.Dilation(2)), layer(1, conv.Padding(1))
		linear := must(nn.NewLinear(q, 16, 16))
		require.NoError(t, nn.Cast(q, linear, tensor.Float16))
		x := tensor.Contiguous(q, tensor.Randn(q, tensor.Float16, 1, 2, 16, 9, 10), tensor.ChannelsLast)
		for want, body := range map[string]func(cudnn.Queue, T) T{
			"conv2d+conv2d+relu+tanh":  func(q cudnn.Queue, x T) T { return nn.Tanh(q, nn.ReLU(q, depthwise(q, mix(q, x)))) },
			"conv2d+relu+tanh conv2d":  func(q cudnn.Queue, x T) T { return depthwise(q, nn.Tanh(q, nn.ReLU(q, mix(q, x)))) },
			"conv2d+leaky_relu conv2d": func(q cudnn.Queue, x T) T { return depthwise(q, nn.LeakyReLU(q, mix(q, x), 0.25)) },
			"conv2d+silu conv2d":       func(q cudnn.Queue, x T) T { return dilated(q, nn.SiLU(q, mix(q, x))) },
			"conv2d+gelu conv2d":       func(q cudnn.Queue, x T) T { return depthwise(q, nn.GELU(q, padded(q, x))) },
			"conv2d+mish conv2d":       func(q cudnn.Queue, x T) T { return strided(q, nn.Mish(q, mix(q, x))) }, // too small an output
			"conv2d conv2d+mul":        func(q cudnn.Queue, x T) T { h := mix(q, x); return nn.Mul(q, depthwise(q, h), h) },
			"conv2d+silu avg_pool":     func(q cudnn.Queue, x T) T { return nn.GlobalAvgPool(q, nn.SiLU(q, depthwise(q, x))) },
			"max_pool conv2d+conv2d":   func(q cudnn.Queue, x T) T { return mix(q, mix(q, nn.GlobalMaxPool(q, x))) },
			"avg_pool conv2d conv2d":   func(q cudnn.Queue, x T) T { return mix(q, mix(q, nn.AvgPool(q, x, nn.Window{Output: []int{2}}))) },
			"mean+conv2d+conv2d":       func(q cudnn.Queue, x T) T { return mix(q, mix(q, nn.Mean(q, x, 2, 3).Reshape(2, 16, 1, 1))) },
			"avg_pool+linear+relu+linear": func(q cudnn.Queue, x T) T {
				return linear.Forward(q, nn.ReLU(q, linear.Forward(q, nn.Flatten(q, nn.GlobalAvgPool(q, x)))))
			},
			"tanh conv2d relu conv2d+add": func(q cudnn.Queue, x T) T {
				h := nn.Tanh(q, x)
				mixed := mix(q, h)
				require.NoError(t, nn.ForwardTo(q, h, nn.ReLULayer(), h))
				return nn.Add(q, depthwise(q, mixed), h)
			},
		} {
			assert.Equal(t, want, strings.Join(fusions(t, q, x, body), " "))
		}
	})
}

func TestAMeanInAnotherTypeIsNotRoundedToItsInputs(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		q := s.Scope()
		identity := must(conv.NewConv2d(q, 8, 8, 3, conv.Groups(8), conv.Padding(1), conv.Bias(false), conv.DType(tensor.BFloat16)))
		w, x := identity.Weight.Value(), tensor.Full(q, tensor.BFloat16, 1, 1, 6, 6, 8).Permute(0, 3, 1, 2)
		require.NoError(t, errors.Join(tensor.Fill(q, w, 0), tensor.Fill(q, w.Slice(2, 1, 2).Slice(3, 1, 2), 1), tensor.Fill(q, x.Slice(2, 0, 2), 2)))
		for dtype, rounding := range map[tensor.DType]float64{tensor.Float16: 0x1p-11, tensor.Float32: 0x1p-22} {
			f := must(compile.New(s.Device(), "f", func(q cudnn.Queue, x T) T { return nn.MeanAs(q, identity.Forward(q, x), dtype, 2, 3) }))
			assert.InDelta(t, 4.0/3, values(t, q, f.Call(q, x))[0], rounding, "in %v", dtype)
			require.NoError(t, f.Close())
		}
	})
}
