package nn

import (
	"slices"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// Sum adds x up over some axes, which the result lacks, or over all if none is given.
// To keep them with size 1, Reshape the result: that copies nothing.
func Sum(q cudnn.Queue, x *tensor.Tensor, axes ...int) *tensor.Tensor {
	return reduction{axes: axes}.forward(q, "", nil, x)
}

// SumLayer returns [Sum] as a layer.
func SumLayer(axes ...int) *Op { return &Op{rule: reduction{axes: slices.Clone(axes)}} }

// Mean is like [Sum], and averages.
func Mean(q cudnn.Queue, x *tensor.Tensor, axes ...int) *tensor.Tensor {
	return reduction{axes: axes, mean: true}.forward(q, "", nil, x)
}

// MeanLayer returns [Mean] as a layer.
func MeanLayer(axes ...int) *Op { return &Op{rule: reduction{axes: slices.Clone(axes), mean: true}} }

// ArgMax returns the int64 position of the first maximum along an axis, which the result lacks. NaN is the largest.
func ArgMax(q cudnn.Queue, x *tensor.Tensor, axis int) *tensor.Tensor {
	return reduction{axes: []int{axis}, fn: op.ArgMax}.forward(q, "", nil, x)
}

// ArgMaxLayer returns [ArgMax] as a layer, which has no backward pass.
func ArgMaxLayer(axis int) *Op { return &Op{rule: reduction{axes: []int{axis}, fn: op.ArgMax}} }

type reduction struct {
	axes []int
	fn   op.Fn
	mean bool
}

func (r reduction) title() string {
	switch {
	case r.fn == op.ArgMax:
		return "argmax"
	case r.mean:
		return "mean"
	}
	return "sum"
}

// plan returns the result, the axes that it lacks, and the factor on the sum.
func (r reduction) plan(c *core.Call, x *op.Desc) (out op.Desc, gone [op.MaxRank]bool, factor float64) {
	for _, given := range r.axes {
		axis, e := x.Axis(given)
		if c.Fail(e); gone[axis] {
			c.Failf(errs.ErrArgument, "axes %v name axis %d twice", slices.Clone(r.axes), axis)
		}
		gone[axis] = true
	}
	shape, count := make([]int, 0, op.MaxRank), 1
	for axis, n := range x.Shape[:x.Rank] {
		if gone[axis] = gone[axis] || len(r.axes) == 0; !gone[axis] {
			shape = append(shape, n)
		} else if r.mean {
			count *= n
		}
	}
	return op.Dense(x.DType, op.ChannelsFirst, shape...), gone, 1 / float64(count)
}

// restore gives a bound operand the axes that it lacks, with size 1.
func restore(c *core.Call, slot op.Slot, gone [op.MaxRank]bool) {
	for axis, lacking := range gone {
		if lacking && c.OK() {
			c.Operands[slot] = c.Operands[slot].Insert(axis)
		}
	}
}

func (r reduction) forward(q cudnn.Queue, name string, y, x *tensor.Tensor) *tensor.Tensor {
	c := core.Begin(q, op.Reduce, r.title(), name)
	in := float(c, op.A, x)
	out, gone, factor := r.plan(c, in)
	if c.Fn, c.Scalars[0] = r.fn, factor; r.fn == op.ArgMax && c.OK() {
		if c.Axis, out.DType = slices.Index(gone[:], true), op.Int64; in.Shape[c.Axis] == 0 {
			c.Failf(errs.ErrShape, "axis %d of input %v is empty, so it has no maximum", c.Axis, in.Dims())
		}
	}
	t := output(c, op.Out, y, out)
	restore(c, op.Out, gone)
	return public(c.Result(t))
}

func (r reduction) backward(q cudnn.Queue, name string, dx, dy, x *tensor.Tensor) *tensor.Tensor {
	c := core.Begin(q, op.Map, r.title(), name)
	if r.fn == op.ArgMax {
		c.Failf(errs.ErrArgument, "a position has no gradient: train on the values that it is taken from")
	}
	in := shapeOnly(c, x)
	out, gone, factor := r.plan(c, in)
	c.Fn, c.Scalars[1] = op.Affine, factor
	expect(c, "dy", c.Use(op.A, raw(dy)), &out)
	t := output(c, op.Out, dx, like(in))
	restore(c, op.A, gone)
	stretch(c, in)
	return public(c.Result(t))
}

// Softmax returns exp(x) divided by its sum along an axis.
func Softmax(q cudnn.Queue, x *tensor.Tensor, axis int) *tensor.Tensor {
	return softmax{axis: axis}.forward(q, "", nil, x)
}

// SoftmaxLayer returns [Softmax] as a layer.
func SoftmaxLayer(axis int) *Op { return &Op{rule: softmax{axis: axis}} }

// LogSoftmax returns the logarithm of [Softmax], without overflow.
func LogSoftmax(q cudnn.Queue, x *tensor.Tensor, axis int) *tensor.Tensor {
	return softmax{axis: axis, log: true}.forward(q, "", nil, x)
}

// LogSoftmaxLayer returns [LogSoftmax] as a layer.
func LogSoftmaxLayer(axis int) *Op { return &Op{rule: softmax{axis: axis, log: true}} }

type softmax struct {
	axis int
	log  bool
}

func (s softmax) title() string {
	if s.log {
		return "log_softmax"
	}
	return "softmax"
}

func (s softmax) begin(q cudnn.Queue, name string, slot op.Slot, t *tensor.Tensor) (*core.Call, op.Desc) {
	c := core.Begin(q, op.Softmax, s.title(), name)
	d := float(c, slot, t)
	axis, e := d.Axis(s.axis)
	c.Fail(e)
	c.Axis = axis
	c.Set(op.Logarithm, s.log)
	return c, like(d)
}

func (s softmax) forward(q cudnn.Queue, name string, y, x *tensor.Tensor) *tensor.Tensor {
	c, out := s.begin(q, name, op.X, x)
	return public(c.Result(output(c, op.Y, y, out)))
}

func (s softmax) backward(q cudnn.Queue, name string, dx, dy, y *tensor.Tensor) *tensor.Tensor {
	c, out := s.begin(q, name, op.Y, y)
	c.Set(op.Gradient, true)
	matching(c, op.DY, dy, out)
	return public(c.Result(output(c, op.DX, dx, out)))
}
