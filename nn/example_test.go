package nn_test

import (
	"context"
	"fmt"

	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// The examples use must(v, err), which returns v, in place of checking each constructor's error.

func Example() {
	dev := must(cudnn.Open("cpu"))
	defer dev.Close() //nolint:errcheck // the example is ending
	s := must(dev.NewStream())
	net := nn.NewSequential(
		must(conv.NewConv2d(s, 1, 8, 3)), must(batchnorm.New2d(s, 8)), nn.ReLULayer(),
		nn.GlobalAvgPoolLayer(), nn.FlattenLayer(), must(nn.NewLinear(s, 8, 10)),
	)

	sc := s.Scope()
	defer sc.Close() //nolint:errcheck // every error is read below
	images, labels := tensor.Randn(sc, tensor.Float32, 1, 2, 1, 28, 28), tensor.FromSlice(sc, []int{3, 7})
	logits, saved := net.Train(sc, images)
	_, dlogits := nn.CrossEntropy(sc, logits, labels)
	fmt.Println(logits.Shape(), net.BackwardInto(sc, saved, dlogits, nil))
	// Output: [2 10] <nil>
}

func ExampleResidual() {
	dev := must(cudnn.Open("cpu"))
	defer dev.Close() //nolint:errcheck // the example is ending
	s := must(dev.NewStream())
	block := &nn.Residual{
		Body: nn.NewSequential(
			nn.Named("conv1", must(conv.NewConv2d(s, 8, 16, 3, conv.Padding(1), conv.Bias(false)))),
			nn.Named("bn1", must(batchnorm.New2d(s, 16))),
		),
		Shortcut:   nn.Named("downsample", nn.NewSequential(must(conv.NewConv2d(s, 8, 16, 1, conv.Bias(false))))),
		Activation: nn.ReLULayer(),
	}
	for _, p := range must(nn.Parameters(block)) {
		fmt.Println(p.Name, p.Value().Shape())
	}
	// Output:
	// conv1.weight [16 8 3 3]
	// bn1.weight [16]
	// bn1.bias [16]
	// bn1.running_mean [16]
	// bn1.running_var [16]
	// bn1.num_batches_tracked []
	// downsample.0.weight [16 8 1 1]
}

func ExampleForwardTo() {
	dev := must(cudnn.Open("cpu"))
	defer dev.Close() //nolint:errcheck // the example is ending
	s := must(dev.NewStream())
	x := tensor.FromSlice(s, []float32{-1, 2, 9})
	if err := nn.ForwardTo(s, x, nn.ReLU6Layer(), x); err != nil {
		fmt.Println(err)
	}
	fmt.Println(tensor.ToSlice[float32](context.Background(), s, x))
	// Output: [0 2 6] <nil>
}

// gain multiplies its input by a trained value.
type gain struct{ Factor *tensor.Parameter }

func (l *gain) Forward(q cudnn.Queue, x *tensor.Tensor) *tensor.Tensor {
	return nn.Mul(q, x, l.Factor.Value())
}

func (l *gain) Train(q cudnn.Queue, x *tensor.Tensor) (*tensor.Tensor, tensor.Saved) {
	return l.Forward(q, x), tensor.Saved{Layer: l, Tensors: []*tensor.Tensor{x}}
}

func (l *gain) Backward(q cudnn.Queue, saved tensor.Saved, dy *tensor.Tensor) *tensor.Tensor {
	dx, dfactor := nn.MulBackward(q, dy, saved.Tensors[0], l.Factor.Value())
	if grad := l.Factor.EnsureGrad(q); grad != nil {
		if err := nn.ArithmeticTo(q, grad, nn.Plus, grad, dfactor); err != nil {
			return tensor.Failed(q, err)
		}
	}
	return dx
}

// A layer of your own, the type gain in this file, trains inside a Sequential.
func ExampleLayer() {
	dev := must(cudnn.Open("cpu"))
	defer dev.Close() //nolint:errcheck // the example is ending
	s := must(dev.NewStream())
	net := nn.NewSequential(nn.ReLULayer(), &gain{tensor.NewParameter(tensor.FromSlice(s, []float32{2}))})

	y, saved := net.Train(s, tensor.FromSlice(s, []float32{-1, 3, 4}))
	fmt.Println(y)
	fmt.Println(net.Backward(s, saved, tensor.FromSlice(s, []float32{1, 1, 1})))
	for _, p := range must(nn.Parameters(net)) {
		fmt.Println(p.Name, p.Grad())
	}
	// Output:
	// float32 [3] on cpu
	// [0 6 8]
	// float32 [3] on cpu
	// [0 2 2]
	// 1.factor float32 [1] on cpu
	// [7]
}
