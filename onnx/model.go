package onnx

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/safednn/safednn/compile"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// Model is an opened ONNX file. Any number of goroutines may run it, on any streams of its device.
type Model struct {
	// Weights has the initializers by their names, for nn.Parameters, nn.Load and optimizers. Running statistics are
	// buffers. Scalars, small integer tensors and settings, such as a Resize's scales, are constants and are not here.
	// Change the parameters, not the map.
	Weights map[string]*tensor.Parameter `nn:",inline"`

	name            string
	dtype           tensor.DType // from the option, or 0
	inputs, outputs []Port
	graph           *graph        `nn:"-"`
	stages          stages        `nn:"-"`
	compiled        *compile.Func `nn:"-"`
	closed          atomic.Bool

	// Arithmetic on shapes runs on a CPU device of the model's own, with the same operators as the rest.
	hostDevice *cudnn.Device
	host       *cudnn.Stream
	stream     *cudnn.Stream // on the model's device, for uploads, which cannot be recorded

	mu       sync.Mutex
	uploaded map[*tensor.Tensor]*tensor.Tensor // each constant, and its copy on the device once it has one
}

// Port is an input or an output, as the file declares it.
type Port struct {
	Name    string
	DType   tensor.DType
	Shape   []int    // with -1 for a size that is not fixed; nil if the file gives no shape
	Symbols []string // for each axis the name of its size, such as "batch", or ""
}

// String returns a text such as `"x" float32 [batch 3 224 224]`.
func (p Port) String() string {
	if p.Shape == nil {
		return fmt.Sprintf("%.200q %v", p.Name, p.DType)
	}
	return fmt.Sprintf("%.200q %v %s", p.Name, p.DType, p.shape())
}

func (p Port) shape() string {
	sizes := make([]string, len(p.Shape))
	for axis, size := range p.Shape {
		sizes[axis] = strconv.Itoa(size)
		if size < 0 {
			sizes[axis] = "?"
		}
		if size < 0 && axis < len(p.Symbols) && p.Symbols[axis] != "" {
			sizes[axis] = strings.Trim(fmt.Sprintf("%.60q", p.Symbols[axis]), `"`)
		}
	}
	return fmt.Sprint(sizes)
}

// Inputs describes the inputs, in the file's order.
func (m *Model) Inputs() []Port { return clonePorts(cmp.Or(m, new(Model)).inputs) }

// Outputs is like [Model.Inputs]. Their types are those that [OutputDType] gives them.
func (m *Model) Outputs() []Port { return clonePorts(cmp.Or(m, new(Model)).outputs) }

func clonePorts(ports []Port) []Port {
	ports = slices.Clone(ports)
	for i, p := range ports {
		ports[i].Shape, ports[i].Symbols = slices.Clone(p.Shape), slices.Clone(p.Symbols)
	}
	return ports
}

// Run queues the model on q, and returns its outputs as new tensors of q's. The inputs may have any strides,
// and may be float32 where the file has a half type. The first call with some shapes compiles the model for them.
//
// Run waits, for as long as ctx lets it, only where a size depends on a tensor's values, as after NonMaxSuppression.
// What follows from such a node is not compiled, and such a model cannot be captured.
func (m *Model) Run(ctx context.Context, q cudnn.Queue, inputs map[string]*tensor.Tensor) (_ map[string]*tensor.Tensor, err error) {
	p, given, err := m.begin(ctx, q, inputs)
	if err != nil {
		return nil, err
	}
	defer func() { err = cmp.Or(err, p.device.Close(), p.host.Close()) }()
	if len(m.stages.eager) > 0 && p.capturing {
		n := m.stages.eager[0]
		return nil, m.refuse(q, errs.New(errs.ErrNotSupported, "%s %q needs values on the host, so the model cannot be captured or compiled again: run it on a stream", n.kind, n.label))
	}
	results, err := m.compiled.CallMany(p.device, given...)
	if err != nil {
		return nil, err
	}
	for i, v := range m.stages.handed {
		p.values[v] = results[i]
		if m.stages.onHost[v] && !v.isOutput {
			p.values[v] = tensor.To(ctx, p.host, results[i])
		}
		if err := p.values[v].Err(); err != nil {
			return nil, err
		}
	}
	if err := p.run(m.stages.eager); err != nil {
		return nil, err
	}
	return p.outputs()
}

