package core

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/safednn/safednn/internal/backend"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/graph"
	"github.com/safednn/safednn/internal/op"
)

// recording turns a capture into a [graph.Graph]. Operators check their calls as ever, and so find mistakes at the
// caller's line, but nothing is planned, and the tensors that they make have no memory.
type recording struct {
	graph  graph.Graph
	values map[*memory]*graph.Value
	found  []*Outside

	next     atomic.Uint64 // of the made-up addresses
	finished atomic.Bool
	misuse   atomic.Pointer[errs.Error]
	lent     sync.Mutex // held while a caller's kernel sees real addresses
}

// madeUpAddresses is above all real ones, so that the check for overlapping operands works on any mixture.
const madeUpAddresses = 1 << 62

// Record returns the graph of what f does with tensors that the inputs describe, and the storages that it found.
func Record(q Queue, name string, inputs []op.Desc, f func(*Scope, []*Tensor) ([]*Tensor, error)) (*graph.Graph, []*Outside, error) {
	r := &recording{values: map[*memory]*graph.Value{}}
	g := newGraph(name)
	g.recording, g.empty = r, false
	err := g.run(q, func(*Stream) (backend.Graph, error) { return nothing{}, nil }, func(sc *Scope) error {
		tensors := make([]*Tensor, len(inputs))
		for i, d := range inputs {
			tensors[i] = sc.placeholder(d)
			m := tensors[i].storage.memory
			r.values[m], g.written[m] = graph.NewValue(graph.Input, d), coverage{whole: true}
			r.graph.Inputs = append(r.graph.Inputs, r.values[m])
		}
		defer r.finished.Store(true)
		results, err := f(sc, tensors)
		if err != nil {
			return err
		}
		c := Begin(sc, op.External, "function", name)
		for _, t := range results {
			c.Hold("a result", t, op.Read)
		}
		c.Fail(r.misuse.Load())
		if reads := g.history.reads; len(reads) > 0 {
			c.Failf(errs.ErrArgument, "%s reads what a forward pass saved outside the function: run both passes inside it", reads[0].by.String())
		}
		c.queue(context.Background(), func(*Stream) error {
			for _, t := range results {
				r.graph.Results = append(r.graph.Results, r.view(t, t.desc))
			}
			return nil
		})
		return c.End()
	})
	if err != nil {
		return nil, nil, err
	}
	found := r.found
	r.values, r.found = nil, nil
	return &r.graph, found, g.Close()
}

// Recording reports whether the scope's work becomes part of a [graph.Graph].
func (s *Scope) Recording() bool { return s.stream.recording() != nil }

func (s *Stream) recording() *recording {
	if s.graph == nil {
		return nil
	}
	return s.graph.recording
}

// placeholder returns a tensor of a recording.
func (s *Scope) placeholder(d op.Desc) *Tensor {
	m := &memory{device: s.Device(), bytes: int64(d.Bytes()), capture: s.stream.graph, made: &d}
	room := uint64(d.Bytes()/op.MaxAlign+1) * op.MaxAlign
	st := newStorage(m, uintptr(madeUpAddresses+s.stream.recording().next.Add(room)-room))
	s.own(st)
	return &Tensor{desc: d, storage: st}
}

func (m *memory) isPlaceholder() bool { return m.made != nil }

func placeholderError(role string, t *Tensor) *errs.Error {
	return errs.New(errs.ErrArgument, "%s %v was made while function %q was being recorded, and has no values: use it only on that function's queue, or return it",
		role, t.desc.Dims(), t.storage.capture.name)
}

// view describes t's elements, as d sees them.
func (r *recording) view(t *Tensor, d op.Desc) graph.View {
	m := t.storage.memory
	switch {
	case r.values[m] != nil:
	case m.isPlaceholder():
		r.values[m] = graph.NewValue(graph.Temporary, *m.made)
	default:
		source := &Outside{Tensor: &Tensor{storage: t.storage}, replacements: m.replacements.Load()}
		source.alignment = op.Alignment(source.Address())
		r.found = append(r.found, source)
		r.values[m] = &graph.Value{Role: graph.Outside, Bytes: int(m.bytes), Source: source, Steady: m.isParameter.Load(), Foreign: m.foreign}
	}
	return graph.View{Value: r.values[m], Offset: t.offset, Desc: d}
}

