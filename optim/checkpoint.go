package optim

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/model"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// A checkpoint's own metadata.
const (
	version      = "1"
	versionKey   = model.Reserved + "version"
	optimizerKey = model.Reserved + "optimizer"
	checksumKey  = model.Reserved + "sha256"

	maxMetadata = 8 << 20 // even if every byte is escaped, the header stays within the format's 100 MB
)

// stateNames are PyTorch's, where it has them.
var stateNames = map[op.Kind][states]string{
	op.SGD:  {"step", "momentum_buffer", "", "master"},
	op.Adam: {"step", "exp_avg", "exp_avg_sq", "master"},
}

// Save waits for q and writes a checkpoint: one safetensors file, which replaces any other atomically.
//
// It holds the model's state_dict under PyTorch's names, so nn.Load reads it too. The optimizer's state, its learning
// rates and the state of dropout have names that start with "safednn/". The caller's metadata, such as the number
// of the step, may be nil; it is at most 8 MiB of UTF-8, and no key starts with "safednn/".
func (o *Optimizer) Save(ctx context.Context, q cudnn.Queue, path string, metadata map[string]string) error {
	return o.scoped(q, "save", func(sc *cudnn.Scope) error {
		f := tensor.File{Metadata: map[string]string{versionKey: version, optimizerKey: o.title}}
		size := 0
		for key, value := range metadata {
			switch size += len(key) + len(value) + 1; {
			case size > maxMetadata:
				return errs.New(errs.ErrArgument, "save %q: the metadata is over %d bytes: keep large values in a buffer of the model", path, maxMetadata)
			case strings.HasPrefix(key, model.Reserved):
				return errs.New(errs.ErrArgument, "save %q: the metadata key %q starts with %q, which is reserved", path, key, model.Reserved)
			case !utf8.ValidString(key) || !utf8.ValidString(value):
				return errs.New(errs.ErrArgument, "save %q: the metadata %q is not UTF-8: encode it, as with base64", path, key)
			}
			f.Metadata[key] = value
		}
		var err error
		if f.Tensors, err = model.Collect(sc, o.targets(func(*param) bool { return true })); err != nil {
			return err
		}
		if f.Metadata[checksumKey], err = checksum(ctx, sc, f); err != nil {
			return err
		}
		return tensor.Save(ctx, sc, path, f)
	})
}

// Load restores the model and the optimizer from a file that [Optimizer.Save] wrote, and returns its metadata.
// It writes in place, so captured graphs go on from the checkpoint. Gradients, and options other than the learning
// rates, stay as they are. A file that is damaged, or from another model or optimizer, changes nothing.
// If there is no file, the error matches fs.ErrNotExist.
func (o *Optimizer) Load(ctx context.Context, q cudnn.Queue, path string) (metadata map[string]string, err error) {
	err = o.scoped(q, "load", func(sc *cudnn.Scope) error {
		f, err := tensor.Load(sc, path)
		if err != nil {
			return err
		}
		if err := o.verify(ctx, sc, path, f); err != nil {
			return err
		}
		if err := o.restore(sc, path, f.Tensors); err != nil {
			return err
		}
		metadata = f.Metadata
		maps.DeleteFunc(metadata, func(key, _ string) bool { return strings.HasPrefix(key, model.Reserved) })
		return o.model.Refresh(q)
	})
	return metadata, err
}

func (o *Optimizer) scoped(q cudnn.Queue, title string, f func(*cudnn.Scope) error) error {
	return o.do(q, title, func() error {
		sc := q.Scope()
		return cmp.Or(f(sc), sc.Close())
	})
}

func (o *Optimizer) verify(ctx context.Context, sc *cudnn.Scope, path string, f tensor.File) error {
	sum, err := checksum(ctx, sc, f)
	var problem string
	switch found := f.Metadata[versionKey]; {
	case err != nil:
		return err
	case found == "":
		problem = "the file is not a checkpoint: read plain weights with nn.Load"
	case found != version:
		problem = fmt.Sprintf("the checkpoint has version %q, and this release reads version %s", found, version)
	case sum != f.Metadata[checksumKey]:
		problem = "the file is damaged, as its checksum does not match: use an earlier checkpoint"
	case f.Metadata[optimizerKey] != o.title:
		problem = fmt.Sprintf("the checkpoint is of the optimizer %q, not %q: to take only its weights, use nn.Load", f.Metadata[optimizerKey], o.title)
	default:
		return nil
	}
	return errs.New(errs.ErrArgument, "load %q: nothing was changed: %s", path, problem)
}

func (o *Optimizer) restore(sc *cudnn.Scope, path string, file map[string]*tensor.Tensor) error {
	stepped := func(p *param) bool { return file[o.stateKey(p, stepCount)] != nil }
	var unstepped []*tensor.Tensor
	for _, p := range o.params {
		if !stepped(p) {
			unstepped = append(unstepped, p.state[:]...)
		} else if err := o.ensureState(sc, p); err != nil {
			return err
		}
	}
	staged, err := model.Stage(sc, path, o.targets(stepped), file)
	if err != nil {
		return err
	}
	for _, t := range unstepped {
		if t != nil {
			err = cmp.Or(err, tensor.Fill(sc, t, 0))
		}
	}
	return cmp.Or(err, staged.Commit(sc))
}

// targets lists what a checkpoint holds, with the state of the parameters that pass a test.
func (o *Optimizer) targets(withState func(*param) bool) []model.Target {
	targets := o.model.Targets()
	add := func(name string, t *tensor.Tensor) {
		targets = append(targets, model.Target{Names: []string{name}, Tensor: t})
	}
	for _, e := range o.model.Entries {
		if e.CheckpointOnly {
			add(model.Reserved+"model/"+e.Names[0], e.Value())
		}
	}
	for _, g := range o.groups {
		add(model.Reserved+"lr/"+strconv.Itoa(g.index), g.live)
	}
	for _, p := range o.choose(withState) {
		for k, t := range p.state {
			if t != nil {
				add(o.stateKey(p, k), t)
			}
		}
	}
	return targets
}

func (o *Optimizer) stateKey(p *param, k int) string {
	return model.Reserved + stateNames[o.kind][k] + "/" + p.name
}

// checksum covers all of a file but the checksum itself.
func checksum(ctx context.Context, q cudnn.Queue, f tensor.File) (string, error) {
	h := sha256.New()
	for _, key := range slices.Sorted(maps.Keys(f.Metadata)) {
		if key != checksumKey {
			fmt.Fprintf(h, "%x %x\n", key, f.Metadata[key]) // unlike %q, the same for every version of Unicode
		}
	}
	var data []byte
	for _, name := range slices.Sorted(maps.Keys(f.Tensors)) {
		t := f.Tensors[name]
		size := t.Len() * t.DType().Size()
		data = slices.Grow(data[:0], size)[:size]
		sc := q.Scope()
		dense := tensor.Contiguous(sc, t, tensor.ChannelsFirst)
		c := core.Begin(sc, op.External, "checkpoint", name)
		c.Use(op.X, raw(dense))
		c.Download(ctx, data)
		if err := cmp.Or(c.End(), sc.Close()); err != nil {
			return "", err
		}
		fmt.Fprintf(h, "%x %v %v\n", name, t.DType(), t.Shape())
		h.Write(data)
	}
	return hex.EncodeToString(h.Sum(nil)), nil
}
