package nn_test

import (
	"errors"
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

func TestASequentialSeesAChangeToAListOfSettings(t *testing.T) {
	s := testdev.Open(t, "cpu")
	size, x := []int{4, 4}, tensor.New(s, tensor.Float32, 1, 1, 2, 2)
	net := nn.NewSequential(nn.UpsampleLayer(nn.Resize{Size: size}))
	assert.Equal(t, []int{1, 1, 4, 4}, net.Forward(s, x).Shape())
	size[1] = 6
	assert.Equal(t, []int{1, 1, 4, 6}, net.Forward(s, x).Shape())
}

func TestANormOfAnotherDTypeOrRankStillFolds(t *testing.T) {
	s := testdev.Open(t, "cpu")
	c, err := conv.NewConv2d(s, 1, 1, 1, conv.DType(tensor.Float64), conv.Bias(false))
	require.NoError(t, err)
	narrow, err := batchnorm.New2d(s, 1, batchnorm.Eps(3), batchnorm.ReLU())
	require.NoError(t, err)
	flat, err := batchnorm.New1d(s, 1, batchnorm.Eps(3), batchnorm.ReLU(), batchnorm.DType(tensor.Float64))
	require.NoError(t, err)
	x := tensor.FromSlice(s, []float64{1, -1}, 1, 1, 1, 2)
	for _, norm := range []*batchnorm.Layer{narrow, flat} {
		net := nn.NewSequential(c, norm)
		for _, weight := range []float64{6, 10} {
			require.NoError(t, tensor.Fill(s, c.Weight.Value(), weight))
			y, err := tensor.ToSlice[float64](t.Context(), s, net.Forward(s, x))
			require.NoError(t, errors.Join(err, nn.Prefold(s, net)))
			assert.InDeltaSlice(t, []float64{weight / 2, 0}, y, 1e-6)
		}
	}
}

func TestASequentialTakesAnInputOfAnyAlignment(t *testing.T) {
	testdev.Each(t, func(t *testing.T, s *cudnn.Stream) {
		norm, err := batchnorm.New(s, 16, batchnorm.TrackRunningStats(false))
		require.NoError(t, err)
		narrow, err := conv.NewConv2d(s, 16, 8, 1, conv.DType(tensor.Float16))
		require.NoError(t, err)
		net := nn.NewSequential(&nn.Residual{Body: norm}, narrow)
		for offset := range 2 {
			x := tensor.Randn(s, tensor.Float16, 1, 513).Slice(0, offset, offset+512).Reshape(2, 4, 4, 16).Permute(0, 3, 1, 2)
			got, err := tensor.ToSlice[float32](t.Context(), s, net.Forward(s, x))
			require.NoError(t, err)
			want, err := tensor.ToSlice[float32](t.Context(), s, narrow.Forward(s, nn.Add(s, norm.Forward(s, x), x)))
			require.NoError(t, err)
			assert.InDeltaSlice(t, want, got, 1e-2)
		}
	})
}
