package compile_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/compile"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// halfNet is what the functions of these tests are made of.
type halfNet struct {
	Pointwise, Wide *unit
}

// requireFusions runs each function on half-precision images, and compares its nodes with those of its key.
func requireFusions(t *testing.T, bodies map[string]func(q cudnn.Queue, net halfNet, x T) T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		q := s.Scope()
		net := halfNet{newDenseBlock(t, q, tensor.Float16)[0], newUnits(t, q, 1, 0)[0]}
		require.NoError(t, nn.Cast(q, net.Wide, tensor.Float16))
		x := tensor.Contiguous(q, tensor.Cast(q, images(q, 5), tensor.Float16), tensor.ChannelsLast)
		for want, body := range bodies {
			assert.Equal(t, want, strings.Join(fusions(t, q, x, func(q cudnn.Queue, x T) T { return body(q, net, x) }), ", "))
		}
	})
}

func TestWhatBecomesAPrologue(t *testing.T) {
	gate := func(x T) T { return x.Slice(2, 0, 1).Slice(3, 0, 1) }
	requireFusions(t, map[string]func(cudnn.Queue, halfNet, T) T{
		"batchnorm2d+relu+conv2d": func(q cudnn.Queue, net halfNet, x T) T {
			return net.Pointwise.Conv.Forward(q, nn.ReLU(q, net.Pointwise.Norm.Forward(q, x)))
		},
		"mul+conv2d+tanh": func(q cudnn.Queue, net halfNet, x T) T {
			return nn.Tanh(q, net.Pointwise.Conv.Forward(q, nn.Mul(q, gate(x), x)))
		},
		"mul+relu+add, conv2d": func(q cudnn.Queue, net halfNet, x T) T {
			return net.Pointwise.Conv.Forward(q, nn.Add(q, nn.ReLU(q, nn.Mul(q, x, gate(x))), gate(x)))
		},
		"batchnorm2d, conv2d": func(q cudnn.Queue, net halfNet, x T) T { return net.Wide.Conv.Forward(q, net.Wide.Norm.Forward(q, x)) },
		"mul, conv2d":         func(q cudnn.Queue, net halfNet, x T) T { return net.Pointwise.Conv.Forward(q, nn.Mul(q, x, x)) },
		"tanh, mul, fill, conv2d+add": func(q cudnn.Queue, net halfNet, x T) T {
			h := nn.Tanh(q, x)
			gated := nn.Mul(q, h, gate(x))
			require.NoError(t, tensor.Fill(q, h.Slice(1, 0, 1), 3))
			return nn.Add(q, net.Pointwise.Conv.Forward(q, gated), h)
		},
	})
}

func TestAConvolutionStoresItsResultBeforeAndAfterAnActivation(t *testing.T) {
	requireFusions(t, map[string]func(cudnn.Queue, halfNet, T) T{
		"conv2d+add+tanh, conv2d+add": func(q cudnn.Queue, net halfNet, x T) T {
			h := nn.Add(q, net.Wide.Conv.Forward(q, x), x)
			return nn.Add(q, net.Wide.Conv.Forward(q, nn.Tanh(q, h)), h)
		},
		"contiguous+conv2d+tanh, conv2d+add": func(q cudnn.Queue, net halfNet, x T) T {
			h := net.Wide.Conv.Forward(q, tensor.Contiguous(q, x.Slice(3, 1, 4), tensor.ChannelsLast))
			return nn.Add(q, net.Wide.Conv.Forward(q, nn.Tanh(q, h)), h)
		},
		"conv2d, conv2d, tanh, conv2d+add": func(q cudnn.Queue, net halfNet, x T) T {
			h := net.Wide.Conv.Forward(q, x)
			other := net.Wide.Conv.Forward(q, h).Slice(0, 0, 1)
			return nn.Add(q, net.Wide.Conv.Forward(q, nn.Tanh(q, h)), other)
		},
	})
}

