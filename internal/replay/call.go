package replay

import (
	"cmp"
	"context"
	"math"
	"slices"

	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/casefile"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// Values are operands on the host, in logical order. An absent one is nil.
type Values [op.Slots][]float64

// Call is a case with its operands on a device.
type Call struct {
	*casefile.Case
	Tensors [op.Slots]*tensor.Tensor

	q    cudnn.Queue
	mask *tensor.Tensor // if set, it stands for y in the derivative of a ReLU
}

// New makes a case's operands in q. Inputs that are not given are seeded random values, and outputs start as NaN.
func New(q cudnn.Queue, c *casefile.Case, given *Values) (*Call, error) {
	descs, e := c.Descs()
	if e != nil {
		return nil, e
	}
	call := &Call{Case: c, q: q}
	for s := range op.Slots {
		if v := c.Operands[casefile.Names[s]]; descs[s].Present() && v.SameAs == "" {
			call.Tensors[s] = place(q, &descs[s], v.Offset)
			if err := call.fill(s, given[s]); err != nil {
				return nil, err
			}
		}
	}
	for s := range op.Slots {
		if other := c.Operands[casefile.Names[s]].SameAs; descs[s].Present() && other != "" {
			call.Tensors[s] = call.Tensors[slices.Index(casefile.Names[:], other)]
		}
	}
	return call, nil
}

func place(q cudnn.Queue, d *op.Desc, offset int) *tensor.Tensor {
	end := offset + d.Bytes()/d.DType.Size()
	return tensor.Empty(q, d.DType, tensor.ChannelsFirst, end).Slice(0, offset, end).Strided(d.Dims(), d.Strides[:d.Rank])
}

func (c *Call) fill(s op.Slot, given []float64) error {
	t, seed := c.Tensors[s], uint64(s)
	switch {
	case t.Err() == nil && (s >= op.Scale && s != op.Own || s == op.X && c.takesGaps()):
		return c.fillExtra(s, given)
	case t.Err() != nil || !(*core.Tensor)(t).Desc().IsDense(): // the call will refuse it
		return t.Err()
	case given != nil && c.Reads(s):
		return tensor.CopyFrom(c.q, t, given)
	case !t.DType().IsFloat():
		return tensor.Fill(c.q, t, 0)
	case !c.Reads(s):
		return tensor.Fill(c.q, t, math.NaN())
	case s == op.RunningVar:
		return tensor.FillUniform(c.q, t, 0.5, 1.5, seed)
	}
	return tensor.FillNormal(c.q, t, 0, 1, seed)
}

// Reads reports whether an operand's values matter to the results.
func (c *Call) Reads(s op.Slot) bool {
	return !c.Writes(s) || s == op.RunningMean || s == op.RunningVar || s == op.State || slices.Contains(c.Accumulate, casefile.Names[s])
}

// Writes reports whether an operand is a result. The running statistics are, also where they stay as they were.
func (c *Call) Writes(s op.Slot) bool {
	return s < op.Extra && !slices.Contains([]op.Slot{op.X, op.W, op.Bias, op.Residual, op.DY, op.Scale, op.Shift}, s)
}

// Fetch waits for the operands that pass the test, and copies them to the host.
func (c *Call) Fetch(ctx context.Context, test func(op.Slot) bool) (values *Values, err error) {
	values = new(Values)
	for s := range op.Slots {
		if c.Tensors[s] != nil && test(s) && err == nil {
			values[s], err = tensor.ToSlice[float64](ctx, c.q, c.Tensors[s])
		}
	}
	return values, err
}

// Run queues the forward pass, and the backward pass if the case has one.
func (c *Call) Run() error {
	if len(c.Epilogue) > 0 || len(c.Prologue) > 0 {
		return c.fused()
	}
	if c.Op == casefile.BatchNorm {
		return c.batchNorm()
	}
	return c.convolve()
}

// RunOn is Run on another queue, such as that of a capture.
func (c *Call) RunOn(q cudnn.Queue) error {
	moved := *c
	moved.q = q
	return moved.Run()
}

func (c *Call) accumulates() (dx, dweight, dbias bool) {
	return c.Reads(op.DX), c.Reads(op.DW), c.Reads(op.DBias)
}

func (c *Call) convolve() error {
	t, g := &c.Tensors, c.Geometry()
	cfg := conv.Config{
		Stride: g.Stride, Padding: g.Padding, PaddingEnd: g.PaddingEnd, Dilation: g.Dilation, OutputPadding: g.OutputPadding,
		Groups: g.Groups, Transposed: c.Op == casefile.ConvTranspose, Bias: t[op.Bias], Residual: t[op.Residual], ReLU: c.ReLU,
		Deterministic: c.Deterministic, NoTF32: c.TF32 != nil && !*c.TF32,
	}
	if t[op.Y] != nil {
		if err := conv.Forward(c.q, t[op.Y], t[op.X], t[op.W], cfg); err != nil || !c.Backward {
			return err
		}
	}
	dy := t[op.DY]
	if cfg.ReLU {
		cfg.ReLU, dy = false, nn.ReLUBackward(c.q, dy, cmp.Or(c.mask, t[op.Y]))
	}
	grads := conv.Gradients{DX: t[op.DX], DWeight: t[op.DW], DBias: t[op.DBias]}
	grads.AccumulateDX, grads.AccumulateDWeight, grads.AccumulateDBias = c.accumulates()
	return conv.Backward(c.q, grads, dy, t[op.X], t[op.W], cfg)
}

func (c *Call) batchNorm() error {
	t := &c.Tensors
	cfg := batchnorm.Config{
		Weight: t[op.W], Bias: t[op.Bias], Residual: t[op.Residual], ReLU: c.ReLU, Training: c.Training,
		RunningMean: t[op.RunningMean], RunningVar: t[op.RunningVar], NumBatchesTracked: t[op.State],
		Mean: t[op.Mean], InvStd: t[op.InvStd], Output: c.mask, Eps: c.Eps, Momentum: c.Momentum, Cumulative: c.Cumulative,
	}
	if err := batchnorm.Forward(c.q, t[op.Y], t[op.X], cfg); err != nil || !c.Backward {
		return err
	}
	if c.Residual && c.mask == nil {
		cfg.Output = t[op.Y]
	}
	grads := batchnorm.Gradients{DX: t[op.DX], DWeight: t[op.DW], DBias: t[op.DBias], DResidual: t[op.DResidual]}
	grads.AccumulateDX, grads.AccumulateDWeight, grads.AccumulateDBias = c.accumulates()
	return batchnorm.Backward(c.q, grads, t[op.DY], t[op.X], cfg)
}
