// Package gorgonia joins safednn to gorgonia.org/cu and gorgonia.org/cu/dnn. Their contexts, streams and memory go in
// and out without a copy, their descriptors become parameters, and a [Guard] checks and records their cuDNN calls.
//
// Like cu, it links against CUDA, and exits at import if there is no driver. On cuDNN 9 or CUDA 13, build with
// compat.h. Package dense, for gorgonia.org/tensor, needs neither.
package gorgonia

import (
	"unsafe"

	"gorgonia.org/cu"
	dnn "gorgonia.org/cu/dnn"

	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/gorgonia/internal/descriptor"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// handle is a type of cu's whose only field, which it does not export, is CUDA's handle.
type handle interface{ cu.CUContext | cu.Stream }

func unwrap[T handle](h T) uintptr { return *(*uintptr)(unsafe.Pointer(&h)) }
func rewrap[T handle](h uintptr) T { return *(*T)(unsafe.Pointer(&h)) }

// AdoptContext is [cudnn.AdoptContext] for a context of cu's. That of a *cu.Ctx is its CUDAContext.
func AdoptContext(context cu.CUContext) cudnn.Option { return cudnn.AdoptContext(unwrap(context)) }

// AdoptStream is [cudnn.AdoptStream] for a stream of cu's. cu.NoStream is the default stream, on which cu/dnn runs.
func AdoptStream(stream cu.Stream) cudnn.StreamOption { return cudnn.AdoptStream(unwrap(stream)) }

// Context returns the context in which dev works. It stays dev's, so do not destroy it.
func Context(dev *cudnn.Device) cu.CUContext { return rewrap[cu.CUContext](dev.Info().Context) }

// Stream returns the stream that [tensor.Launch] has lent, for launching a cu.Function.
func Stream(raw tensor.Raw) cu.Stream { return rewrap[cu.Stream](raw.Stream) }

// Memory is a device address as a dnn.Memory. Convert a cu.DevicePtr to it, or the address of a tensor.
type Memory uintptr

// Uintptr returns the address.
func (m Memory) Uintptr() uintptr { return uintptr(m) }

// IsNativelyAccessible returns false: Go cannot read it.
func (Memory) IsNativelyAccessible() bool { return false }

func addressOf(m dnn.Memory) uintptr {
	if m == nil {
		return 0
	}
	return m.Uintptr()
}

// Wrap is [tensor.Wrap] with the dtype, shape and strides of a descriptor.
func Wrap(q cudnn.Queue, desc *dnn.TensorDescriptor, m dnn.Memory) *tensor.Tensor {
	return described(desc, m).wrap(q)
}

// WrapFilter is [Wrap] for a convolution's weight.
func WrapFilter(q cudnn.Queue, desc *dnn.Filter, m dnn.Memory) *tensor.Tensor {
	return filter(desc, m).wrap(q)
}

// Config returns the settings with which package conv computes the same as desc.
func Config(desc *dnn.Convolution) (conv.Config, error) {
	s, e := descriptor.Convolution(desc)
	switch {
	case e != nil:
		return conv.Config{}, e
	case s.Flipped:
		return conv.Config{}, errs.New(errs.ErrNotSupported,
			"the mode is dnn.StandardConvolution, and package conv cross-correlates: reverse the filter's spatial axes, and use dnn.CrossCorrelation")
	}
	return conv.Config{Stride: s.Stride, Padding: s.Padding, Dilation: s.Dilation, Groups: s.Groups, NoTF32: !s.TF32}, nil
}

// operand is a descriptor with its memory.
type operand struct {
	op.Desc
	address  uintptr
	optional bool // it may be null
	err      *errs.Error
}

func described(desc *dnn.TensorDescriptor, m dnn.Memory) operand {
	d, e := descriptor.Tensor(desc)
	return operand{Desc: d, address: addressOf(m), err: e}
}

func filter(desc *dnn.Filter, m dnn.Memory) operand {
	d, e := descriptor.Filter(desc)
	return operand{Desc: d, address: addressOf(m), err: e}
}

func (o operand) wrap(q cudnn.Queue) *tensor.Tensor {
	if o.err != nil {
		return tensor.Failed(q, o.err)
	}
	extent := 1 // cuDNN describes no empty tensor
	for axis := range o.Rank {
		extent += (o.Shape[axis] - 1) * o.Strides[axis]
	}
	return tensor.Wrap(q, o.address, o.DType, tensor.ChannelsFirst, extent).Strided(o.Dims(), o.Strides[:o.Rank])
}