func TestWhatElseIsFused(t *testing.T) {
	requireFusions(t, map[string]func(cudnn.Queue, halfNet, T) T{
		"mul+sum": func(q cudnn.Queue, _ halfNet, x T) T { return nn.Sum(q, nn.Mul(q, x, x).Permute(0, 2, 3, 1), 1) },
		"contiguous+conv2d+tanh": func(q cudnn.Queue, net halfNet, x T) T {
			return nn.Tanh(q, net.Wide.Conv.Forward(q, tensor.Contiguous(q, x.Slice(2, 1, 4), tensor.ChannelsLast)))
		},
		"pixel_shuffle+upsample+add": func(q cudnn.Queue, _ halfNet, x T) T {
			return nn.Add(q, nn.PixelShuffle(q, x, 2), nn.Upsample(q, x.Slice(1, 3, 5), nn.Resize{Size: []int{10, 10}}))
		},
		"upsample+tanh": func(q cudnn.Queue, _ halfNet, x T) T {
			return nn.Tanh(q, nn.Upsample(q, x, nn.Resize{Size: []int{20, 5}}))
		},
		"upsample, tanh": func(q cudnn.Queue, _ halfNet, x T) T {
			return nn.Tanh(q, nn.Upsample(q, x, nn.Resize{Size: []int{10, 15}}))
		},
		"group_norm+mul+add": func(q cudnn.Queue, net halfNet, x T) T {
			vector := net.Pointwise.Conv.Bias.Value()
			h := nn.GroupNormalize(q, x, vector, nil, 2, 1e-5)
			return nn.Add(q, nn.Mul(q, h, vector.Reshape(8, 1, 1)), net.Wide.Conv.Bias.Value().Reshape(8, 1, 1))
		},
	})
}

func TestAProductWithASteadyMatrixReadsATransposedCopy(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		matrix, x := tensor.NewParameter(tensor.Randn(s, tensor.Float16, 1, 12, 24)), tensor.Randn(s, tensor.Float16, 2, 5, 7, 12)
		body := func(q cudnn.Queue, x T) T { return nn.ReLU(q, nn.MatMul(q, x, matrix.Value())) }
		f := must(compile.New(s.Device(), "f", body))
		requireClose(t, s, body(s, x), f.Call(s, x), "the result")
		assert.EqualValues(t, 2*12*24, must(f.Explain(s, x)).ConstantBytes)
	})
}

func TestALargeProductInABatchOfOneTakesAnEpilogue(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		x, dy := tensor.Randn(s, tensor.Float16, 1, 1, 2, 5, 256), tensor.Randn(s, tensor.Float16, 2, 1, 2, 5, 256)
		square := tensor.Randn(s, tensor.Float16, 3, 1, 1, 256, 256)
		for _, b := range []T{square, square.Permute(0, 1, 3, 2)} {
			assert.Equal(t, []string{"matmul+relu"}, fusions(t, s, x, func(q cudnn.Queue, x T) T { return nn.ReLU(q, nn.MatMul(q, x, b)) }))
			twice := b.Expand(1, 2, 256, 256)
			requireClose(t, s, nn.MatMul(s, x, twice), nn.MatMul(s, x, b), "the product")
			want, _ := nn.MatMulBackward(s, dy, x, twice)
			got, _ := nn.MatMulBackward(s, dy, x, b)
			requireClose(t, s, want, got, "the gradient")
		}
	})
}

// docs/compile.md gives this bound.
func TestAPrologueOfAConstantChannelKeepsItsBound(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		const bias, scale = 0.3, 316.3 // the latter is that of no variance
		norm := must(batchnorm.New2d(s, 8, batchnorm.DType(tensor.Float16)))
		mean := must(conv.NewConv2d(s, 8, 8, 1, conv.DType(tensor.Float16), conv.Bias(false)))
		require.NoError(t, errors.Join(tensor.Fill(s, norm.Bias.Value(), bias), tensor.Fill(s, norm.RunningVar.Value(), 0),
			tensor.Fill(s, mean.Weight.Value(), 0.125)))
		f := must(compile.New(s.Device(), "f", func(q cudnn.Queue, x T) T { return mean.Forward(q, norm.Forward(q, x)) }))
		x := tensor.Empty(s, tensor.Float16, tensor.ChannelsLast, 2, 8, 4, 4)
		for _, level := range []float64{1, 10, 100, 1000, 30000} {
			require.NoError(t, errors.Join(tensor.Fill(s, x, level), tensor.Fill(s, norm.RunningMean.Value(), level)))
			assert.InDelta(t, bias, values(t, s, f.Call(s, x))[0], 0x1p-22*level*scale+0x1p-10*bias, "at %v", level)
		}
	})
}
