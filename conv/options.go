package conv

import (
	"slices"

	"github.com/safednn/safednn/tensor"
)

// Option configures a new [Layer]. One that takes several sizes takes one for all spatial axes, or one for each.
type Option struct{ apply func(*options) }

type options struct {
	Config
	kernel []int
	bias   bool
	dtype  tensor.DType
	layout tensor.Layout
}

// Name sets the name that errors and fault reports give the layer.
func Name(name string) Option { return Option{func(o *options) { o.Name = name }} }

// DType sets the element type of the parameters, and so of the input. The default is float32.
func DType(dtype tensor.DType) Option { return Option{func(o *options) { o.dtype = dtype }} }

// Layout sets the weight's layout. The default is channels-first; a layer is fastest when its input has the same.
func Layout(layout tensor.Layout) Option { return Option{func(o *options) { o.layout = layout }} }

// Kernel replaces the constructor's kernel size, for a kernel that is not square.
func Kernel(sizes ...int) Option {
	return Option{func(o *options) { o.kernel = slices.Clone(sizes) }}
}

// Stride sets the step between windows. The default is 1.
func Stride(steps ...int) Option {
	return Option{func(o *options) { o.Stride = slices.Clone(steps) }}
}

// Padding sets the zeros before and after the input. A transposed layer trims its output by as much. The default is 0.
func Padding(sizes ...int) Option {
	return Option{func(o *options) { o.Padding = slices.Clone(sizes) }}
}

// PaddingEnd sets the padding after the input, where it differs from [Padding].
func PaddingEnd(sizes ...int) Option {
	return Option{func(o *options) { o.PaddingEnd = slices.Clone(sizes) }}
}

// Same pads so that the output has the input's size, with any odd zero at the end. The stride must be 1.
func Same() Option { return Option{func(o *options) { o.Same = true }} }

// Dilation sets the step between the kernel's taps. The default is 1.
func Dilation(steps ...int) Option {
	return Option{func(o *options) { o.Dilation = slices.Clone(steps) }}
}

// OutputPadding lengthens a transposed layer's output at its end. It must be less than the stride or the dilation.
func OutputPadding(sizes ...int) Option {
	return Option{func(o *options) { o.OutputPadding = slices.Clone(sizes) }}
}

// Groups splits the input and output channels into n groups that are convolved apart.
// With as many as there are input channels the layer is depthwise. The default is 1.
func Groups(n int) Option { return Option{func(o *options) { o.Groups = n }} }

// Bias sets whether the layer has a bias. By default it has.
func Bias(on bool) Option { return Option{func(o *options) { o.bias = on }} }

// ReLU makes the layer end in a ReLU, which is fused with it.
func ReLU() Option { return Option{func(o *options) { o.ReLU = true }} }