// CallMany is [Model.Run] with the inputs and outputs in the file's order, as a compile.Func has them.
func (m *Model) CallMany(q cudnn.Queue, inputs ...*tensor.Tensor) ([]*tensor.Tensor, error) {
	if err := m.usable(); err != nil {
		return nil, err
	}
	if len(inputs) != len(m.inputs) {
		return nil, m.refuse(q, errs.New(errs.ErrArgument, "it takes the inputs %v, and was given %d", m.inputs, len(inputs)))
	}
	named := map[string]*tensor.Tensor{}
	for i, t := range inputs {
		named[m.inputs[i].Name] = t
	}
	outputs, err := m.Run(context.Background(), q, named)
	if err != nil {
		return nil, err
	}
	results := make([]*tensor.Tensor, len(m.outputs))
	for i, port := range m.outputs {
		results[i] = outputs[port.Name]
	}
	return results, nil
}

// firstStage is the function that is compiled.
func (m *Model) firstStage(q cudnn.Queue, inputs []*tensor.Tensor) (results []*tensor.Tensor, err error) {
	p := m.newPass(context.Background(), q)
	defer func() { err = cmp.Or(err, p.host.Close()) }()
	p.bind(inputs)
	if err := p.run(m.stages.compiled); err != nil {
		return nil, err
	}
	for _, v := range m.stages.handed {
		t := p.onDevice(p.values[v])
		if i := slices.Index(m.graph.outputs, v); i >= 0 && !m.stages.readLate[v] { // it must not be read rounded
			t = p.asOutput(t, i)
		}
		results = append(results, tensor.Keep(p.device, t))
	}
	return results, nil
}

// Forward is [Model.Trace] for a model of one input and one output, which makes it a layer: one that can be trained,
// or be part of a compiled function.
func (m *Model) Forward(q cudnn.Queue, x *tensor.Tensor) *tensor.Tensor {
	if err := m.usable(); err != nil {
		return tensor.Failed(q, err)
	}
	if len(m.inputs) != 1 || len(m.outputs) != 1 {
		return tensor.Failed(q, m.refuse(q, errs.New(errs.ErrArgument, "it has %d inputs and %d outputs, and Forward takes one of each: use Trace", len(m.inputs), len(m.outputs))))
	}
	outputs, err := m.Trace(context.Background(), q, map[string]*tensor.Tensor{m.inputs[0].Name: x}, nil)
	if err != nil {
		return tensor.Failed(q, err)
	}
	return outputs[m.outputs[0].Name]
}

// Step is one value that [Model.Trace] computed on the device.
type Step struct {
	Operator string // such as "Conv"
	Node     string // the node's name, with its module
	Output   string // the value's name
	Value    *tensor.Tensor
}

// Trace is [Model.Run] without compiling: it queues one operator after another, as plain Go code would, and every
// intermediate lasts as long as q. Unless visit is nil, it sees each of them.
func (m *Model) Trace(ctx context.Context, q cudnn.Queue, inputs map[string]*tensor.Tensor, visit func(Step)) (_ map[string]*tensor.Tensor, err error) {
	p, _, err := m.begin(ctx, q, inputs)
	if err != nil {
		return nil, err
	}
	defer func() { err = cmp.Or(err, p.host.Close()) }()
	p.visit = visit
	if err := p.run(m.graph.nodes); err != nil {
		return nil, cmp.Or(err, p.device.Close())
	}
	return p.outputs()
}

// Explain says what the compiled part of the model becomes for the inputs, as compile.Func.Explain does.
func (m *Model) Explain(q cudnn.Queue, inputs map[string]*tensor.Tensor) (*compile.Report, error) {
	given, err := m.check(context.Background(), q, inputs)
	if err != nil {
		return nil, err
	}
	return m.compiled.Explain(q, given...)
}

// Profile is [Model.Explain] with each operation's time and floor, as compile.Func.Profile gives them.
func (m *Model) Profile(ctx context.Context, q cudnn.Queue, inputs map[string]*tensor.Tensor) (*compile.Report, error) {
	given, err := m.check(ctx, q, inputs)
	if err != nil {
		return nil, err
	}
	return m.compiled.Profile(ctx, q, given...)
}

