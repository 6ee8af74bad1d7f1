package nn

import (
	"cmp"
	"context"
	"maps"
	"strings"

	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/model"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// NamedParameter is a parameter with its key in a state_dict.
type NamedParameter struct {
	Name string
	*tensor.Parameter
}

// Parameters returns a model's parameters and buffers in the order of its fields, and one that is shared only once.
// The package's documentation says how they are found and named.
func Parameters(m any) ([]NamedParameter, error) {
	found, err := model.Walk(m)
	if err != nil {
		return nil, err
	}
	var list []NamedParameter
	for _, e := range found.Entries {
		if !e.CheckpointOnly {
			list = append(list, NamedParameter{e.Names[0], e.Parameter})
		}
	}
	return list, nil
}

// Load reads a PyTorch state_dict in a safetensors file, or in a checkpoint, into a model that is on q's device,
// converting dtypes. It writes in place, so captured graphs use the new weights. If keys are missing, extra or of the wrong shape,
// the error names them and nothing changes; only num_batches_tracked may be absent.
func Load(q cudnn.Queue, m any, path string) error {
	found, err := model.Walk(m)
	if err != nil {
		return err
	}
	return scopedErr(lasting(q), func(sc *cudnn.Scope) error {
		file, err := tensor.Load(sc, path)
		if err != nil {
			return err
		}
		maps.DeleteFunc(file.Tensors, func(name string, _ *tensor.Tensor) bool { return strings.HasPrefix(name, model.Reserved) })
		staged, err := model.Stage(sc, path, found.Targets(), file.Tensors)
		if err != nil {
			return err
		}
		if err := staged.Commit(sc); err != nil {
			return err
		}
		return found.Refresh(lasting(q))
	})
}

// Save writes a model that is on q's device to a safetensors file, atomically, as a state_dict that PyTorch loads.
func Save(ctx context.Context, q cudnn.Queue, m any, path string) error {
	found, err := model.Walk(m)
	if err != nil {
		return err
	}
	tensors, err := model.Collect(q, found.Targets())
	if err != nil {
		return err
	}
	return tensor.Save(ctx, q, path, tensor.File{Tensors: tensors, Metadata: map[string]string{"format": "pt"}})
}

// Cast converts a model's parameters to a float type. For a half type those of batch norms become float32,
// and integer buffers never change.
//
// Cast, [SetLayout] and [Move] change nothing if they fail. They replace tensors and drop gradients,
// so call them before making an optimizer or capturing a graph.
func Cast(q cudnn.Queue, m any, dtype tensor.DType) error {
	if !dtype.IsFloat() {
		return refusal(q, "cast", "", errs.New(errs.ErrDType, "parameters cannot be %v: use a float type", dtype))
	}
	return replace(q, m, func(sc *cudnn.Scope, t *tensor.Tensor, owner any) *tensor.Tensor {
		if !t.DType().IsFloat() {
			return tensor.Cast(sc, t, t.DType())
		}
		if _, ok := owner.(*batchnorm.Layer); ok {
			return tensor.Cast(sc, t, op.Accumulator(dtype))
		}
		return tensor.Cast(sc, t, dtype)
	})
}

// SetLayout puts a model's weights in a layout. Give them the layout of the inputs.
func SetLayout(q cudnn.Queue, m any, layout tensor.Layout) error {
	return replace(q, m, func(sc *cudnn.Scope, t *tensor.Tensor, _ any) *tensor.Tensor { return tensor.Contiguous(sc, t, layout) })
}

// Move puts a model on q's device.
func Move(ctx context.Context, q cudnn.Queue, m any) error {
	return replace(q, m, func(sc *cudnn.Scope, t *tensor.Tensor, _ any) *tensor.Tensor { return tensor.To(ctx, sc, t) })
}

// replace converts every parameter before it replaces any.
func replace(q cudnn.Queue, m any, convert func(sc *cudnn.Scope, t *tensor.Tensor, owner any) *tensor.Tensor) error {
	found, err := model.Walk(m)
	if err != nil {
		return err
	}
	return scopedErr(lasting(q), func(sc *cudnn.Scope) error {
		values := make([]*tensor.Tensor, len(found.Entries))
		for i, e := range found.Entries {
			sc.Label(e.Names[0], cudnn.Site{})
			values[i] = convert(sc, e.Value(), e.Owner)
			if err := values[i].Err(); err != nil {
				return err
			}
		}
		changed := false
		for i, e := range found.Entries {
			changed = changed || values[i] != e.Value()
			if err := e.Replace(values[i]); err != nil {
				return err
			}
		}
		if changed {
			found.Release()
		}
		return nil
	})
}

// Close frees a model's parameters, their gradients, and what [Prefold] computed. It calls no Close method of the model's.
func Close(m any) error {
	found, err := model.Walk(m)
	if err != nil {
		return err
	}
	for _, e := range found.Entries {
		e.Free()
	}
	found.Release()
	return nil
}

// scopedErr calls f in a scope of its own.
func scopedErr(q cudnn.Queue, f func(*cudnn.Scope) error) error {
	if _, err := core.Resolve(q); err != nil {
		return err
	}
	sc := q.Scope()
	return cmp.Or(f(sc), sc.Close())
}
