package nn

import (
	"slices"
	"sync"

	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/model"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// Freeze makes every [Sequential] of a model fold its batch norms once, and not in each Forward.
// The model may then serve any number of goroutines.
//
// Forward still notices when training, [Cast] or any other operation has changed a parameter, and folds again.
// A captured graph cannot: it gets new weights from [Load], from a checkpoint, or from another call of Freeze,
// which all fold in place. Call Freeze again too after writing to parameters from outside this module.
func Freeze(q cudnn.Queue, m any) error {
	found, err := model.Walk(m)
	if err != nil {
		return err
	}
	folds := map[*fold]bool{} // a nested network is planned again as part of its parent
	for _, l := range found.Layers {
		var n network
		switch l := l.(type) {
		case *Sequential:
			n = l.network()
		case *Residual:
			n = l.network()
		default:
			continue
		}
		steps, err := n.plan(q, false)
		if err == nil {
			err = freeze(lasting(q), steps, folds)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func freeze(q cudnn.Queue, steps []*step, done map[*fold]bool) error {
	for _, s := range steps {
		if err := freeze(q, slices.Concat(s.body, s.shortcut), done); err != nil {
			return err
		}
		if s.conv == nil || s.norm == nil {
			continue
		}
		s.home.replayed.Store(false)
		cached, _ := s.home.folds.LoadOrStore(pair{s.conv, s.norm}, &fold{pair: pair{s.conv, s.norm}})
		if f, ok := cached.(*fold); ok && !done[f] {
			done[f] = true
			if _, err := f.layer(q, true); err != nil {
				return err
			}
		}
	}
	return nil
}

func capturing(q cudnn.Queue) bool {
	scope, err := core.Resolve(q)
	return err == nil && scope.Capturing()
}

// folded runs a step that has a convolution and a batch norm.
func (s *step) folded(q cudnn.Queue, x, residual *tensor.Tensor) *tensor.Tensor {
	cached, _ := s.home.folds.Load(pair{s.conv, s.norm})
	f, frozen := cached.(*fold)
	where := q
	if frozen && (!capturing(q) || !s.home.replayed.Load()) {
		where = lasting(q)
	} else {
		f = &fold{pair: pair{s.conv, s.norm}}
		defer f.Release()
	}
	l, err := f.layer(where, false)
	if err == nil {
		return fused(l, s.relu).ForwardAdd(q, x, residual)
	}
	// Apart, the layer that is at fault says so in its own terms.
	h := s.conv.Forward(q, x)
	defer h.Free()
	return fused(s.norm, s.relu).ForwardAdd(q, h, residual)
}

type pair struct {
	conv *conv.Layer
	norm *batchnorm.Layer
}

// source is a parameter's value at one time.
type source struct {
	value   *tensor.Tensor
	version uint64
}

func (p pair) sources() (now [6]source) {
	for i, param := range [...]*tensor.Parameter{p.conv.Weight, p.conv.Bias, p.norm.Weight, p.norm.Bias, p.norm.RunningMean, p.norm.RunningVar} {
		if value := param.Value(); raw(value).Address() != 0 { // one that has been freed has changed too
			now[i] = source{value, raw(value).Version()}
		}
	}
	return now
}

// fold is the weight and bias that make a convolution compute a pair.
type fold struct {
	pair
	mu           sync.Mutex
	weight, bias *tensor.Parameter
	from         [6]source
}

// layer returns the folded convolution, after folding on q if the parameters have changed or again is set.
func (f *fold) layer(q cudnn.Queue, again bool) (*conv.Layer, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if now := f.sources(); again || f.weight == nil || now != f.from {
		f.from = [6]source{}
		w, old := f.conv.Weight.Value(), f.weight.Value()
		if old == nil || old.Device() != w.Device() || like(desc(old)) != like(desc(w)) {
			if err := f.allocate(q, w); err != nil {
				return nil, err
			}
		}
		if err := batchnorm.FoldInto(q, f.weight.Value(), f.bias.Value(), f.conv, f.norm); err != nil {
			return nil, err
		}
		f.from = now
	}
	l := *f.conv
	l.Weight, l.Bias = f.weight, f.bias
	return &l, nil
}

func (f *fold) allocate(q cudnn.Queue, w *tensor.Tensor) error {
	f.release()
	c := core.Begin(q, op.External, "fold", f.conv.Name)
	c.Hold("weight", raw(w), false)
	weight := c.New(op.W, like(desc(w)))
	bias := c.New(op.Bias, op.Dense(w.DType(), op.ChannelsFirst, f.norm.RunningMean.Value().Len()))
	if err := c.End(); err != nil {
		return err
	}
	f.weight, f.bias = tensor.NewBuffer(public(weight)), tensor.NewBuffer(public(bias))
	return nil
}

// Refresh makes a fold a model.Derived.
func (f *fold) Refresh(q cudnn.Queue) error {
	_, err := f.layer(q, false)
	return err
}

// Release makes a fold a model.Derived.
func (f *fold) Release() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.release()
}

func (f *fold) release() {
	f.weight.Free()
	f.bias.Free()
	f.weight, f.bias = nil, nil
}
