package fake

import (
	"cmp"
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// Conv is one pass of a convolution on seeded data, which tests run on a fake and compare with the CPU device.
// Its slots are the caller's: X is the input, even if it is transposed.
type Conv struct {
	Pass   op.Kind // by default forward
	X, W   []int
	DType  tensor.DType // by default float32
	Config conv.Config

	Bias, Residual, InPlace, Accumulate bool

	Epilogue op.Epilogue // of a forward pass
	Extras   []op.Desc   // its inputs
	Gap      int         // with an epilogue, the channels of a wider tensor that are not the output's
	KeepOwn  bool        // with an epilogue, the result before it is stored too, and Read appends it

	Prologue *op.Key // of a forward pass: the key whose Scale, Shift, flag Rectified and strides of X it takes

	Layouts [op.Residual + 1]tensor.Layout
	Offsets [op.Residual + 1]int // in elements, from an aligned address
	Factor  *float64             // multiplies X, as for a warm-up on zeros or NaN
}

// Bound is a Conv with its tensors.
type Bound struct {
	Conv
	operands [op.Slots]*tensor.Tensor
	around   *tensor.Tensor // the output, with a margin on each side
}

const margin = 16

// Bind makes the operands. They hold multiples of 1/4, which every dtype keeps, and a plain output holds NaN.
func (c Conv) Bind(q cudnn.Queue) *Bound {
	b, out := &Bound{Conv: c}, c.Pass.Output()
	y, _ := conv.OutputShape(c.X, c.W, c.Config) // the call returns any error
	shapes := [...][]int{op.X: c.X, op.W: c.W, op.Y: y, op.Bias: nil, op.Residual: nil}
	if c.Bias {
		shapes[op.Bias] = y[1:2]
	}
	if c.Residual && !c.InPlace {
		shapes[op.Residual] = y
	}
	for s, shape := range shapes {
		if shape == nil {
			continue
		}
		wider := slices.Clone(shape)
		if op.Slot(s) == out && c.Gap > 0 {
			wider[1] += c.Gap
		}
		d, start := op.Dense(cmp.Or(c.DType, tensor.Float32), c.Layouts[s], wider...), margin+c.Offsets[s]
		if op.Slot(s) == op.X && c.Prologue != nil {
			d = op.Desc{DType: d.DType, Rank: d.Rank, Shape: d.Shape, Strides: c.Prologue.Operands[op.X].Strides}
		}
		length := d.Bytes() / d.DType.Size()
		values, r := make([]float64, start+length+margin), rand.New(rand.NewPCG(1, uint64(s)))
		for i := range values {
			values[i] = float64(r.IntN(9)-4) / 4
			switch {
			case op.Slot(s) == out && !c.Accumulate && !c.InPlace && i >= start && i < start+d.Len():
				values[i] = math.NaN()
			case op.Slot(s) == op.X && c.Factor != nil:
				values[i] *= *c.Factor
			}
		}
		wide := tensor.FromSlice(q, values)
		whole := tensor.Cast(q, wide, d.DType)
		if whole != wide {
			wide.Free()
		}
		b.operands[s] = whole.Slice(0, start, start+length).Strided(shape, d.Strides[:d.Rank])
		if op.Slot(s) == out {
			b.around = whole
		}
	}
	for i, d := range c.Extras {
		b.operands[op.Extra+op.Slot(i)] = quarters(q, d, uint64(i))
	}
	for _, s := range []op.Slot{op.Scale, op.Shift} {
		if c.Prologue != nil && c.Prologue.Operands[s].Present() {
			b.operands[s] = quarters(q, c.Prologue.Operands[s], uint64(s))
		}
	}
	if y := b.operands[op.Y]; c.KeepOwn {
		start := margin + c.Offsets[op.Y]
		b.operands[op.Own] = tensor.Full(q, y.DType(), 0.75, start+y.Len()).Slice(0, start, start+y.Len()).Strided(y.Shape(), y.Strides())
	}
	return b
}

// quarters returns a tensor of seeded multiples of 1/4.
func quarters(q cudnn.Queue, d op.Desc, seed uint64) *tensor.Tensor {
	values, r := make([]float64, d.Bytes()/d.DType.Size()), rand.New(rand.NewPCG(2, seed))
	for j := range values {
		values[j] = float64(r.IntN(17)-8) / 4
	}
	return tensor.Cast(q, tensor.FromSlice(q, values), d.DType).Strided(d.Dims(), d.Strides[:d.Rank])
}

// Queue makes the call.
func (b *Bound) Queue(q cudnn.Queue) error {
	x, w, y, cfg := b.operands[op.X], b.operands[op.W], b.operands[op.Y], b.Config
	switch b.Pass {
	case op.ConvData:
		return conv.Backward(q, conv.Gradients{DX: x, AccumulateDX: b.Accumulate}, y, unread(q, x), w, cfg)
	case op.ConvWeight:
		return conv.Backward(q, conv.Gradients{DWeight: w, AccumulateDWeight: b.Accumulate}, y, x, unread(q, w), cfg)
	default:
		cfg.Bias, cfg.Residual = b.operands[op.Bias], b.operands[op.Residual]
		if b.InPlace {
			cfg.Residual = cmp.Or(b.operands[op.Own], y)
		}
		if b.Epilogue.Present() || b.Prologue != nil {
			return b.queueFused(q, y, x, w, &cfg)
		}
		return conv.Forward(q, y, x, w, cfg)
	}
}

// queueFused makes the call that the graph's fuser would.
func (b *Bound) queueFused(q cudnn.Queue, y, x, w *tensor.Tensor, cfg *conv.Config) error {
	kind := op.ConvForward
	if cfg.Transposed {
		kind, x, y = op.ConvData, y, x
	}
	c := core.Begin(q, kind, "fused", cfg.Name)
	c.Set(op.Transposed, cfg.Transposed)
	c.Epilogue = b.Epilogue
	c.Set(op.Rectified, b.Prologue != nil && b.Prologue.Has(op.Rectified))
	if cfg.ReLU {
		c.Fn = op.ReLU
	}
	operands := b.operands
	operands[op.X], operands[op.W], operands[op.Y], operands[op.Residual] = x, w, y, cfg.Residual
	for s, t := range operands {
		c.Maybe(op.Slot(s), (*core.Tensor)(t))
	}
	c.SetGeometry(&op.Geometry{
		Stride: cfg.Stride, Padding: cfg.Padding, PaddingEnd: cfg.PaddingEnd, Dilation: cfg.Dilation, OutputPadding: cfg.OutputPadding, Groups: cfg.Groups,
	})
	return c.Run()
}

// unread stands for an operand of which a pass needs only the shape.
func unread(q cudnn.Queue, t *tensor.Tensor) *tensor.Tensor {
	return tensor.Empty(q, t.DType(), t.Layout(), t.Shape()...)
}

// Read returns the memory of the output, with its margins.
func (b *Bound) Read(q cudnn.Queue) ([]float64, error) {
	values, err := tensor.ToSlice[float64](context.Background(), q, b.around)
	if !b.KeepOwn || err != nil {
		return values, err
	}
	own, err := tensor.ToSlice[float64](context.Background(), q, b.operands[op.Own])
	return append(values, own...), err
}

// Run makes the call in a scope of its own, and returns what Read does.
func (c Conv) Run(q cudnn.Queue) ([]float64, error) {
	sc := q.Scope()
	defer sc.Close() //nolint:errcheck // Queue and Read return its errors
	b := c.Bind(sc)
	if err := b.Queue(sc); err != nil {
		return nil, err
	}
	return b.Read(sc)
}

// Want returns the result of the CPU device in float64, or if it is fused in its own dtype.
func (c Conv) Want(t testing.TB) []float64 {
	d, err := cudnn.Open("cpu")
	require.NoError(t, err)
	defer d.Close() //nolint:errcheck // its work is done
	s, err := d.NewStream()
	require.NoError(t, err)
	if !c.Epilogue.Present() && c.Prologue == nil {
		c.DType = tensor.Float64
	}
	want, err := c.Run(s)
	require.NoError(t, err)
	return want
}

// Agrees reports whether got is right. Sums of these operands are exact in float32, so only half types may round:
// once for the sum, and once for what is added to it.
// An epilogue may magnify any difference, so with one they must be equal.
func (c Conv) Agrees(got, want []float64) bool {
	if c.Epilogue.Present() {
		return slices.EqualFunc(got, want, func(g, w float64) bool { return g == w || math.IsNaN(g) && math.IsNaN(w) })
	}
	limit := 0.0
	if c.DType.Size() == 2 {
		limit = 2 * op.Roundoff(c.DType) * (max(slices.Max(want), -slices.Min(want)) + 2)
	}
	return slices.EqualFunc(got, want, func(g, w float64) bool { return math.Abs(g-w) <= limit })
}

// Check requires that the call succeeds and is right.
func (c Conv) Check(t testing.TB, q cudnn.Queue) {
	t.Helper()
	got, err := c.Run(q)
	require.NoError(t, err, "%+v", c)
	require.True(t, c.Agrees(got, c.Want(t)), "a wrong result for %+v", c)
}
