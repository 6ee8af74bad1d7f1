package compile

import (
	"cmp"
	"encoding/binary"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/graph"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/program"
	"github.com/safednn/safednn/tensor"
)

// variant is the function for inputs of some shapes, dtypes and layouts.
type variant struct {
	*program.Program
	block         program.Block
	constants     program.Kept
	operations    []op.Op
	writesOutside bool

	planned atomic.Bool // it is time to capture it
	dropped atomic.Bool
}

// denseLike describes a dense tensor like t.
func denseLike(t *tensor.Tensor) op.Desc { return raw(t).Desc().Like(t.DType(), t.Layout()) }

func keyOf(inputs []op.Desc) string {
	var key []byte
	for i := range inputs {
		d := &inputs[i]
		key = append(key, byte(d.DType), byte(d.Rank), d.Align)
		for axis := range d.Rank {
			key = binary.AppendUvarint(binary.AppendUvarint(key, uint64(d.Shape[axis])), uint64(d.Strides[axis]))
		}
	}
	return string(key)
}

// variantFor returns the variant for the inputs, which it records if need be.
//
// The function sees dense copies of inputs that are not dense, unless it writes to one. What that changes may depend on
// the strides, as tensor.Contiguous returns a dense tensor itself, so it then sees that input as it is.
func (f *Func) variantFor(sc *core.Scope, inputs []*tensor.Tensor) (*variant, error) {
	descs := make([]op.Desc, len(inputs))
	for i, t := range inputs {
		descs[i] = denseLike(t)
	}
	v, err := f.variantOf(sc, descs)
	again := false
	for i, t := range inputs {
		if err == nil && v.Graph.Inputs[i].Written && isStrided(t) {
			descs[i].Strides, descs[i].Align = raw(t).Desc().Strides, op.Alignment(raw(t).Address())
			again = true
		}
	}
	if again {
		return f.variantOf(sc, descs)
	}
	return v, err
}

func (f *Func) variantOf(sc *core.Scope, inputs []op.Desc) (*variant, error) {
	key := keyOf(inputs)
	if v := f.lookup(key); v != nil {
		return v, nil
	}
	var v *variant
	var displaced []*variant
	err := f.recording.DoWith(sc.Context(), func() (err error) {
		v = f.lookup(key)
		if v != nil {
			return nil
		}
		v, err = f.record(sc, inputs)
		if err == nil {
			displaced = f.insert(key, v)
		}
		return err
	})
	for _, old := range displaced {
		err = cmp.Or(err, f.drop(old))
	}
	return v, refusal(sc, f.name, err)
}

func (f *Func) lookup(key string) *variant {
	f.mu.Lock()
	defer f.mu.Unlock()
	if v, found := f.variants.Get(key); found && !v.Outdated() {
		return v
	}
	return nil
}

func (f *Func) record(sc *core.Scope, descs []op.Desc) (*variant, error) {
	p, err := program.Record(sc, f.name, descs, func(sc *core.Scope, inputs []*core.Tensor) ([]*core.Tensor, error) {
		q := core.Public[cudnn.Scope](sc)
		results, err := f.body(q, publics(inputs))
		return raws(results), err
	}, func(g *graph.Graph) graph.Options { return optionsFor(g, sc.Device()) })
	if err != nil {
		return nil, err
	}
	if p.Outdated() {
		return nil, refusal(sc, f.name, errs.New(errs.ErrClosed, "it uses a tensor from outside that it then frees or replaces, as with tensor.Wrap on its own queue: make that tensor before"))
	}
	constants, err := p.Keep(sc, false)
	if err == nil && f.config.freeFolded {
		f.mu.Lock()
		if !f.closed {
			f.irreplaceable = p.Freeze(constants, f.irreplaceable)
		}
		f.mu.Unlock()
	}
	return &variant{Program: p, block: p.Place(), constants: constants, operations: p.Operations(), writesOutside: p.WritesOutside()}, err
}

// optionsFor prepares a recorded graph for the passes.
func optionsFor(g *graph.Graph, d *core.Device) graph.Options {
	for _, n := range g.Nodes {
		for _, u := range n.Uses {
			u.Value.Steady = u.Value.Steady && !u.Value.Foreign // its owner may change it unseen
		}
	}
	info := d.Backend.Info()
	return graph.Options{ChannelsLast: true, OverwriteResiduals: true, SideBySide: true, JoinLayers: !info.BeforeAmpere, JoinFeedForwards: !info.NotHopper}
}

// insert caches a variant, and returns those that the caller must drop: outdated ones, and the oldest if there is no room.
func (f *Func) insert(key string, v *variant) (displaced []*variant) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed {
		return []*variant{v}
	}
	for _, other := range f.variants.Keys() {
		if old, _ := f.variants.Peek(other); old.Outdated() {
			f.variants.Remove(other)
			displaced = append(displaced, old)
		}
	}
	if f.variants.Len() == f.config.shapes {
		_, oldest, _ := f.variants.RemoveOldest()
		displaced = append(displaced, oldest)
	}
	f.variants.Add(key, v)
	return displaced
}

// drop frees a variant that has left the cache. A call that is still using it finishes.
func (f *Func) drop(v *variant) (err error) {
	v.dropped.Store(true)
	v.constants.Release()
	f.mu.Lock()
	lanes := slices.Collect(maps.Values(f.lanes))
	f.mu.Unlock()
	for _, l := range lanes {
		err = cmp.Or(err, l.lock.Do(func() error { return l.close(v) }))
	}
	return err
}
