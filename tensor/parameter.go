package tensor

import (
	"sync"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
)

// Parameter is a tensor that a model owns, with its gradient. Neither belongs to a scope.
// Layers add to the gradient in their backward pass, and optimizers zero it.
type Parameter struct {
	// Frozen keeps layers from computing the gradient, and optimizers from changing the value.
	Frozen bool

	buffer      bool
	mu          sync.Mutex
	wideGrad    bool
	value, grad *Tensor
}

// NewParameter takes the dense float tensor t out of its scope, to be trained.
func NewParameter(t *Tensor) *Parameter {
	p := &Parameter{value: t}
	t.core().MakeParameter(p)
	return p
}

// NewBuffer is like [NewParameter] for state that is saved with a model but never trained, such as a running mean.
func NewBuffer(t *Tensor) *Parameter {
	p := NewParameter(t)
	p.buffer = true
	return p
}

// IsBuffer reports whether p came from [NewBuffer].
func (p *Parameter) IsBuffer() bool { return p != nil && p.buffer }

// Trainable reports whether p takes gradients: it is not nil, frozen or a buffer.
func (p *Parameter) Trainable() bool { return p != nil && !p.buffer && !p.Frozen }

// Value returns the tensor, or nil for a nil parameter.
func (p *Parameter) Value() *Tensor {
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.value
}

// Grad returns the gradient, or nil if no backward pass has reached p.
func (p *Parameter) Grad() *Tensor {
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.grad
}

// EnsureGrad returns the gradient for a layer to add to, or nil if p is not trainable.
// The first call makes it, as zeros in the value's layout and, unless [Parameter.WidenGrad] was called, its dtype.
// A capture does not record that.
func (p *Parameter) EnsureGrad(q cudnn.Queue) *Tensor {
	if !p.Trainable() {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.grad != nil {
		return p.grad
	}
	scope, err := core.Resolve(q)
	if err != nil || p.value.Err() != nil || p.value.core().Device() != scope.Device() {
		return p.value // the layer refuses it, with its own name in the error
	}
	c := core.Begin(scope.Lasting(), op.Map, "new gradient", "")
	c.Fn = op.Fill
	dtype := p.value.DType()
	if p.wideGrad {
		dtype = op.Accumulator(dtype)
	}
	grad := c.New(op.Out, p.value.desc().Like(dtype, p.value.Layout()))
	if err := c.Run(); err != nil {
		return Failed(q, err)
	}
	p.grad = (*Tensor)(grad)
	return p.grad
}

// AddGrad adds g, which has the value's shape and any float dtype, to the gradient. It does nothing if p is not trainable.
func (p *Parameter) AddGrad(q cudnn.Queue, g *Tensor) error {
	grad := p.EnsureGrad(q)
	if grad == nil {
		return nil
	}
	c := core.Begin(q, op.Map, "add_grad", "")
	sum, term := c.Use(op.A, grad.core()), c.Use(op.B, g.core())
	c.Use(op.Out, grad.core())
	switch {
	case !c.OK():
	case !term.SameShape(sum):
		c.Failf(errs.ErrShape, "the gradient is %v, but must be %v, as the parameter is", term.Dims(), sum.Dims())
	case !term.DType.IsFloat():
		c.Failf(errs.ErrDType, "the gradient %v is %v: convert it to a float type with tensor.Cast", term.Dims(), term.DType)
	}
	return c.Run()
}

// WidenGrad makes the gradient of a float16 or bfloat16 parameter float32 from now on, so that small terms add up.
// One that exists is converted into a new tensor, so call it before capturing a graph.
func (p *Parameter) WidenGrad(q cudnn.Queue) error {
	if p == nil {
		return errs.New(errs.ErrArgument, "the parameter is nil")
	}
	scope, err := core.Resolve(q)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.grad != nil && p.grad.DType() != op.Accumulator(p.grad.DType()) {
		wide := Cast(core.Public[cudnn.Scope](scope.Lasting()), p.grad, Float32)
		if err := wide.Err(); err != nil {
			return err
		}
		p.grad.Free()
		p.grad = wide
	}
	p.wideGrad = true
	return nil
}

// Replace makes t the value, as when a model is cast or moved. It frees the gradient, and the old value unless t is a view of it.
func (p *Parameter) Replace(t *Tensor) error {
	if p == nil {
		return errs.New(errs.ErrArgument, "the parameter is nil")
	}
	if err := t.Err(); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if t != p.value {
		p.value.core().ReplacedBy(t.core())
		t.core().MakeParameter(p)
		if !t.core().Shares(p.value.core()) {
			p.value.Free()
		}
		p.grad.Free()
		p.value, p.grad = t, nil
	}
	return nil
}

// Free frees the value and the gradient.
func (p *Parameter) Free() {
	p.Value().Free()
	p.Grad().Free()
}

// Saved is what a layer's training pass keeps for its backward pass. Its tensors belong to the scope of that pass.
// A layer keeps no state of its own, so it can be used several times in a step, and by many goroutines.
//
// If a value that the backward pass reads has changed meanwhile, the pass fails with cudnn.ErrStale, and names the line
// that changed it. For that, pass on all three fields of a value that a layer of this module returned.
type Saved struct {
	Layer   any       // the layer that made it
	Tensors []*Tensor // in an order of the layer's own
	Inner   []Saved   // those of the layers inside it, or the layer's own notes
}
