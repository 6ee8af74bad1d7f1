package compile

import (
	"cmp"
	"strconv"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/program"
	"github.com/safednn/safednn/internal/tape"
	"github.com/safednn/safednn/tensor"
)

// Func is a compiled function. Any number of goroutines may call it, on any streams of its device.
type Func struct {
	device *cudnn.Device
	name   string
	body   func(cudnn.Queue, []*tensor.Tensor) ([]*tensor.Tensor, error)
	config config

	recording core.Lock // one recording at a time

	mu            sync.Mutex
	closed        bool
	variants      *simplelru.LRU[string, *variant]
	lanes         map[*core.Stream]*lane
	irreplaceable program.Kept // the constants whose parameters are gone, which outlast the variants
}

// Option configures [New] and [NewMany].
type Option struct{ apply func(*config) }

type config struct {
	shapes     int
	capture    bool
	markers    bool
	freeFolded bool
	ranges     bool
}

// CacheSize is how many combinations of input shapes stay compiled: the most recently used 16 by default.
func CacheSize(shapes int) Option { return Option{func(c *config) { c.shapes = shapes }} }

// Capture says whether a call launches one CUDA graph, as it does by default. If not, it queues the fused operations one
// by one, which takes the host longer. The function then keeps no memory of its own for inputs, intermediates and results.
func Capture(on bool) Option { return Option{func(c *config) { c.capture = on }} }

// FreeFoldedWeights is for a model whose weights will not change again. The function frees each parameter that it needs
// only in folded form, so that no weight is held twice. Afterwards the model can be used only through this function.
func FreeFoldedWeights(on bool) Option { return Option{func(c *config) { c.freeFolded = on }} }

// Markers makes a GPU fault name the operation and all its source lines, and not only the function.
// Each operation takes a little longer.
func Markers(on bool) Option { return Option{func(c *config) { c.markers = on }} }

// NVTX puts each call, and each node that [Func.Profile] times, in a named range for Nsight. It needs libnvtx3interop.so.1
// or libnvToolsExt.so.1 on the loader's path, and does nothing without.
func NVTX(on bool) Option { return Option{func(c *config) { c.ranges = on }} }

// New compiles a function of one tensor, such as a model's Forward method. Errors and fault reports use the name.
func New(dev *cudnn.Device, name string, f func(cudnn.Queue, *tensor.Tensor) *tensor.Tensor, opts ...Option) (*Func, error) {
	if f == nil {
		return NewMany(dev, name, nil)
	}
	return NewMany(dev, name, func(q cudnn.Queue, inputs []*tensor.Tensor) ([]*tensor.Tensor, error) {
		if len(inputs) != 1 {
			return nil, refusal(q, name, errs.New(errs.ErrArgument, "it takes one input, and was given %d: use compile.NewMany for more", len(inputs)))
		}
		return []*tensor.Tensor{f(q, inputs[0])}, nil
	}, opts...)
}

// NewMany is [New] for a function with any number of inputs and results.
func NewMany(dev *cudnn.Device, name string, f func(cudnn.Queue, []*tensor.Tensor) ([]*tensor.Tensor, error), opts ...Option) (*Func, error) {
	cfg := config{shapes: 16, capture: true}
	for _, o := range opts {
		if o.apply != nil {
			o.apply(&cfg)
		}
	}
	variants, err := simplelru.NewLRU[string, *variant](cfg.shapes, nil)
	switch {
	case dev == nil:
		return nil, errs.New(errs.ErrArgument, "compile %q: the device is nil: check the error from cudnn.Open", name)
	case f == nil:
		return nil, errs.New(errs.ErrArgument, "compile %q: the function is nil", name)
	case err != nil:
		return nil, errs.New(errs.ErrArgument, "compile %q: the cache size is %d: it must be at least 1", name, cfg.shapes)
	}
	return &Func{device: dev, name: name, body: f, config: cfg, recording: core.NewLock(), variants: variants, lanes: map[*core.Stream]*lane{}}, nil
}

// Call is [Func.CallMany] for a function of one result. Like a layer, it returns a tensor that carries any error.
func (f *Func) Call(q cudnn.Queue, inputs ...*tensor.Tensor) *tensor.Tensor {
	results, err := f.call(q, inputs, true)
	if err == nil && len(results) != 1 { // only within a recording or on a tape, whose scope frees them
		err = f.notSingle(q, len(results))
	}
	if err != nil {
		return tensor.Failed(q, err)
	}
	return results[0]
}

// CallMany queues the function on q, and returns its results as new dense tensors. The inputs may have any strides.
// In a capture, or in another compiled function, its operations become part of that. On a tape it is called as plain code.
func (f *Func) CallMany(q cudnn.Queue, inputs ...*tensor.Tensor) ([]*tensor.Tensor, error) {
	return f.call(q, inputs, false)
}

func (f *Func) notSingle(q cudnn.Queue, results int) error {
	return refusal(q, f.name, errs.New(errs.ErrArgument, "it has %d results: use CallMany", results))
}