// add appends a call whose accesses are known. f is the caller's own work, if it is that.
func (r *recording) add(c *Call, f func(backend.Raw) error) error {
	n := &graph.Node{Op: op.Unbound{Settings: c.Settings(), Args: c.Args, List: slices.Clone(c.List)}, Uses: make([]graph.Use, 0, len(c.holds))}
	n.Op.Ptr = [op.Slots]uintptr{}
	kernel := &Kernel{recording: r, queue: f}
	for i, h := range c.holds {
		rebound := h.slot < op.Slots && slices.ContainsFunc(c.holds[i+1:], func(later hold) bool { return later.slot == h.slot })
		switch {
		case h.access == 0 || rebound:
		case h.slot < op.Slots:
			view := r.view(h.tensor, c.Operands[h.slot])
			view.Offset = int(c.Ptr[h.slot] - h.memory.address.Load())
			n.Uses = append(n.Uses, graph.Use{View: view, Slot: h.slot, Access: h.access})
		case f != nil: // the passes must not count on a caller's kernel to write every element
			n.Uses = append(n.Uses, graph.Use{View: r.view(h.tensor, h.tensor.desc), Slot: op.Slots, Access: h.access | op.Read})
			kernel.holds = append(kernel.holds, h)
		case len(c.List) > 0 && h.memory.isPlaceholder():
			return errs.New(errs.ErrArgument, "it updates a tensor that function %q made or was passed: make parameters before the function is called", h.memory.capture.name)
		case len(c.List) > 0:
			n.Uses = append(n.Uses, graph.Use{View: r.view(h.tensor, h.tensor.desc), Slot: op.Slots, Access: h.access})
		}
	}
	if f != nil {
		n.Kernel = kernel
	}
	r.graph.Nodes = append(r.graph.Nodes, n)
	return nil
}

// Outside is a storage that a recorded function found, as the Source of its value.
type Outside struct {
	*Tensor      // at the storage's start, with no shape
	replacements uint32
	alignment    uint8 // which the passes count on
}

// Outdated reports whether the function would now find something else: the tensor was freed, replaced in its parameter,
// or pointed at memory of another alignment.
func (o *Outside) Outdated() bool {
	return o.Freed() || o.storage.replacements.Load() != o.replacements || op.Alignment(o.Address()) != o.alignment
}

// Freed reports whether the storage has ended, other than by [Outside.FreeAsFolded].
func (o *Outside) Freed() bool { return o.storage.ended() && !o.Folded() }

// FreeAsFolded frees a parameter that lives on in a constant. Recordings still accept it.
func (o *Outside) FreeAsFolded() { o.storage.free(byFolding) }

// Folded reports whether [Outside.FreeAsFolded] ended the storage.
func (o *Outside) Folded() bool { return o.storage.folded() }

func (m *memory) folded() bool { return fate(m.fate.Load()) == byFolding }

// Identity is equal for two of one storage, for as long as either is reachable.
func (o *Outside) Identity() any { return o.storage.memory }

// Kernel is a caller's own work in a recording, as the Kernel of its node.
type Kernel struct {
	recording *recording
	queue     func(backend.Raw) error
	holds     []hold // one for each of the node's uses
}

// Run is [Call.RunWith] on the tensors that now stand for the node's uses. While the caller's function runs, the tensors
// that it knows from the recording have their addresses.
func (k *Kernel) Run(c *Call, tensors []*Tensor) error {
	addresses := make([]uintptr, len(tensors))
	for i, t := range tensors {
		addresses[i] = c.Hold("a tensor that it uses", t, k.holds[i].access) - uintptr(k.holds[i].tensor.offset)
	}
	return c.RunWith(func(raw backend.Raw) error {
		k.recording.lent.Lock()
		defer k.recording.lent.Unlock()
		for i, h := range k.holds {
			h.memory.lentAt.Store(addresses[i])
			defer h.memory.lentAt.Store(0)
		}
		return k.queue(raw)
	})
}

// RawAddress is [Tensor.Address] for a caller's own kernel, which must never see a made-up one.
func (t *Tensor) RawAddress() uintptr {
	if t.Device() == nil || !t.storage.isPlaceholder() {
		return t.Address()
	}
	if address := t.storage.lentAt.Load(); address != 0 {
		return address + uintptr(t.offset)
	}
	t.storage.capture.recording.misuse.CompareAndSwap(nil, errs.New(errs.ErrArgument,
		"it takes the address of tensor %v, which has none yet: call Address inside the function that tensor.Launch is given", t.desc.Dims()))
	return 0
}

// nothing stands in for the back end's graph in a recording.
type nothing struct{ backend.Runner }

func (nothing) Finish() error       { return nil }
func (nothing) Launch(*op.Op) error { return nil }
func (nothing) Close() error        { return nil }
