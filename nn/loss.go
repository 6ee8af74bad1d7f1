package nn

import (
	"slices"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// CrossEntropy returns the mean softmax cross-entropy of logits, which are N, C and any further axes, and its gradient.
// The labels are integers with the shape of the logits less C. One that is out of range is left out, and is an error
// at the stream's next wait; optimizer steps that are queued before that wait change nothing.
//
// Every loss has no axes, is float32 for half types, and takes the options [Name], [Summed], [NoGradient] and [LossTo].
// This one also takes [ClassWeights], [IgnoreIndex] and [LabelSmoothing].
func CrossEntropy(q cudnn.Queue, logits, labels *tensor.Tensor, opts ...Option) (loss, grad *tensor.Tensor) {
	s := settings{ignored: -100}
	c := configure(q, op.CrossEntropy, "cross_entropy", &s, opts, "Summed", "NoGradient", "LossTo", "ClassWeights", "IgnoreIndex", "LabelSmoothing")
	c.Scalars[0], c.Scalars[1] = float64(s.ignored), s.smoothing
	c.Set(op.Averaged, !s.summed)
	x, index := float(c, op.X, logits), integer(c, labels)
	switch {
	case !c.OK():
	case x.Rank < 2 || x.Shape[1] == 0:
		c.Failf(errs.ErrShape, "the logits %v must be N, C and any further axes, with at least one class", x.Dims())
	case index.Rank != x.Rank-1 || index.Shape[0] != x.Shape[0] || !slices.Equal(index.Shape[1:index.Rank], x.Shape[2:x.Rank]):
		c.Failf(errs.ErrShape, "the labels are %v, but must be %v for the logits %v: give one class number for each position",
			index.Dims(), slices.Delete(x.Dims(), 1, 2), x.Dims())
	case !(s.smoothing >= 0 && s.smoothing <= 1):
		c.Failf(errs.ErrArgument, "the label smoothing is %g: it must be from 0 to 1", s.smoothing)
	}
	perChannel(c, op.W, s.weight, x)
	loss, grad = s.results(c, x)
	return s.outcome(public(c.Result(raw(loss))), grad)
}

// MSE returns the mean squared error of x, and its gradient. The target has x's shape and any dtype.
// See [CrossEntropy] for the options.
func MSE(q cudnn.Queue, x, target *tensor.Tensor, opts ...Option) (loss, grad *tensor.Tensor) {
	var s settings
	return s.pointwise(q, configure(q, op.Reduce, "mse", &s, opts, "Summed", "NoGradient", "LossTo"), op.SquaredError, x, target)
}

// BCEWithLogits is like [MSE] for the binary cross-entropy of the sigmoid of the logits. It also takes [PositiveWeight].
func BCEWithLogits(q cudnn.Queue, logits, target *tensor.Tensor, opts ...Option) (loss, grad *tensor.Tensor) {
	var s settings
	c := configure(q, op.Reduce, "bce_with_logits", &s, opts, "Summed", "NoGradient", "LossTo", "PositiveWeight")
	return s.pointwise(q, c, op.Logistic, logits, target)
}

// results binds a loss of x and its gradient.
func (s *settings) results(c *core.Call, x *op.Desc) (loss, grad *tensor.Tensor) {
	loss = public(output(c, op.Y, s.loss, op.Dense(op.Accumulator(x.DType), op.ChannelsFirst)))
	if !s.noGradient {
		grad = public(output(c, op.DX, s.grad, like(x)))
	}
	return loss, grad
}

// outcome gives the gradient the loss's error, so that either can be checked.
func (s *settings) outcome(loss, grad *tensor.Tensor) (_, _ *tensor.Tensor) {
	if failed(loss) && !s.noGradient {
		return loss, loss
	}
	return loss, grad
}

// pointwise computes a loss that is a sum over elements.
func (s *settings) pointwise(q cudnn.Queue, c *core.Call, fn op.Fn, x, target *tensor.Tensor) (loss, grad *tensor.Tensor) {
	c.Fn = fn
	in, want, weight := float(c, op.A, x), c.Use(op.B, raw(target)), c.Maybe(op.C, raw(s.weight))
	if c.OK() && !want.SameShape(in) {
		c.Failf(errs.ErrShape, "the target is %v and the input %v: make them match with Reshape or Expand", want.Dims(), in.Dims())
	}
	if _, ok := weight.Broadcast(in); c.OK() && !ok {
		c.Failf(errs.ErrShape, "the positive weight %v does not broadcast to the input %v: from the last axis on, each size must match or be 1",
			weight.Dims(), in.Dims())
	}
	factor := 1.0
	if !s.summed {
		factor /= float64(in.Len())
	}
	loss, grad = s.results(c, in)
	stretch(c, in)
	c.Scalars[0], c.Operands[op.Out], c.Operands[op.DX] = factor, ranked(c.Operands[op.Out], in.Rank), op.Desc{}
	title := c.Title
	if loss = public(c.Result(raw(loss))); failed(loss) || s.noGradient {
		return s.outcome(loss, grad)
	}

	c = core.Begin(q, op.Map, title, s.name)
	c.Fn, c.Flags, c.Scalars[1] = fn, op.Gradient, factor
	c.Use(op.A, raw(x))
	c.Use(op.B, raw(target))
	c.Maybe(op.C, raw(s.weight))
	c.Use(op.Out, raw(grad))
	stretch(c, desc(x))
	if grad = settle(q, s.grad, grad, c.Run()); failed(grad) {
		return grad, grad
	}
	return loss, grad
}