// Close frees the weights and all else that the model holds. Outputs stay valid.
func (m *Model) Close() error {
	if m.usable() != nil || m.closed.Swap(true) {
		return nil
	}
	err := m.compiled.Close()
	for _, v := range m.graph.stored {
		v.parameter.Free()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, t := range m.uploaded {
		t.Free()
	}
	return cmp.Or(err, m.stream.Close(), m.hostDevice.Close())
}

func (m *Model) usable() error {
	switch {
	case m == nil || m.graph == nil:
		return errs.New(errs.ErrArgument, "the model is nil or zero: check the error from onnx.Open")
	case m.closed.Load():
		return errs.New(errs.ErrClosed, "model %q is closed", m.name)
	}
	return nil
}

// refuse gives an error the model's name and the caller's line.
func (m *Model) refuse(q cudnn.Queue, e *errs.Error) error {
	c := core.Begin(q, op.External, "model", m.name)
	c.Fail(e)
	return c.End()
}

func (m *Model) begin(ctx context.Context, q cudnn.Queue, inputs map[string]*tensor.Tensor) (*pass, []*tensor.Tensor, error) {
	given, err := m.check(ctx, q, inputs)
	if err != nil {
		return nil, nil, err
	}
	p := m.newPass(ctx, q)
	return p, p.bind(given), nil
}

// check validates a call, and returns the inputs in the file's order.
func (m *Model) check(ctx context.Context, q cudnn.Queue, inputs map[string]*tensor.Tensor) ([]*tensor.Tensor, error) {
	if err := m.usable(); err != nil {
		return nil, err
	}
	c := core.Begin(q, op.External, "model", m.name)
	if ctx == nil {
		c.Failf(errs.ErrArgument, "the context is nil: pass context.Background()")
	}
	if c.OK() && q.Device() != m.stream.Device() {
		c.Failf(errs.ErrPlacement, "it was opened on %v, but the stream is on %v, another Device: open it for each", m.stream.Device(), q.Device())
	}
	given := make([]*tensor.Tensor, len(m.inputs))
	for i, port := range m.inputs {
		given[i] = inputs[port.Name]
	}
	if len(inputs) != len(given) || slices.Contains(given, nil) {
		c.Failf(errs.ErrArgument, "it takes the inputs %v, and was given %q: pass a tensor under each of those names, and no other", m.inputs, slices.Sorted(maps.Keys(inputs)))
	}
	for i, t := range given {
		c.Hold("input "+strconv.Quote(m.inputs[i].Name), (*core.Tensor)(t), op.Read)
		if c.OK() {
			c.Fail(m.inputs[i].mismatch(t, m.dtype))
		}
	}
	return given, c.End()
}

func (p Port) fits(shape []int) bool {
	return p.Shape == nil || slices.EqualFunc(p.Shape, shape, func(want, got int) bool { return want < 0 || want == got })
}

// mismatch says why t cannot be this input of a model that runs in a dtype, if it cannot.
func (p Port) mismatch(t *tensor.Tensor, dtype tensor.DType) *errs.Error {
	shape := t.Shape()
	if t.DType() != p.DType && (t.DType() != dtype && t.DType() != tensor.Float32 || !convertible(p.DType)) {
		return errs.New(errs.ErrDType, "input %q %v is %v, but the model takes %v: convert it with tensor.Cast", p.Name, shape, t.DType(), p.DType)
	}
	if p.fits(shape) {
		return nil
	}
	fix := "resize it, or export the model with that size symbolic (dynamic_shapes or dynamic_axes)"
	switch last := len(shape) - 1; {
	case p.fits(append([]int{1}, shape...)):
		fix = "add the batch axis with Reshape"
	case last >= 1 && shape[1] == 1 && p.fits(slices.Delete(slices.Clone(shape), 1, 2)):
		fix = "it has the batch axis twice: drop one with Reshape, or leave it out of a batch.Array's Shape"
	case len(shape) != len(p.Shape):
		fix = fmt.Sprintf("give it %d axes with Reshape", len(p.Shape))
	case last >= 2 && p.fits(slices.Concat(shape[:1], shape[last:], shape[1:last])):
		fix = "its channels are last, so move them to axis 1 with Permute"
	case last >= 2 && p.fits(slices.Concat(shape[:1], shape[2:], shape[1:2])):
		fix = "the model has its channels last, so move them there with Permute"
	case last >= 2 && p.Shape[1] >= 0 && p.Shape[1] != shape[1]:
		fix = fmt.Sprintf("axis 1 must have size %d", p.Shape[1])
	}
	return errs.New(errs.ErrShape, "input %q is %v, but the model takes %s: %s", p.Name, shape, p.shape(), fix)
}
