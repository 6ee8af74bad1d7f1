// Package casefile describes a call as the JSON that `safednn replay` runs again.
package casefile

import (
	"cmp"
	"encoding/json"
	"slices"

	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
)

// Case is one convolution or batch norm as a case file states it. docs/replay.md describes the keys.
// The tag "for" names the one family that takes a key.
type Case struct {
	Version int    `json:"version"`
	Op      string `json:"op"`
	DType   string `json:"dtype"`
	Layout  string `json:"layout"`
	Input   []int  `json:"input"`
	Weight  []int  `json:"weight,omitzero"`
	Bias    bool   `json:"bias"`

	Stride        []int `json:"stride,omitempty" for:"conv"`
	Padding       []int `json:"padding,omitempty" for:"conv"`
	PaddingEnd    []int `json:"padding_end,omitempty" for:"conv"`
	OutputPadding []int `json:"output_padding,omitempty" for:"conv"`
	Dilation      []int `json:"dilation,omitempty" for:"conv"`
	Groups        *int  `json:"groups,omitempty" for:"conv"`
	Deterministic bool  `json:"deterministic,omitempty" for:"conv"`
	TF32          *bool `json:"tf32,omitempty" for:"conv"`

	Prologue []string `json:"prologue,omitempty" for:"conv"`
	KeepOwn  bool     `json:"keep_result,omitempty" for:"conv"`

	Training   bool     `json:"training,omitempty" for:"batchnorm"`
	Eps        *float64 `json:"eps,omitempty" for:"batchnorm"`
	Momentum   *float64 `json:"momentum,omitempty" for:"batchnorm"`
	Cumulative bool     `json:"cumulative,omitempty" for:"batchnorm"`

	Residual   bool                `json:"residual,omitempty"`
	ReLU       bool                `json:"relu,omitempty"`
	Epilogue   []Step              `json:"epilogue,omitempty"`
	Backward   bool                `json:"backward,omitempty"`
	Omit       []string            `json:"omit,omitempty"`
	Accumulate []string            `json:"accumulate,omitempty"`
	Operands   map[string]Override `json:"operands,omitempty"`
	Plan       string              `json:"plan,omitempty"`
}

// Override is how one operand differs from what the rest of a [Case] implies.
type Override struct {
	DType   string `json:"dtype,omitempty"`
	Shape   []int  `json:"shape,omitzero"`
	Layout  string `json:"layout,omitempty"`
	Strides []int  `json:"strides,omitempty"`
	Offset  int    `json:"offset,omitempty"` // in elements, from an aligned address
	SameAs  string `json:"same_as,omitempty"`
}

// The values of Case.Op.
const (
	Conv          = "conv"
	ConvTranspose = "conv_transpose"
	BatchNorm     = "batchnorm"
)

// Rectify stands in Case.Prologue, beside the names of its operands, for [op.Rectified].
const Rectify = "relu"

// Names are the operands' names in case files and tensor files. A case's slots are those that its caller sees.
var Names = [op.Slots]string{
	op.X: "x", op.W: "weight", op.Y: "y", op.Bias: "bias", op.Residual: "residual",
	op.DX: "dx", op.DW: "dweight", op.DY: "dy", op.DBias: "dbias", op.DResidual: "dresidual",
	op.RunningMean: "running_mean", op.RunningVar: "running_var", op.Mean: "mean", op.InvStd: "invstd", op.State: "num_batches_tracked",
	op.Scale: "scale", op.Shift: "shift", op.Own: "result",
	op.Extra: "extra0", "extra1", "extra2", "extra3",
}

// String returns the case as one line of JSON, or "" if JSON cannot hold one of its numbers.
func (c *Case) String() string {
	text, _ := json.Marshal(c)
	return string(text)
}

// Geometry returns a convolution's settings.
func (c *Case) Geometry() op.Geometry {
	g := op.Geometry{Stride: c.Stride, Padding: c.Padding, PaddingEnd: c.PaddingEnd, Dilation: c.Dilation, OutputPadding: c.OutputPadding}
	if c.Groups != nil {
		g.Groups = *c.Groups
	}
	return g
}

