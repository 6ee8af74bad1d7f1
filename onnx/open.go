package onnx

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"slices"

	"github.com/safednn/safednn/compile"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/tensorio"
	"github.com/safednn/safednn/tensor"
)

const (
	hostMemory = 512 << 20 // for a model's constants, and its arithmetic on shapes

	// A constant with more elements goes straight to the device.
	largestHostConstant = 1 << 16
)

// Option configures [Open] and [OpenFS].
type Option struct{ apply func(*config) }

type config struct {
	dtype   tensor.DType
	outputs tensor.DType
	compile []compile.Option
}

// DType runs the model's convolutions and matrix products, and what lies between them, in float16, bfloat16 or float32,
// whichever of those the file has. Sums, the statistics and parameters of norms, arithmetic before the first product
// and all after the last are float32. An input may have the file's type or this one. Outputs keep theirs: see [OutputDType].
func DType(dtype tensor.DType) Option { return Option{func(c *config) { c.dtype = dtype }} }

// OutputDType gives the model's float16, bfloat16 and float32 outputs one of those types, in place of the file's.
// Each is rounded as by tensor.Cast, so a value that is too large for the type becomes an infinity.
func OutputDType(dtype tensor.DType) Option { return Option{func(c *config) { c.outputs = dtype }} }

// Compile passes options to package compile, such as compile.Markers(true), with which a GPU fault names its node.
func Compile(opts ...compile.Option) Option {
	opts = slices.Clone(opts)
	return Option{func(c *config) { c.compile = append(c.compile, opts...) }}
}

// Open reads an ONNX file and its external data, and puts the weights on the device. If the model needs operators,
// attributes or types that are not supported, the error is a cudnn.ErrNotSupported that lists them all.
func Open(ctx context.Context, dev *cudnn.Device, path string, opts ...Option) (*Model, error) {
	m, err := open(ctx, dev, folderOf(path), opts)
	return m, tensorio.Explain(fmt.Sprintf("open %q", path), err)
}

// OpenFS is [Open] for a file in a file system, such as an embed.FS.
func OpenFS(ctx context.Context, dev *cudnn.Device, fsys fs.FS, name string, opts ...Option) (*Model, error) {
	if fsys == nil {
		return nil, errs.New(errs.ErrArgument, "open %q: the file system is nil", name)
	}
	m, err := open(ctx, dev, folderIn(fsys, name), opts)
	return m, tensorio.Explain(fmt.Sprintf("open %q", name), err)
}

func open(ctx context.Context, dev *cudnn.Device, files *folder, opts []Option) (*Model, error) {
	defer files.close()
	var cfg config
	for _, o := range opts {
		if o.apply != nil {
			o.apply(&cfg)
		}
	}
	switch {
	case ctx == nil:
		return nil, errs.New(errs.ErrArgument, "the context is nil: pass context.Background()")
	case dev == nil:
		return nil, errs.New(errs.ErrArgument, "the device is nil: check the error from cudnn.Open")
	case cfg.dtype != 0 && !convertible(cfg.dtype):
		return nil, errs.New(errs.ErrDType, "a model cannot be converted to %v: choose float16, bfloat16 or float32", cfg.dtype)
	case cfg.outputs != 0 && !convertible(cfg.outputs):
		return nil, errs.New(errs.ErrDType, "a model's outputs cannot be converted to %v: choose float16, bfloat16 or float32", cfg.outputs)
	}
	source, err := files.section(files.model)
	if err != nil {
		return nil, err
	}
	f, err := parse(source, source.Size())
	if err != nil {
		return nil, err
	}
	return build(ctx, dev, f, files, cfg)
}

