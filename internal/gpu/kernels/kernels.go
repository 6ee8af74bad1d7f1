// Package kernels lowers operations to the module's own CUDA kernels, which NVRTC compiles from the
// embedded sources. Kernels are specialized on dtypes and on the form of a problem but not on its sizes,
// so a new shape seldom costs a compilation; only [Library.Specialized] compiles for one shape.
//
// Each family of kernels is a folder below this one, on top of jit. This package only dispatches.
package kernels

import (
	"errors"
	"slices"
	"strings"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/classes"
	"github.com/safednn/safednn/internal/gpu/kernels/conv"
	"github.com/safednn/safednn/internal/gpu/kernels/elementwise"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/gpu/kernels/matmul"
	"github.com/safednn/safednn/internal/gpu/kernels/norm"
	"github.com/safednn/safednn/internal/gpu/kernels/optimize"
	"github.com/safednn/safednn/internal/gpu/kernels/ranking"
	"github.com/safednn/safednn/internal/gpu/kernels/window"
	"github.com/safednn/safednn/internal/op"
)

// Lowerer is what the GPU back end needs from a [Library]. It is safe for concurrent use.
type Lowerer interface {
	// Lower returns the general lowering of any valid operation.
	Lower(*op.Key) (jit.Lowered, error)
	// BeatsHeuristics reports whether that is a better first plan for a convolution than the first choice of cuDNN.
	BeatsHeuristics(*op.Key) bool
	// Specialized lists kernels that may beat both that and cuDNN on a convolution, the most promising first.
	Specialized(*op.Key) []jit.Variant
	// Mark returns a step that stores value at a device address, for use inside a graph.
	Mark(address uintptr, value uint32) (driver.Step, error)
	// Delay returns a step that keeps the stream busy for a time, or until the uint32 at a device address is not zero.
	Delay(released uintptr, micros int) (driver.Step, error)
	Close() error
}

// Library lowers to the kernels of one context.
type Library struct{ *jit.Library }

var _ Lowerer = (*Library)(nil)

// New returns a library that compiles each kernel on first use, and keeps its code under cacheDir unless that is "".
func New(ctx driver.Context, cacheDir string) *Library { return &Library{jit.New(ctx, cacheDir)} }

// Lower returns the general lowering of any valid operation.
func (l *Library) Lower(k *op.Key) (jit.Lowered, error) {
	b := l.NewBuilder("direct kernel")
	if !k.Idle() {
		lower(b, k)
	}
	return b.Finish()
}

func lower(b *jit.Builder, k *op.Key) {
	if k.Epilogue.Present() && !appliesEpilogue(k) && !k.Has(op.Check) {
		bare := k.WithoutEpilogue()
		lower(b, &bare)
		elementwise.Epilogue(b, k)
		return
	}
	switch k.Kind {
	case op.ConvForward, op.ConvData, op.ConvWeight:
		lowerConv(b, k)
	case op.Excite:
		conv.Excite(b, k)
	case op.Expand:
		conv.Expand(b, k, b.Info.Multiprocessors)
	case op.FeedForward:
		conv.FeedForward(b, k)
	case op.BatchNorm:
		norm.Batch(b, k)
	case op.GroupNorm:
		norm.Group(b, k)
	case op.LayerNorm:
		norm.Layer(b, k)
	case op.Map:
		elementwise.Map(b, k)
	case op.Reduce:
		elementwise.Reduce(b, k, jit.Scalar(0))
	case op.Random:
		elementwise.Random(b, k)
	case op.Dropout:
		elementwise.Dropout(b, k)
	case op.Scan:
		if k.Has(op.Check) {
			elementwise.Sample(b, k)
		} else {
			elementwise.Scan(b, k, op.X, 0, 0, 0.0, jit.OptionalOperand(k, op.Index))
		}
	case op.Pool:
		window.Pool(b, k)
	case op.Resample:
		window.Resample(b, k)
	case op.Interpolate:
		window.Interpolate(b, k)
	case op.MatMul:
		matmul.Lower(b, k)
	case op.Product:
		elementwise.Product(b, k)
	case op.TopK:
		ranking.TopK(b, k)
	case op.Gather:
		ranking.Gather(b, k)
	case op.Suppress:
		ranking.Suppress(b, k)
	case op.Softmax:
		classes.Softmax(b, k)
	case op.CrossEntropy:
		classes.CrossEntropy(b, k)
	case op.Embedding:
		classes.Embedding(b, k)
	case op.ScaleGrads, op.SumSquares, op.GuardSGD, op.GuardAdam, op.SGD, op.Adam, op.MovingAverage:
		optimize.Lower(b, k)
	default:
		b.Fail("no kernel runs operations of kind %d", k.Kind)
	}
}

