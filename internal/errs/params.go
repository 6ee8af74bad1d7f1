package errs

import (
	"fmt"
	"strings"
	"text/tabwriter"
)

// Operand describes one tensor of a failed call.
type Operand struct {
	Name    string // its role, such as "input" or "weight"
	DType   string
	Shape   []int
	Strides []int // in elements
	Device  string
	Address uintptr
}

// ConvolutionParams is everything that was passed to a convolution.
type ConvolutionParams struct {
	Pass          string // "forward", "data gradient", "weight gradient", or "backward" for all gradients
	Transposed    bool
	DType         string
	Padding       []int
	PaddingEnd    []int
	OutputPadding []int // of a transposed convolution
	Stride        []int
	Dilation      []int
	Groups        int
	ReLU          bool
	Accumulate    bool
	Deterministic bool
	TF32          bool
	Operands      []Operand
}

// String returns the dump, over several lines.
func (p *ConvolutionParams) String() string {
	padding := fmt.Sprint(p.Padding)
	if end := fmt.Sprint(p.PaddingEnd); end != padding {
		padding += " before, " + end + " after"
	}
	return fmt.Sprintf("ConvolutionParams\n  pass %s  dtype %s  padding %s  stride %v  dilation %v  groups %d  deterministic %t  tf32 %t%s%s%s\n%s",
		p.Pass, p.DType, padding, p.Stride, p.Dilation, p.Groups, p.Deterministic, p.TF32,
		mark(p.Transposed, fmt.Sprint("transposed, output padding ", p.OutputPadding)), mark(p.ReLU, "relu"), mark(p.Accumulate, "accumulate"), Table(p.Operands))
}

// BatchNormParams is everything that was passed to a batch norm.
type BatchNormParams struct {
	Pass     string // "forward" or "backward"
	DType    string
	Training bool
	Eps      float64
	Momentum float64
	ReLU     bool
	Operands []Operand
}

// String returns the dump, over several lines.
func (p *BatchNormParams) String() string {
	return fmt.Sprintf("BatchNormParams\n  pass %s  dtype %s  training %t  eps %g  momentum %g%s\n%s",
		p.Pass, p.DType, p.Training, p.Eps, p.Momentum, mark(p.ReLU, "relu"), Table(p.Operands))
}

// Table lays operands out one to a line, with no final newline.
func Table(operands []Operand) string {
	return columns(func(w *tabwriter.Writer) {
		for _, o := range operands {
			_, _ = fmt.Fprintf(w, "  %s\t%v\tstrides %v\t%s\t%s\t%#x\n", o.Name, o.Shape, o.Strides, o.DType, o.Device, o.Address)
		}
	})
}

func columns(write func(*tabwriter.Writer)) string {
	var b strings.Builder
	w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	write(w)
	_ = w.Flush() // a strings.Builder cannot fail
	return strings.TrimRight(b.String(), " \n")
}

func mark(on bool, word string) string {
	if on {
		return "  " + word
	}
	return ""
}
