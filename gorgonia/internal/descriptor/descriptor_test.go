package descriptor_test

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	dnn "gorgonia.org/cu/dnn"

	"github.com/safednn/safednn/gorgonia/internal/descriptor"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
)

func TestTensorsAndFilters(t *testing.T) {
	formats := map[dnn.TensorFormat]op.Layout{dnn.NCHW: op.ChannelsFirst, dnn.NHWC: op.ChannelsLast}
	for theirs, dtype := range map[dnn.DataType]op.DType{dnn.Float: op.Float32, dnn.Double: op.Float64, dnn.Half: op.Float16} {
		for format, layout := range formats {
			for _, shape := range [][]int{{2, 3, 5, 7}, {2, 3, 5, 7, 4}} {
				x, err := dnn.NewTensorDescriptor(format, theirs, shape, nil)
				require.NoError(t, err)
				got, e := descriptor.Tensor(x)
				require.Nil(t, e)
				assert.Equal(t, op.Dense(dtype, layout, shape...), got)

				w, err := dnn.NewFilter(theirs, format, shape)
				require.NoError(t, err)
				got, e = descriptor.Filter(w)
				require.Nil(t, e)
				assert.Equal(t, op.Dense(dtype, layout, shape...), got)
			}
		}
	}
}

func TestStridesOverruleTheFormat(t *testing.T) {
	x, err := dnn.NewTensorDescriptor(dnn.NHWC, dnn.Float, []int{2, 3, 5, 7}, []int{200, 40, 8, 1})
	require.NoError(t, err)
	d, e := descriptor.Tensor(x)
	require.Nil(t, e)
	assert.Equal(t, []int{200, 40, 8, 1}, d.Strides[:d.Rank])
}

func TestConvolutions(t *testing.T) {
	for _, want := range []descriptor.Settings{
		{Geometry: op.Geometry{Padding: []int{1, 2}, Stride: []int{3, 4}, Dilation: []int{5, 6}, Groups: 7}, TF32: true},
		{Geometry: op.Geometry{Padding: []int{0, 1, 2}, Stride: []int{3, 2, 1}, Dilation: []int{1, 1, 2}, Groups: 1}, Flipped: true},
	} {
		math, mode := dnn.DefaultMath, dnn.CrossCorrelation
		if want.Flipped {
			math, mode = dnn.FmaMath, dnn.StandardConvolution
		}
		c, err := dnn.NewConvolution(math, want.Groups, want.Padding, want.Stride, want.Dilation, mode, dnn.Float)
		require.NoError(t, err)
		got, e := descriptor.Convolution(c)
		require.Nil(t, e)
		assert.Equal(t, want, got)
	}
}

func TestUnusableDescriptors(t *testing.T) {
	_, e := descriptor.Tensor(nil)
	assert.ErrorIs(t, e, errs.ErrArgument)
	_, e = descriptor.Filter(new(dnn.Filter))
	assert.ErrorIs(t, e, errs.ErrArgument)
	_, e = descriptor.Convolution(nil)
	assert.ErrorIs(t, e, errs.ErrArgument)

	integers, err := dnn.NewTensorDescriptor(dnn.NHWC, dnn.Int8, []int{1, 4, 2, 2}, nil)
	require.NoError(t, err)
	_, e = descriptor.Tensor(integers)
	assert.ErrorIs(t, e, errs.ErrDType)
}

func TestFailureRecoversWhatCuDNNSaid(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_, err := dnn.NewConvolution(dnn.DefaultMath, 1, []int{-1, 0}, []int{1, 1}, []int{1, 1}, dnn.CrossCorrelation, dnn.Float)
	require.Equal(t, dnn.NotSupported, err)
	e := descriptor.Failure("cudnnSetConvolution2dDescriptor", err)
	assert.ErrorIs(t, e, dnn.NotSupported)
	assert.Contains(t, e.Explanation, "pad")
}