// call is CallMany. With single it runs nothing unless there is one result.
func (f *Func) call(q cudnn.Queue, inputs []*tensor.Tensor, single bool) ([]*tensor.Tensor, error) {
	sc, err := f.check(q, inputs)
	if err != nil {
		return nil, err
	}
	if sc.Recording() || tape.Of(sc) != nil {
		return f.inline(q, inputs)
	}
	if f.config.ranges {
		defer driver.Range(f.name)()
	}
	v, err := f.variantFor(sc, inputs)
	if err != nil {
		return nil, err
	}
	if n := len(v.Graph.Results); single && n != 1 {
		return nil, f.notSingle(q, n)
	}
	if i := v.Conflict(raws(inputs)); i >= 0 {
		return nil, refusal(q, f.name, errs.New(errs.ErrAliasing,
			"input %d %v shares memory with another tensor that the function uses, and it writes to one of them: pass a tensor.Clone", i, inputs[i].Shape()))
	}
	if sc.Capturing() {
		return f.submit(q, v, inputs)
	}
	if !v.writesOutside {
		return f.run(q, v, inputs)
	}
	var results []*tensor.Tensor
	err = sc.Commit(func() (err error) {
		results, err = f.run(q, v, inputs)
		return err
	})
	return results, refusal(q, f.name, err)
}

// run replays a variant's graph, if a capture is wanted and would wait for no tuning. Otherwise it queues the operations
// one by one.
func (f *Func) run(q cudnn.Queue, v *variant, inputs []*tensor.Tensor) (results []*tensor.Tensor, err error) {
	sc := scopeOf(q)
	if f.config.capture && (v.planned.Load() || v.Prepare(sc, v.operations)) {
		v.planned.Store(true)
		return f.replay(q, v, inputs)
	}
	if v.writesOutside { // as with replays, calls on other streams come wholly before or after
		err = sc.Device().BetweenSteps(sc.Context(), func() (err error) {
			results, err = f.submit(q, v, inputs)
			return err
		})
		return results, err
	}
	if err := sc.Device().BeginStep(sc.Context()); err != nil {
		return nil, refusal(q, f.name, err)
	}
	defer sc.Device().EndStep()
	return f.submit(q, v, inputs)
}

// submit queues a variant's operations on q.
func (f *Func) submit(q cudnn.Queue, v *variant, inputs []*tensor.Tensor) ([]*tensor.Tensor, error) {
	strided := func(input int) bool { return !v.Graph.Inputs[input].Desc.IsDense() }
	return f.through(q, inputs, strided, func(inner *cudnn.Scope, dense []*tensor.Tensor) ([]*tensor.Tensor, error) {
		results, err := v.Run(scopeOf(inner), raws(dense), false)
		return publics(results), err
	})
}

// check validates a call, and returns its scope.
func (f *Func) check(q cudnn.Queue, inputs []*tensor.Tensor) (*core.Scope, error) {
	if f == nil || f.body == nil {
		return nil, errs.New(errs.ErrArgument, "the compiled function is nil: check the error from compile.New")
	}
	c := core.Begin(q, op.External, title, f.name)
	if c.OK() && q.Device() != f.device {
		c.Failf(errs.ErrPlacement, "it was compiled for %v, but the stream is on %v, another Device: compile it for each", f.device, q.Device())
	}
	for i, t := range inputs {
		c.Hold("input "+strconv.Itoa(i), raw(t), op.Read)
	}
	f.mu.Lock()
	if f.closed {
		c.Failf(errs.ErrClosed, "it is closed")
	}
	f.mu.Unlock()
	return scopeOf(q), c.End()
}

// Close frees what the function holds, after waiting for its calls. Their results stay valid, as do graphs that captured one.
func (f *Func) Close() (err error) {
	if f == nil || f.body == nil {
		return nil
	}
	f.mu.Lock()
	f.closed = true
	variants := f.variants.Values()
	f.variants.Purge()
	f.irreplaceable.Release()
	f.irreplaceable = nil
	f.mu.Unlock()
	for _, v := range variants {
		err = cmp.Or(err, f.drop(v))
	}
	return err
}

// title is what errors call a compiled function.
const title = "function"

// refusal gives an error the function's name and the caller's line, unless it has an operator's.
func refusal(q core.Queue, name string, err error) error {
	c := core.Begin(q, op.External, title, name)
	c.Fail(err)
	return c.End()
}

// scopeOf returns the scope behind a queue, or nil if it is not valid.
func scopeOf(q cudnn.Queue) *core.Scope {
	sc, _ := core.Resolve(q)
	return sc
}

func raw(t *tensor.Tensor) *core.Tensor { return (*core.Tensor)(t) }

func raws(tensors []*tensor.Tensor) []*core.Tensor {
	converted := make([]*core.Tensor, len(tensors))
	for i, t := range tensors {
		converted[i] = raw(t)
	}
	return converted
}

func publics(tensors []*core.Tensor) []*tensor.Tensor {
	converted := make([]*tensor.Tensor, len(tensors))
	for i, t := range tensors {
		converted[i] = (*tensor.Tensor)(t)
	}
	return converted
}
