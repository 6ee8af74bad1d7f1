package gorgonia

import (
	dnn "gorgonia.org/cu/dnn"

	"github.com/safednn/safednn/gorgonia/internal/descriptor"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
)

// pass is a convolution's operands, by their shapes: those of the input, the weight and the output.
type pass struct {
	kind           op.Kind
	x, w, y        operand
	desc           *dnn.Convolution
	workspace      dnn.Memory
	workspaceBytes uintptr
	beta           float64
}

func (g *Guard) convolve(p *pass, name string, f func() error) error {
	c := g.begin(p.kind, op.ConvTitle(p.w.Rank, false))
	settings, e := descriptor.Convolution(p.desc)
	c.Fail(e)
	c.Set(op.Deterministic, false)
	c.Set(op.TF32, settings.TF32)
	c.Set(op.Accumulate, p.beta != 0)
	c.bind(op.X, p.x)
	c.bind(op.W, p.w)
	c.bind(op.Y, p.y)
	c.SetGeometry(&settings.Geometry)
	if p.workspaceBytes > 0 {
		d, e := op.NewDesc(op.Uint8, op.ChannelsFirst, []int{int(p.workspaceBytes)})
		c.wrap("workspace", operand{Desc: d, address: addressOf(p.workspace), err: e})
	}
	return c.run(func() *errs.Error {
		_, e := c.CheckConv(&settings.Geometry)
		return e
	}, name, f)
}

// ConvolutionForward guards the dnn.Context method of that name.
func (g *Guard) ConvolutionForward(alpha float64, xDesc *dnn.TensorDescriptor, x dnn.Memory, wDesc *dnn.Filter, w dnn.Memory,
	convDesc *dnn.Convolution, algo dnn.ConvolutionFwdAlgo, workspace dnn.Memory, workspaceBytes uintptr,
	beta float64, yDesc *dnn.TensorDescriptor, y dnn.Memory,
) error {
	p := pass{op.ConvForward, described(xDesc, x), filter(wDesc, w), described(yDesc, y), convDesc, workspace, workspaceBytes, beta}
	return g.convolve(&p, "cudnnConvolutionForward", func() error {
		return g.handle.ConvolutionForward(alpha, xDesc, x, wDesc, w, convDesc, algo, orNull(workspace), workspaceBytes, beta, yDesc, y)
	})
}

// ConvolutionBackwardData guards the dnn.Context method of that name.
func (g *Guard) ConvolutionBackwardData(alpha float64, wDesc *dnn.Filter, w dnn.Memory, dyDesc *dnn.TensorDescriptor, dy dnn.Memory,
	convDesc *dnn.Convolution, algo dnn.ConvolutionBwdDataAlgo, workspace dnn.Memory, workspaceBytes uintptr,
	beta float64, dxDesc *dnn.TensorDescriptor, dx dnn.Memory,
) error {
	p := pass{op.ConvData, described(dxDesc, dx), filter(wDesc, w), described(dyDesc, dy), convDesc, workspace, workspaceBytes, beta}
	return g.convolve(&p, "cudnnConvolutionBackwardData", func() error {
		return g.handle.ConvolutionBackwardData(alpha, wDesc, w, dyDesc, dy, convDesc, algo, orNull(workspace), workspaceBytes, beta, dxDesc, dx)
	})
}

// ConvolutionBackwardFilter guards the dnn.Context method of that name.
func (g *Guard) ConvolutionBackwardFilter(alpha float64, xDesc *dnn.TensorDescriptor, x dnn.Memory, dyDesc *dnn.TensorDescriptor, dy dnn.Memory,
	convDesc *dnn.Convolution, algo dnn.ConvolutionBwdFilterAlgo, workspace dnn.Memory, workspaceBytes uintptr,
	beta float64, dwDesc *dnn.Filter, dw dnn.Memory,
) error {
	p := pass{op.ConvWeight, described(xDesc, x), filter(dwDesc, dw), described(dyDesc, dy), convDesc, workspace, workspaceBytes, beta}
	return g.convolve(&p, "cudnnConvolutionBackwardFilter", func() error {
		return g.handle.ConvolutionBackwardFilter(alpha, xDesc, x, dyDesc, dy, convDesc, algo, orNull(workspace), workspaceBytes, beta, dwDesc, dw)
	})
}
