package main

import (
	"cmp"
	"context"
	_ "embed"
	"math"
	"slices"

	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/examples/internal/cuda"
	"github.com/safednn/safednn/tensor"
)

//go:embed axpy.ptx
var axpyPTX string

// Session is a toy framework with its own memory, stream, kernel and autograd. Its first error sticks.
type Session struct {
	arena  *arena
	axpy   cuda.Kernel
	stream *cudnn.Stream

	scope      *cudnn.Scope // owns the views of the step in progress
	tape       []func() error
	parameters []*Var
	err        error
}

// Var is a value with its gradient, which is absent for data.
type Var struct{ value, grad Array }

// NewSession returns a session that lasts as long as dev.
func NewSession(dev *cudnn.Device) (s *Session, err error) {
	s = new(Session)
	gpu := dev.Info().Context
	if s.arena, err = newArena(gpu, 64<<20); err != nil {
		return nil, err
	}
	options := []cudnn.StreamOption{cudnn.WorkspaceFrom(s.arena)}
	if gpu != 0 {
		own, err := cuda.NewStream(gpu)
		if err == nil {
			s.axpy, err = cuda.Load(gpu, axpyPTX, "axpy")
		}
		if err != nil {
			return nil, err
		}
		options = append(options, cudnn.AdoptStream(own))
	}
	if s.stream, err = dev.NewStream(options...); err != nil {
		return nil, err
	}
	s.scope = s.stream.Scope()
	return s, nil
}

// do runs f under the name and the line of the user, who called do's caller. It does the same for a backward pass.
func (s *Session) do(name string, forward, backward func() error) {
	site := cudnn.Caller(2)
	labelled := func(f func() error) error {
		s.scope.Label(name, site)
		return f()
	}
	if s.err == nil {
		s.err = labelled(forward)
	}
	if backward != nil {
		s.tape = append(s.tape, func() error { return labelled(backward) })
	}
}

func (s *Session) zeros(shape ...int) Array {
	a := s.arena.newArray(s.scope, shape...)
	if err := tensor.Fill(s.scope, a.view, 0); err != nil {
		a.view = tensor.Failed(s.scope, err)
	}
	return a
}

func (s *Session) newVar(shape ...int) Var {
	return Var{s.arena.newArray(s.scope, shape...), s.zeros(shape...)}
}

// add is the framework's own kernel: y += a * x.
func (s *Session) add(y Array, a float32, x Array) error {
	kernel := tensor.Kernel{Name: "axpy", Reads: []*tensor.Tensor{x.view}, Writes: []*tensor.Tensor{y.view}}
	return tensor.Launch(s.scope, kernel, func(raw tensor.Raw) error {
		if n := y.view.Len(); raw.Context != 0 {
			return s.axpy.Launch(raw.Stream, n, y.view.Address(), x.view.Address(), uintptr(math.Float32bits(a)), uintptr(n))
		}
		for i, v := range x.host {
			y.host[i] += a * v
		}
		return nil
	})
}

// Data returns a constant.
func (s *Session) Data(values []float32, shape ...int) *Var {
	v := new(Var)
	s.do("data", func() error {
		v.value = s.arena.newArray(s.scope, shape...)
		return tensor.CopyFrom(s.scope, v.value.view, values)
	}, nil)
	return v
}

// Parameter returns a value that Step trains.
func (s *Session) Parameter(values []float32, shape ...int) *Var {
	v := new(Var)
	s.do("parameter", func() error {
		*v = s.newVar(shape...)
		return tensor.CopyFrom(s.scope, v.value.view, values)
	}, nil)
	s.parameters = append(s.parameters, v)
	return v
}

// Conv returns the convolution of x with the parameter w, at x's size.
func (s *Session) Conv(name string, x, w *Var) *Var {
	y, cfg := new(Var), conv.Config{Same: true}
	s.do(name, func() error {
		shape := x.value.view.Shape()
		shape[1] = w.value.view.Dim(0)
		*y = s.newVar(shape...)
		return conv.Forward(s.scope, y.value.view, x.value.view, w.value.view, cfg)
	}, func() error {
		g := conv.Gradients{DX: x.grad.view, DWeight: w.grad.view, AccumulateDX: x.grad.view != nil, AccumulateDWeight: true}
		return conv.Backward(s.scope, g, y.grad.view, x.value.view, w.value.view, cfg)
	})
	return y
}

// NormReLU returns ReLU of x's batch norm.
func (s *Session) NormReLU(name string, x *Var) *Var {
	y, cfg := new(Var), batchnorm.Config{Training: true, ReLU: true}
	s.do(name, func() error {
		*y = s.newVar(x.value.view.Shape()...)
		channels := x.value.view.Dim(1)
		cfg.Mean, cfg.InvStd = s.arena.newArray(s.scope, channels).view, s.arena.newArray(s.scope, channels).view
		return batchnorm.Forward(s.scope, y.value.view, x.value.view, cfg)
	}, func() error {
		return batchnorm.Backward(s.scope, batchnorm.Gradients{DX: x.grad.view, AccumulateDX: true}, y.grad.view, x.value.view, cfg)
	})
	return y
}

// Step takes one step of gradient descent on the mean squared error between model's result and a target of its shape.
func (s *Session) Step(ctx context.Context, rate float32, model func() *Var, target *Var) (loss float32, err error) {
	outer, top := s.scope, s.arena.top
	s.scope = outer.Scope()
	y := model()
	s.do("loss", func() error {
		if err := cmp.Or(tensor.Copy(s.scope, y.grad.view, y.value.view), s.add(y.grad, -1, target.value)); err != nil {
			return err
		}
		residuals, err := tensor.ToSlice[float32](ctx, s.scope, y.grad.view)
		for _, r := range residuals {
			loss += r * r / float32(len(residuals))
		}
		return err
	}, nil)
	for _, backward := range slices.Backward(s.tape) {
		if s.err == nil {
			s.err = backward()
		}
	}
	for _, p := range s.parameters {
		s.do("update", func() error {
			return cmp.Or(s.add(p.value, -2*rate/float32(y.value.view.Len()), p.grad), tensor.Fill(s.scope, p.grad.view, 0))
		}, nil)
	}
	err = cmp.Or(s.err, s.scope.Close())
	s.scope, s.arena.top, s.tape, s.err = outer, top, nil, nil
	return loss, err
}
