package replay

import (
	"cmp"
	"slices"

	"github.com/safednn/safednn/internal/casefile"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// fused runs a case with a prologue or an epilogue. No public operator takes one, so this makes the call that the graph's fuser would.
func (c *Call) fused() error {
	steps, err := c.Steps()
	if err != nil {
		return errs.New(errs.ErrArgument, `key "epilogue": %w`, err)
	}
	var call *core.Call
	if c.Op == casefile.BatchNorm {
		call = c.beginBatchNorm()
	} else {
		call = c.beginConv()
	}
	if c.ReLU {
		call.Fn = op.ReLU
	}
	call.Set(op.Rectified, slices.Contains(c.Prologue, casefile.Rectify))
	for s := op.Scale; s < op.Slots; s++ {
		call.Maybe(s, (*core.Tensor)(c.Tensors[s]))
	}
	if call.OK() {
		call.Epilogue = op.NewEpilogue(c.Tensors[op.Y].DType(), steps...)
		call.Fail(call.CheckFusion())
	}
	return call.Run()
}

// takesGaps reports whether x may have any strides.
func (c *Call) takesGaps() bool { return c.Op == casefile.Conv && len(c.Prologue)+len(c.Epilogue) > 0 }

func (c *Call) beginConv() *core.Call {
	kind, transposed := op.ConvForward, c.Op == casefile.ConvTranspose
	if transposed {
		kind = op.ConvData
	}
	call := core.Begin(c.q, kind, op.ConvTitle(len(c.Weight), transposed), "")
	call.Set(op.Transposed, transposed)
	call.Set(op.Deterministic, call.Has(op.Deterministic) || c.Deterministic)
	call.Set(op.TF32, call.Has(op.TF32) && (c.TF32 == nil || *c.TF32))
	for _, s := range []op.Slot{op.X, op.W, op.Y, op.Bias, op.Residual} {
		call.Maybe(s, (*core.Tensor)(c.Tensors[call.CallerSlot(s)]))
	}
	g := c.Geometry()
	call.SetGeometry(&g)
	if call.OK() {
		dense := call.Op
		loosen := func(s op.Slot, anyStrides bool) {
			if d := &dense.Operands[s]; anyStrides {
				*d = d.Like(d.DType, op.ChannelsFirst)
			}
		}
		loosen(op.X, c.takesGaps())
		loosen(kind.Output(), len(c.Epilogue) > 0)
		_, e := dense.CheckConv(&g)
		call.Fail(e)
	}
	return call
}

func (c *Call) beginBatchNorm() *core.Call {
	call := core.Begin(c.q, op.BatchNorm, "batchnorm", "")
	call.Scalars[0], call.Scalars[1] = *cmp.Or(c.Eps, new(op.DefaultEps)), *cmp.Or(c.Momentum, new(op.DefaultMomentum))
	for _, s := range []op.Slot{op.X, op.W, op.Y, op.Bias, op.Residual, op.RunningMean, op.RunningVar} {
		call.Maybe(s, (*core.Tensor)(c.Tensors[s]))
	}
	if call.OK() {
		call.Fail(call.CheckBatchNorm())
	}
	return call
}

// fillExtra fills an input of the prologue or the epilogue. Along an axis on which it is broadcast, it takes the first of the given values.
func (c *Call) fillExtra(s op.Slot, given []float64) error {
	sc := c.q.Scope()
	defer sc.Close() //nolint:errcheck // Copy returns its errors
	to := c.Tensors[s]
	var from *tensor.Tensor
	if given != nil {
		from = tensor.FromSlice(sc, given, to.Shape()...)
	} else {
		from = tensor.Randn(sc, tensor.Float32, uint64(s), to.Shape()...)
	}
	for axis, stride := range to.Strides() {
		if stride == 0 && to.Dim(axis) > 1 {
			to, from = to.Slice(axis, 0, 1), from.Slice(axis, 0, 1)
		}
	}
	return tensor.Copy(sc, to, from)
}

// widenEpilogue gives a case in float64 the prologue and the epilogue of c, with float64 in place of each float type.
func (c *Call) widenEpilogue(wide *casefile.Case) {
	wide.Epilogue, wide.Operands = slices.Clone(c.Epilogue), map[string]casefile.Override{}
	for i, step := range wide.Epilogue {
		if t, _ := op.ParseDType(step.DType); t.IsFloat() {
			wide.Epilogue[i].DType = ""
		}
	}
	for _, s := range []op.Slot{op.Scale, op.Shift} {
		if t := c.Tensors[s]; t != nil {
			strides := make([]int, t.Rank())
			strides[0], strides[1] = t.Dim(1), 1
			wide.Operands[casefile.Names[s]] = casefile.Override{Strides: strides}
		}
	}
	for s := op.Extra; s < op.Slots; s++ {
		if t := c.Tensors[s]; t != nil && !t.DType().IsFloat() {
			wide.Operands[casefile.Names[s]] = casefile.Override{DType: t.DType().String()}
		}
	}
}