// lowerConv lowers a convolution with the steps of batch norms before and after it, or one of those alone.
func lowerConv(b *jit.Builder, k *op.Key) {
	switch {
	case k.Has(op.OnlyNorm):
		norm.Finish(b, k)
	case k.Has(op.OnlySums):
		norm.SumOutput(b, k)
	case k.Has(op.Check):
		conv.Lower(b, k)
	default:
		afterNorm(b, k, func() { conv.Lower(b, new(k.AfterNorm())) })
		if k.HasSums() {
			norm.SumOutput(b, k)
		}
	}
}

// afterNorm finishes a convolution's norm, if it has one, and gives that result to the steps that rest adds.
func afterNorm(b *jit.Builder, k *op.Key, rest func()) {
	input := map[op.Slot]driver.Arg{}
	if k.FinishesNorm() {
		norm.Finish(b, k)
		input[k.Kind.Input()] = jit.Operand(op.Finished)
	}
	b.Redirect(input, rest)
}

// appliesEpilogue reports whether an operation's own kernel does. Otherwise a second one follows it.
func appliesEpilogue(k *op.Key) bool {
	if y := &k.Operands[op.Y]; k.Kind == op.LayerNorm {
		return y.Bytes() == y.Len()*y.DType.Size() // it has no gaps
	}
	return k.Kind == op.Map || k.Kind.IsConv() || k.Kind == op.BatchNorm || k.Kind == op.GroupNorm || k.Kind == op.Excite || k.Kind == op.Expand || k.Kind == op.FeedForward
}

// BeatsHeuristics reports whether the general lowering is a better first plan than the first choice of cuDNN.
func (l *Library) BeatsHeuristics(k *op.Key) bool { return conv.BeatsHeuristics(l.Library, k) }

// Specialized lists kernels for one exact convolution, the most promising first.
func (l *Library) Specialized(k *op.Key) []jit.Variant {
	if !k.Kind.IsConv() {
		return nil
	}
	variants := conv.Specialized(l.Library, k)
	if k.PreparesInput() {
		for _, v := range conv.Specialized(l.Library, new(k.WithoutPrologue())) {
			tile, _, _ := strings.Cut(v.Name, ",")
			if !slices.ContainsFunc(variants, func(direct jit.Variant) bool { return strings.HasPrefix(direct.Name+",", tile+",") }) {
				variants = append(variants, l.afterPrologue(*k, v))
			}
		}
	}
	if k.FinishesNorm() {
		for _, v := range conv.Specialized(l.Library, new(k.AfterNorm())) {
			variants = append(variants, l.normApart(*k, v))
		}
	}
	for i := 0; i < len(variants) && k.HasSums(); i++ {
		variants[i] = l.withSums(*k, variants[i])
	}
	return variants
}

// normApart returns the variant that finishes a convolution's norm, and then runs a variant for the rest.
func (l *Library) normApart(k op.Key, rest jit.Variant) jit.Variant {
	name := rest.Name + ", norm apart"
	return jit.Variant{Name: name, Build: func() (jit.Lowered, error) {
		lowered, err := rest.Build()
		if err != nil {
			return lowered, err
		}
		return l.around(name, lowered, func(b *jit.Builder) { afterNorm(b, &k, func() { b.Append(lowered) }) })
	}}
}

// withSums follows a variant with a pass for the convolution's sums, unless its own kernel gives them.
func (l *Library) withSums(k op.Key, v jit.Variant) jit.Variant {
	return jit.Variant{Name: v.Name, Build: func() (jit.Lowered, error) {
		lowered, err := v.Build()
		if err != nil || norm.GivesSums(lowered) {
			return lowered, err
		}
		return l.around(v.Name, lowered, func(b *jit.Builder) {
			b.Append(lowered)
			norm.SumOutput(b, &k)
		})
	}}
}

// around returns the steps that add gives a builder, among which it appends those of a finished lowering.
func (l *Library) around(name string, inner jit.Lowered, add func(*jit.Builder)) (jit.Lowered, error) {
	b := l.NewBuilder(name)
	b.Reserve(int(inner.Workspace))
	add(b)
	whole, err := b.Finish()
	if err != nil {
		err = errors.Join(err, inner.Release())
	}
	return whole, err
}

// afterPrologue returns the variant that runs a prologue into the workspace, and then a variant for the rest.
func (l *Library) afterPrologue(k op.Key, rest jit.Variant) jit.Variant {
	name := rest.Name + ", prologue apart"
	return jit.Variant{Name: name, Build: func() (jit.Lowered, error) {
		lowered, err := rest.Build()
		if err != nil {
			return lowered, err
		}
		return l.around(name, lowered, func(b *jit.Builder) {
			bare := k.WithoutPrologue()
			x := b.Reserve(bare.Operands[op.X].Bytes())
			elementwise.Prologue(b, &k, x)
			b.Redirect(map[op.Slot]driver.Arg{op.X: x}, func() { b.Append(lowered) })
		})
	}}
}