// implied returns the shape and dtype of every operand before Omit and Operands. An absent one has no dtype.
// Where the call is not valid the output is empty, so that running it gives the call's own error.
func (c *Case) implied() (all [op.Slots]Override) {
	dtype, _ := op.ParseDType(c.DType)
	add := func(on bool, t op.DType, shape []int, slots ...op.Slot) {
		for _, s := range slots {
			if on && (c.Backward || s < op.DX || s > op.DResidual) {
				all[s] = Override{DType: t.String(), Shape: shape, Layout: c.Layout}
			}
		}
	}
	output, weight, vectors := c.Input, c.Weight, dtype
	if c.Op != BatchNorm {
		o, g := op.Op{Key: op.Key{Kind: op.ConvForward}}, c.Geometry()
		if c.Op == ConvTranspose {
			o.Kind, o.Flags = op.ConvData, op.Transposed
		}
		var e *errs.Error
		output, e = o.ConvShape(&g, c.Input, c.Weight)
		if e != nil {
			output = []int{0, 0}
		}
	}
	channels := []int{0}
	if len(output) > 0 {
		channels[0] = output[min(1, len(output)-1)]
	}
	if c.Op == BatchNorm {
		vectors = op.Accumulator(dtype)
		if weight == nil {
			weight = channels
		}
		add(true, vectors, channels, op.RunningMean, op.RunningVar)
		add(c.Training, vectors, channels, op.Mean, op.InvStd)
		add(c.Training, op.Int64, []int{}, op.State)
		add(c.Residual, dtype, output, op.DResidual)
	}
	add(true, dtype, c.Input, op.X, op.DX)
	add(true, vectors, weight, op.W, op.DW)
	add(true, dtype, output, op.Y, op.DY)
	add(c.Bias, vectors, channels, op.Bias, op.DBias)
	add(c.Residual, dtype, output, op.Residual)
	for _, s := range []op.Slot{op.Scale, op.Shift} {
		add(slices.Contains(c.Prologue, Names[s]), dtype, c.Input, s)
	}
	add(c.KeepOwn, dtype, output, op.Own)
	for s := op.Extra; s < op.Slots; s++ {
		add(c.reads(s), dtype, output, s)
	}
	return all
}

// Descs describes the operands. The case's names, dtypes and layouts must be ones that exist.
func (c *Case) Descs() (descs [op.Slots]op.Desc, e *errs.Error) {
	for s, implied := range c.implied() {
		name := Names[s]
		if implied.DType == "" || slices.Contains(c.Omit, name) {
			continue
		}
		descs[s], e = c.Operands[name].describe(implied)
		if e != nil {
			e.Message = name + ": " + e.Message
			return descs, e
		}
	}
	return descs, nil
}

func (v Override) describe(implied Override) (op.Desc, *errs.Error) {
	if v.Shape == nil {
		v.Shape = implied.Shape
	}
	dtype, _ := op.ParseDType(cmp.Or(v.DType, implied.DType))
	layout := op.ChannelsFirst
	if cmp.Or(v.Layout, implied.Layout) == op.ChannelsLast.String() {
		layout = op.ChannelsLast
	}
	d, e := op.NewDesc(dtype, layout, v.Shape)
	if e != nil || v.Strides == nil {
		return d, e
	}
	if len(v.Strides) != d.Rank {
		return d, errs.New(errs.ErrShape, "shape %v needs %d strides, not %v", d.Dims(), d.Rank, v.Strides)
	}
	for axis, stride := range v.Strides {
		d.Strides[axis] = stride
		if stride < 0 || stride > op.MaxBytes/max(d.Shape[axis]-1, 1) {
			return d, errs.New(errs.ErrShape, "strides %v are negative, or take shape %v past 2^48 elements", v.Strides, d.Dims())
		}
	}
	return d, nil
}
