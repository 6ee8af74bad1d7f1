package gorgonia

import (
	dnn "gorgonia.org/cu/dnn"

	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
)

// norm is a batch norm being described.
type norm struct {
	*call
	mode    dnn.BatchNormMode
	vectors operand // what the parameters and statistics share
}

func (g *Guard) beginNorm(mode dnn.BatchNormMode, flags op.Flag, vectors *dnn.TensorDescriptor, eps, momentum float64) norm {
	c := norm{g.begin(op.BatchNorm, "batchnorm"), mode, described(vectors, nil)}
	c.Flags, c.Scalars[0], c.Scalars[1] = flags, eps, momentum
	// cuDNN's [1,C,1,1] is our [C]. Any other shape stays, and is refused with its numbers.
	if v := &c.vectors; v.Shape[0] == 1 && (v.Len() == v.Shape[1] || mode == dnn.PerActivation) {
		v.Desc = op.Dense(v.DType, op.ChannelsFirst, v.Len())
	}
	return c
}

func (c norm) activation(slot op.Slot, desc *dnn.TensorDescriptor, m dnn.Memory) {
	o := described(desc, m)
	if c.mode == dnn.PerActivation && o.err == nil { // every position is a channel
		if !o.IsDense() {
			c.Failf(errs.ErrLayout, "%s %v has padded strides: in mode dnn.PerActivation the guard needs dense ones", c.Role(slot), o.Dims())
		}
		o.Desc = op.Dense(o.DType, op.ChannelsFirst, o.Shape[0], o.Len()/o.Shape[0])
	}
	c.bind(slot, o)
}

const required, optional = false, true

// pair binds two vectors.
func (c norm) pair(mayBeNull bool, a op.Slot, first dnn.Memory, b op.Slot, second dnn.Memory) {
	c.bind(a, operand{c.vectors.Desc, addressOf(first), mayBeNull, c.vectors.err})
	c.bind(b, operand{c.vectors.Desc, addressOf(second), mayBeNull, c.vectors.err})
}

// BatchNormalizationForwardInference guards the dnn.Context method of that name.
func (g *Guard) BatchNormalizationForwardInference(mode dnn.BatchNormMode, alpha, beta float64,
	xDesc *dnn.TensorDescriptor, x dnn.Memory, yDesc *dnn.TensorDescriptor, y dnn.Memory,
	vectorDesc *dnn.TensorDescriptor, scale, bias, mean, variance dnn.Memory, eps float64,
) error {
	c := g.beginNorm(mode, 0, vectorDesc, eps, op.DefaultMomentum)
	c.activation(op.X, xDesc, x)
	c.activation(op.Y, yDesc, y)
	c.pair(required, op.W, scale, op.Bias, bias)
	c.pair(required, op.RunningMean, mean, op.RunningVar, variance)
	return c.run(c.CheckBatchNorm, "cudnnBatchNormalizationForwardInference", func() error {
		return g.handle.BatchNormalizationForwardInference(mode, alpha, beta, xDesc, x, yDesc, y, vectorDesc, scale, bias, mean, variance, eps)
	})
}

// BatchNormalizationForwardTraining guards the dnn.Context method of that name.
func (g *Guard) BatchNormalizationForwardTraining(mode dnn.BatchNormMode, alpha, beta float64,
	xDesc *dnn.TensorDescriptor, x dnn.Memory, yDesc *dnn.TensorDescriptor, y dnn.Memory,
	vectorDesc *dnn.TensorDescriptor, scale, bias dnn.Memory, momentum float64, runningMean, runningVariance dnn.Memory,
	eps float64, savedMean, savedInvStd dnn.Memory,
) error {
	c := g.beginNorm(mode, op.Training, vectorDesc, eps, momentum)
	c.activation(op.X, xDesc, x)
	c.activation(op.Y, yDesc, y)
	c.pair(required, op.W, scale, op.Bias, bias)
	c.pair(optional, op.RunningMean, runningMean, op.RunningVar, runningVariance)
	c.pair(optional, op.Mean, savedMean, op.InvStd, savedInvStd)
	return c.run(c.CheckBatchNorm, "cudnnBatchNormalizationForwardTraining", func() error {
		return g.handle.BatchNormalizationForwardTraining(mode, alpha, beta, xDesc, x, yDesc, y, vectorDesc, scale, bias,
			momentum, orNull(runningMean), orNull(runningVariance), eps, orNull(savedMean), orNull(savedInvStd))
	})
}

// BatchNormalizationBackward guards the dnn.Context method of that name.
func (g *Guard) BatchNormalizationBackward(mode dnn.BatchNormMode, alphaData, betaData, alphaParams, betaParams float64,
	xDesc *dnn.TensorDescriptor, x dnn.Memory, dyDesc *dnn.TensorDescriptor, dy dnn.Memory, dxDesc *dnn.TensorDescriptor, dx dnn.Memory,
	vectorDesc *dnn.TensorDescriptor, scale, dScale, dBias dnn.Memory, eps float64, savedMean, savedInvStd dnn.Memory,
) error {
	c := g.beginNorm(mode, op.Training|op.Gradient, vectorDesc, eps, op.DefaultMomentum)
	c.Set(op.Accumulate, betaData != 0)
	c.Set(op.AccumulateDW|op.AccumulateDB, betaParams != 0)
	c.activation(op.X, xDesc, x)
	c.activation(op.DY, dyDesc, dy)
	c.activation(op.DX, dxDesc, dx)
	c.bind(op.W, operand{c.vectors.Desc, addressOf(scale), required, c.vectors.err})
	c.pair(required, op.DW, dScale, op.DBias, dBias)
	c.pair(optional, op.Mean, savedMean, op.InvStd, savedInvStd)
	check := func() *errs.Error {
		o := c.Op
		if o.Ptr[op.Mean] == 0 && o.Ptr[op.InvStd] == 0 { // cuDNN then computes them again
			o.Operands[op.Mean], o.Operands[op.InvStd] = c.vectors.Desc, c.vectors.Desc
		}
		return o.CheckBatchNorm()
	}
	return c.run(check, "cudnnBatchNormalizationBackward", func() error {
		return g.handle.BatchNormalizationBackward(mode, alphaData, betaData, alphaParams, betaParams, xDesc, x, dyDesc, dy, dxDesc, dx,
			vectorDesc, scale, dScale, dBias, eps, orNull(savedMean), orNull(savedInvStd))
	})
}