func build(ctx context.Context, dev *cudnn.Device, f *file, files *folder, cfg config) (*Model, error) {
	if err := f.validate(); err != nil {
		return nil, err
	}
	g, err := f.link()
	if err != nil {
		return nil, err
	}
	for _, v := range g.stored {
		if err := v.stored.locate(files); err != nil {
			return nil, err
		}
	}
	m := &Model{
		Weights: map[string]*tensor.Parameter{}, name: files.model, dtype: cfg.dtype, graph: g,
		inputs: portsOf(f.inputs), outputs: portsOf(f.outputs), uploaded: map[*tensor.Tensor]*tensor.Tensor{},
	}
	for i, port := range m.outputs {
		if convertible(port.DType) {
			m.outputs[i].DType = cmp.Or(cfg.outputs, port.DType)
		}
	}
	if err := m.prepare(ctx, dev, cfg); err != nil {
		return nil, cmp.Or(err, m.Close())
	}
	return m, nil
}

func portsOf(declarations []declaration) (ports []Port) {
	for _, d := range declarations {
		ports = append(ports, d.Port)
	}
	return ports
}

func (m *Model) prepare(ctx context.Context, dev *cudnn.Device, cfg config) (err error) {
	m.compiled, err = compile.NewMany(dev, m.name, m.firstStage, cfg.compile...)
	if err != nil {
		return err
	}
	m.hostDevice, err = cudnn.Open("cpu", cudnn.MemoryLimit(hostMemory))
	if err != nil {
		return err
	}
	m.host, err = m.hostDevice.NewStream()
	if err != nil {
		return err
	}
	m.stream, err = dev.NewStream()
	if err != nil {
		return err
	}
	p := m.newPass(ctx, m.stream) // its scope on the host lasts as long as the model
	if err := p.loadConstants(); err != nil {
		return err
	}
	matcher{p}.rewrite(m.graph)
	m.graph.markWide()
	m.stages = m.graph.stages()
	return cmp.Or(m.loadWeights(ctx), m.stream.Wait(ctx))
}

// loadConstants puts on the host all stored values but the weights, and computes what follows from those alone.
func (p *pass) loadConstants() (err error) {
	g := p.model.graph
	needed := g.neededOnHost()
	for _, v := range g.stored {
		d := v.stored.desc()
		isWeight := v.isWeight && d.DType.IsFloat() && d.Rank > 0
		if v.used() && (needed[v] || !isWeight && d.Len() <= largestHostConstant) {
			v.constant, err = v.stored.load(p.host, d.DType)
			if err != nil {
				return err
			}
			p.model.uploaded[v.constant] = nil
		}
	}
	for _, n := range g.nodes {
		if slices.ContainsFunc(n.in, func(v *value) bool { return v != nil && v.constant == nil }) {
			continue
		}
		if err := p.step(n); err != nil {
			return err
		}
		for _, v := range n.out {
			if v.used() {
				v.constant, v.producer = p.values[v], nil
				p.model.uploaded[v.constant] = nil
			}
		}
	}
	g.prune()
	return nil
}

func (m *Model) loadWeights(ctx context.Context) error {
	for _, v := range m.graph.stored {
		if err := ctx.Err(); err != nil {
			return ended(err)
		}
		if v.used() && v.constant == nil {
			t, err := m.loadWeight(v)
			if err != nil {
				return err
			}
			if v.isWeight && t.DType().IsFloat() && !v.isStatistic() {
				v.parameter = tensor.NewParameter(t)
			} else {
				v.parameter = tensor.NewBuffer(t)
			}
			if v.isWeight {
				m.Weights[v.name] = v.parameter
			}
		}
		v.stored = nil
	}
	return nil
}

// loadWeight gives a convolution's weight the layout that it will run in, so that compiling needs no second copy.
func (m *Model) loadWeight(v *value) (*tensor.Tensor, error) {
	t, err := v.stored.load(m.stream, v.storageType(m.dtype))
	otherUse := func(n *node) bool { return n.kind != "Conv" || n.in[1] != v }
	if err != nil || !wantsChannelsLast(t.DType(), t.Dim(0)) || t.IsContiguous(tensor.ChannelsLast) || slices.ContainsFunc(v.users, otherUse) {
		return t, err
	}
	defer t.Free()
	turned := tensor.Contiguous(m.stream, t, tensor.ChannelsLast)
	return turned, turned.Err()
}

func ended(err error) error { return errs.New(err, "it was stopped: %w", err) }
