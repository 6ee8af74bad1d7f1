package tensor_test

import (
	"context"
	"fmt"
	"reflect"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/tensor"
)

// awkward returns, for each public type, a nil value, a zero one, one that has ended and one that works.
func awkward(t *testing.T) []any {
	values := []any{
		(*cudnn.Device)(nil), new(cudnn.Device), (*cudnn.Stream)(nil), new(cudnn.Stream), (*cudnn.Scope)(nil), new(cudnn.Scope),
		(*cudnn.Graph)(nil), new(cudnn.Graph), (*cudnn.Pool)(nil), new(cudnn.Pool), (*tensor.Tensor)(nil), new(tensor.Tensor),
		(*tensor.Parameter)(nil), new(tensor.Parameter), new(cudnn.Error), new(cudnn.ConvolutionParams), new(cudnn.BatchNormParams),
		cudnn.Operation{}, cudnn.Status(0), cudnn.CUDAError(0), tensor.DType(0), tensor.Layout(0), tensor.Failed(nil, nil),
	}
	for _, closed := range []bool{true, false} {
		dev, err := cudnn.Open("cpu", cudnn.Option{}, cudnn.Logger(nil))
		require.NoError(t, err)
		s, err := dev.NewStream(cudnn.StreamOption{})
		require.NoError(t, err)
		g, err := s.Capture("", func(sc *cudnn.Scope) error { return tensor.New(sc, tensor.Float32, 1).Err() }, cudnn.CaptureOption{})
		require.NoError(t, err)
		pool, err := dev.NewPool(1)
		require.NoError(t, err)
		values = append(values, tensor.NewParameter(one(s)), one(s), g, pool, s.Scope(), s, dev)
		if t.Cleanup(func() { _ = dev.Close() }); closed {
			require.NoError(t, dev.Close())
		}
	}
	return values
}

// callEveryWay calls f with every mix of zero values and of those that fit, and requires typed errors.
func callEveryWay(t *testing.T, name string, f reflect.Value, values []any, args ...reflect.Value) {
	if n := len(args); n < f.Type().NumIn() {
		want := f.Type().In(n)
		callEveryWay(t, name, f, values, append(args, reflect.Zero(want))...)
		for _, v := range values {
			if reflect.TypeOf(v).AssignableTo(want) {
				callEveryWay(t, name, f, values, append(args, reflect.ValueOf(v))...)
			}
		}
		return
	}
	call := f.Call
	if f.Type().IsVariadic() {
		call = f.CallSlice
	}
	assert.NotPanics(t, func() {
		for _, result := range call(args) {
			if err, ok := result.Interface().(error); ok && result.Type() == reflect.TypeFor[error]() {
				assert.IsType(t, new(cudnn.Error), err, name)
			}
		}
	}, "%s%v", name, args)
}

func TestNothingPanicsOnNilZeroOrClosedValues(t *testing.T) {
	t.Chdir(t.TempDir())
	extra := []any{
		context.Background(), tensor.Float32, []float32{1, 2}, []int{2}, "file", tensor.Kernel{Reads: []*tensor.Tensor{nil}},
		tensor.File{Tensors: map[string]*tensor.Tensor{"x": nil}}, func(*cudnn.Scope) error { return nil }, func(tensor.Raw) error { return nil },
	}
	for _, f := range []any{
		tensor.Copy, tensor.Clone, tensor.Contiguous, tensor.Cast, tensor.To, tensor.Empty, tensor.New, tensor.Full, tensor.Randn,
		tensor.Fill, tensor.FillUniform, tensor.FillNormal, tensor.Wrap, tensor.WrapSlice[float32], tensor.Repoint,
		tensor.RepointSlice[float32], tensor.Lend, tensor.Launch, tensor.FromSlice[float32], tensor.CopyFrom[float32],
		tensor.CopyTo[float32], tensor.ToSlice[float64], tensor.NewParameter, tensor.NewBuffer, tensor.Save, tensor.Load,
		tensor.Keep, tensor.Failed, cudnn.Caller,
	} {
		v := reflect.ValueOf(f)
		callEveryWay(t, runtime.FuncForPC(v.Pointer()).Name(), v, append(awkward(t), extra...))
	}
	for i, value := range awkward(t) {
		for method := range reflect.TypeOf(value).Methods() {
			if values := append(awkward(t), extra...); method.Name != "Format" { // fmt supplies its state
				callEveryWay(t, fmt.Sprintf("%T.%s", value, method.Name), reflect.ValueOf(values[i]).Method(method.Index), values)
			}
		}
	}
}
