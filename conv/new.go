package conv

import (
	"math"
	"slices"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/layer"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// NewConv1d returns a layer from [N in L] to [N out L'].
func NewConv1d(q cudnn.Queue, in, out, kernel int, opts ...Option) (*Layer, error) {
	return build(q, 1, false, in, out, kernel, opts)
}

// NewConv2d returns a layer from [N in H W] to [N out H' W'].
func NewConv2d(q cudnn.Queue, in, out, kernel int, opts ...Option) (*Layer, error) {
	return build(q, 2, false, in, out, kernel, opts)
}

// NewConv3d returns a layer from [N in D H W] to [N out D' H' W'].
func NewConv3d(q cudnn.Queue, in, out, kernel int, opts ...Option) (*Layer, error) {
	return build(q, 3, false, in, out, kernel, opts)
}

// NewConvTranspose1d is like [NewConv1d], for a transposed convolution.
func NewConvTranspose1d(q cudnn.Queue, in, out, kernel int, opts ...Option) (*Layer, error) {
	return build(q, 1, true, in, out, kernel, opts)
}

// NewConvTranspose2d is like [NewConv2d], for a transposed convolution.
func NewConvTranspose2d(q cudnn.Queue, in, out, kernel int, opts ...Option) (*Layer, error) {
	return build(q, 2, true, in, out, kernel, opts)
}

// NewConvTranspose3d is like [NewConv3d], for a transposed convolution.
func NewConvTranspose3d(q cudnn.Queue, in, out, kernel int, opts ...Option) (*Layer, error) {
	return build(q, 3, true, in, out, kernel, opts)
}

func build(q cudnn.Queue, axes int, transposed bool, in, out, kernel int, opts []Option) (*Layer, error) {
	o := options{Config: Config{Transposed: transposed, Groups: 1}, kernel: []int{kernel}, bias: true, dtype: tensor.Float32}
	for _, opt := range opts {
		if opt.apply != nil {
			opt.apply(&o)
		}
	}
	title := op.ConvTitle(axes+2, transposed)
	weight, e := o.weight(axes, in, out)
	c := core.Begin(q, op.External, title, o.Name)
	c.Fail(e)
	if err := c.End(); err != nil {
		return nil, err
	}

	b := layer.Builder{Queue: q, Title: title, Name: o.Name}
	bound := 1 / math.Sqrt(float64(weight.Len()/weight.Shape[0])) // PyTorch's Kaiming uniform with a = sqrt(5)
	l := &Layer{Name: o.Name, Weight: tensor.NewParameter(b.Uniform(weight, bound)), cfg: o.Config}
	if o.bias {
		l.Bias = tensor.NewParameter(b.Uniform(op.Dense(o.dtype, op.ChannelsFirst, out), bound))
	}
	if err := b.Finish(); err != nil {
		return nil, err
	}
	return l, nil
}

// weight checks the options and describes the weight.
func (o *options) weight(axes, in, out int) (op.Desc, *errs.Error) {
	kernel := o.kernel
	if len(kernel) == 1 {
		kernel = slices.Repeat(kernel, axes)
	}
	switch {
	case !o.dtype.IsFloat():
		return op.Desc{}, errs.New(errs.ErrDType, "%v is not a float type: use one such as tensor.Float32", o.dtype)
	case in < 1 || out < 1:
		return op.Desc{}, errs.New(errs.ErrArgument, "there are %d input and %d output channels: both must be at least 1", in, out)
	case o.Groups < 1 || in%o.Groups != 0 || out%o.Groups != 0:
		return op.Desc{}, errs.New(errs.ErrArgument, "groups is %d: it must be at least 1, and divide both the %d input and the %d output channels", o.Groups, in, out)
	case len(kernel) != axes || slices.Min(kernel) < 1:
		return op.Desc{}, errs.New(errs.ErrArgument, "the kernel is %v: give one size of at least 1, or one for each of the %d spatial axes", o.kernel, axes)
	}
	if o.Transposed {
		in, out = out, in
	}
	weight, e := op.NewDesc(o.dtype, o.layout, append([]int{out, in / o.Groups}, kernel...))
	if e != nil {
		return weight, e
	}
	var call op.Op
	call.Operands[op.W] = weight
	call.Set(op.Transposed, o.Transposed)
	g := o.geometry()
	call.SetGeometry(&g)
	return weight, call.CheckGeometry(&g)
}
