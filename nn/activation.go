package nn

import (
	"math"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// activation is a function of each element. factor is LeakyReLU's slope, or the factor of Scale.
type activation struct {
	fn     op.Fn
	factor float64
}

var activationTitles = [...]string{
	op.ReLU: "relu", op.LeakyReLU: "leaky_relu", op.ReLU6: "relu6", op.Sigmoid: "sigmoid", op.Tanh: "tanh", op.GELU: "gelu",
	op.SiLU: "silu", op.Hardswish: "hardswish", op.Hardsigmoid: "hardsigmoid", op.Affine: "scale",
}

func (a activation) title() string { return activationTitles[a.fn] }

func (a activation) begin(q cudnn.Queue, name string) *core.Call {
	c := core.Begin(q, op.Map, a.title(), name)
	c.Fn, c.Scalars[1] = a.fn, a.factor
	if math.IsNaN(a.factor) || math.IsInf(a.factor, 0) {
		c.Failf(errs.ErrArgument, "the factor is %g: it must be finite", a.factor)
	}
	return c
}

func (a activation) forward(q cudnn.Queue, name string, y, x *tensor.Tensor) *tensor.Tensor {
	c := a.begin(q, name)
	return public(c.Result(output(c, op.Out, y, like(float(c, op.A, x)))))
}

func (a activation) backward(q cudnn.Queue, name string, dx, dy, x *tensor.Tensor) *tensor.Tensor {
	c := a.begin(q, name)
	var in *op.Desc
	if a.fn == op.Affine {
		in = shapeOnly(c, x)
		expect(c, "dy", c.Use(op.A, raw(dy)), in)
	} else {
		c.Set(op.Gradient, true)
		in = float(c, op.A, x)
		matching(c, op.B, dy, *in)
	}
	return public(c.Result(output(c, op.Out, dx, like(in))))
}

// ReLU returns max(x, 0).
func ReLU(q cudnn.Queue, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.ReLU}.forward(q, "", nil, x)
}

// ReLUBackward returns the gradient of the input x of [ReLU].
func ReLUBackward(q cudnn.Queue, dy, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.ReLU}.backward(q, "", nil, dy, x)
}

// ReLULayer returns [ReLU] as a layer.
func ReLULayer() *Op { return &Op{rule: activation{fn: op.ReLU}} }

// ReLU6 returns min(max(x, 0), 6).
func ReLU6(q cudnn.Queue, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.ReLU6}.forward(q, "", nil, x)
}

// ReLU6Backward returns the gradient of the input x of [ReLU6].
func ReLU6Backward(q cudnn.Queue, dy, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.ReLU6}.backward(q, "", nil, dy, x)
}

// ReLU6Layer returns [ReLU6] as a layer.
func ReLU6Layer() *Op { return &Op{rule: activation{fn: op.ReLU6}} }

// LeakyReLU returns x where it is positive, and slope*x elsewhere. PyTorch's default slope is 0.01.
func LeakyReLU(q cudnn.Queue, x *tensor.Tensor, slope float64) *tensor.Tensor {
	return activation{op.LeakyReLU, slope}.forward(q, "", nil, x)
}

// LeakyReLUBackward returns the gradient of the input x of [LeakyReLU].
func LeakyReLUBackward(q cudnn.Queue, dy, x *tensor.Tensor, slope float64) *tensor.Tensor {
	return activation{op.LeakyReLU, slope}.backward(q, "", nil, dy, x)
}

// LeakyReLULayer returns [LeakyReLU] as a layer.
func LeakyReLULayer(slope float64) *Op { return &Op{rule: activation{op.LeakyReLU, slope}} }

// Sigmoid returns 1/(1+exp(-x)).
func Sigmoid(q cudnn.Queue, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.Sigmoid}.forward(q, "", nil, x)
}

// SigmoidBackward returns the gradient of the input x of [Sigmoid].
func SigmoidBackward(q cudnn.Queue, dy, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.Sigmoid}.backward(q, "", nil, dy, x)
}

// SigmoidLayer returns [Sigmoid] as a layer.
func SigmoidLayer() *Op { return &Op{rule: activation{fn: op.Sigmoid}} }

// Tanh returns the hyperbolic tangent of x.
func Tanh(q cudnn.Queue, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.Tanh}.forward(q, "", nil, x)
}

// TanhBackward returns the gradient of the input x of [Tanh].
func TanhBackward(q cudnn.Queue, dy, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.Tanh}.backward(q, "", nil, dy, x)
}

// TanhLayer returns [Tanh] as a layer.
func TanhLayer() *Op { return &Op{rule: activation{fn: op.Tanh}} }

// GELU returns x times the normal distribution function of x, without the tanh approximation.
func GELU(q cudnn.Queue, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.GELU}.forward(q, "", nil, x)
}

// GELUBackward returns the gradient of the input x of [GELU].
func GELUBackward(q cudnn.Queue, dy, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.GELU}.backward(q, "", nil, dy, x)
}

// GELULayer returns [GELU] as a layer.
func GELULayer() *Op { return &Op{rule: activation{fn: op.GELU}} }

// SiLU returns x*Sigmoid(x).
func SiLU(q cudnn.Queue, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.SiLU}.forward(q, "", nil, x)
}

// SiLUBackward returns the gradient of the input x of [SiLU].
func SiLUBackward(q cudnn.Queue, dy, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.SiLU}.backward(q, "", nil, dy, x)
}

// SiLULayer returns [SiLU] as a layer.
func SiLULayer() *Op { return &Op{rule: activation{fn: op.SiLU}} }

// Hardswish returns x*Hardsigmoid(x).
func Hardswish(q cudnn.Queue, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.Hardswish}.forward(q, "", nil, x)
}

// HardswishBackward returns the gradient of the input x of [Hardswish].
func HardswishBackward(q cudnn.Queue, dy, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.Hardswish}.backward(q, "", nil, dy, x)
}

// HardswishLayer returns [Hardswish] as a layer.
func HardswishLayer() *Op { return &Op{rule: activation{fn: op.Hardswish}} }

// Hardsigmoid returns ReLU6(x+3)/6.
func Hardsigmoid(q cudnn.Queue, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.Hardsigmoid}.forward(q, "", nil, x)
}

// HardsigmoidBackward returns the gradient of the input x of [Hardsigmoid].
func HardsigmoidBackward(q cudnn.Queue, dy, x *tensor.Tensor) *tensor.Tensor {
	return activation{fn: op.Hardsigmoid}.backward(q, "", nil, dy, x)
}

// HardsigmoidLayer returns [Hardsigmoid] as a layer.
func HardsigmoidLayer() *Op { return &Op{rule: activation{fn: op.Hardsigmoid}} }

// Scale returns factor*x. The gradient of x is Scale(q, dy, factor).
func Scale(q cudnn.Queue, x *tensor.Tensor, factor float64) *tensor.Tensor {
	return activation{op.Affine, factor}.forward(q, "", nil, x)
}

// ScaleLayer returns [Scale] as a layer.
func ScaleLayer(factor float64) *Op { return &Op{rule: activation{op.Affine, factor}} }
