package op

import (
	"cmp"
	"encoding/json"
	"slices"

	"github.com/safednn/safednn/internal/errs"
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

	Training   bool     `json:"training,omitempty" for:"batchnorm"`
	Eps        *float64 `json:"eps,omitempty" for:"batchnorm"`
	Momentum   *float64 `json:"momentum,omitempty" for:"batchnorm"`
	Cumulative bool     `json:"cumulative,omitempty" for:"batchnorm"`

	Residual   bool                `json:"residual,omitempty"`
	ReLU       bool                `json:"relu,omitempty"`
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
	CaseConv          = "conv"
	CaseConvTranspose = "conv_transpose"
	CaseBatchNorm     = "batchnorm"
)

// CaseNames are the operands' names in case files and tensor files. A case's slots are those that its caller sees.
var CaseNames = [Slots]string{
	X: "x", W: "weight", Y: "y", Bias: "bias", Residual: "residual",
	DX: "dx", DW: "dweight", DY: "dy", DBias: "dbias", DResidual: "dresidual",
	RunningMean: "running_mean", RunningVar: "running_var", Mean: "mean", InvStd: "invstd", State: "num_batches_tracked",
}

// String returns the case as one line of JSON, or "" if JSON cannot hold one of its numbers.
func (c *Case) String() string {
	text, _ := json.Marshal(c)
	return string(text)
}

// Geometry returns a convolution's settings.
func (c *Case) Geometry() Geometry {
	g := Geometry{Stride: c.Stride, Padding: c.Padding, PaddingEnd: c.PaddingEnd, Dilation: c.Dilation, OutputPadding: c.OutputPadding}
	if c.Groups != nil {
		g.Groups = *c.Groups
	}
	return g
}

// implied returns the shape and dtype of every operand before Omit and Operands. An absent one has no dtype.
// Where the call is not valid the output is empty, so that running it gives the call's own error.
func (c *Case) implied() (all [Slots]Override) {
	dtype, _ := ParseDType(c.DType)
	add := func(on bool, t DType, shape []int, slots ...Slot) {
		for _, s := range slots {
			if on && (c.Backward || s < DX || s > DResidual) {
				all[s] = Override{DType: t.String(), Shape: shape, Layout: c.Layout}
			}
		}
	}
	output, weight, vectors := c.Input, c.Weight, dtype
	if c.Op != CaseBatchNorm {
		o, g := Op{Key: Key{Kind: ConvForward}}, c.Geometry()
		if c.Op == CaseConvTranspose {
			o.Kind, o.Flags = ConvData, Transposed
		}
		var e *errs.Error
		if output, e = o.ConvShape(&g, c.Input, c.Weight); e != nil {
			output = []int{0, 0}
		}
	}
	channels := []int{valueAt(output, 1, 0)}
	if c.Op == CaseBatchNorm {
		if vectors = Accumulator(dtype); weight == nil {
			weight = channels
		}
		add(true, vectors, channels, RunningMean, RunningVar)
		add(c.Training, vectors, channels, Mean, InvStd)
		add(c.Training, Int64, []int{}, State)
		add(c.Residual, dtype, output, DResidual)
	}
	add(true, dtype, c.Input, X, DX)
	add(true, vectors, weight, W, DW)
	add(true, dtype, output, Y, DY)
	add(c.Bias, vectors, channels, Bias, DBias)
	add(c.Residual, dtype, output, Residual)
	return all
}

// Descs describes the operands. The case's names, dtypes and layouts must be ones that exist.
func (c *Case) Descs() (descs [Slots]Desc, e *errs.Error) {
	for s, implied := range c.implied() {
		name := CaseNames[s]
		if implied.DType == "" || slices.Contains(c.Omit, name) {
			continue
		}
		if descs[s], e = c.Operands[name].describe(implied); e != nil {
			return descs, whose(name, e)
		}
	}
	return descs, nil
}

func (v Override) describe(implied Override) (Desc, *errs.Error) {
	if v.Shape == nil {
		v.Shape = implied.Shape
	}
	dtype, _ := ParseDType(cmp.Or(v.DType, implied.DType))
	layout := ChannelsFirst
	if cmp.Or(v.Layout, implied.Layout) == ChannelsLast.String() {
		layout = ChannelsLast
	}
	d, e := NewDesc(dtype, layout, v.Shape)
	if e != nil || v.Strides == nil {
		return d, e
	}
	if len(v.Strides) != d.Rank {
		return d, errs.New(errs.ErrShape, "shape %v needs %d strides, not %v", d.Dims(), d.Rank, v.Strides)
	}
	for axis, stride := range v.Strides {
		if d.Strides[axis] = stride; stride < 0 || stride > MaxBytes/max(d.Shape[axis]-1, 1) {
			return d, errs.New(errs.ErrShape, "strides %v are negative, or take shape %v past 2^48 elements", v.Strides, d.Dims())
		}
	}
	return d, nil
}
