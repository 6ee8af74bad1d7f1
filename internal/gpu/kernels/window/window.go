package window

import (
	"slices"

	"github.com/safednn/safednn/internal/gpu/kernels/elementwise"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// volumes is the part that Pool and Resample share: the host's half of volume.cuh.
type volumes struct {
	jit.Indexing
	in, out  op.Desc // the shapes of the forward pass
	grid     op.Desc // what the threads cover: the output, unless a kernel takes it in cells
	from, to op.Slot
	width    int
	key      *op.Key
	defines  jit.Defines
}

func newVolumes(b *jit.Builder, k *op.Key) volumes {
	v := volumes{key: k, from: op.X, to: op.Y, in: k.Operands[op.X].Volume(), out: k.Operands[op.Y].Volume()}
	if k.Has(op.Gradient) {
		v.from, v.to, v.in, v.out = op.DY, op.DX, k.Operands[op.DX].Volume(), k.Operands[op.DY].Volume()
	}
	v.grid = k.Operands[v.to].Volume()
	var reaches []int
	for a := range 3 {
		in, out := v.in.Shape[2+a], v.out.Shape[2+a]
		reaches = append(reaches, max(k.Pad[a], -k.Pad[a])+k.Kernel[a]*k.Dilation[a]+(out+1)*k.Stride[a])
		if k.Kind == op.Interpolate {
			reaches = append(reaches, out*mostTaps(k, in, out))
		} else if k.Has(op.Adaptive) || k.Fn == op.Linear {
			reaches = append(reaches, 2*min(in+1, jit.NarrowLimit)*min(out+1, jit.NarrowLimit))
		}
	}
	v.Indexing, v.width = b.Indexing(k, reaches...), op.MaxAlign/v.in.DType.Size()
	for _, d := range k.Operands[:op.Scale] {
		if d.Present() && !packsChannels(&d, v.width) {
			v.width = 1
		}
	}
	v.defines = v.With(jit.Defines{"ELEMENT": v.in.DType, "WIDTH": v.width, "GRADIENT": k.Has(op.Gradient)})
	return v
}

// packsChannels reports whether d's channels can be read in packs.
func packsChannels(d *op.Desc, width int) bool {
	return d.Shape[1]%width == 0 && slices.Concat(jit.AxisOrder{1}, jit.LogicalOrder(d).Without(1)).Packing(d, width) == jit.Packed
}

// points returns how many there are in d, and the fields of Points.
func (v *volumes) points(d *op.Desc) (int, jit.Fields) {
	inner, outer := 1, d.Shape[1]/v.width
	if v.width > 1 || d.Strides[1] < d.Strides[4] {
		inner, outer = outer, inner
	}
	count := d.Len() / v.width
	return count, jit.Fields{"count", count, "inner", v.Divisor(inner),
		"size", []jit.Fields{v.Divisor(d.Shape[2]), v.Divisor(d.Shape[3]), v.Divisor(d.Shape[4])}, "outer", v.Divisor(outer)}
}

// volume returns the fields of a Volume.
func (v *volumes) volume(s op.Slot) jit.Fields {
	d := v.key.Operands[s].Volume()
	return jit.Fields{"data", s, "stride", d.Strides[:5]}
}

// run launches a kernel on the grid. Its Params are those points, the geometry, the input, the output
// and the rest.
func (v *volumes) run(b *jit.Builder, file, name string, geometry jit.Fields, rest ...any) {
	threads, points := v.points(&v.grid)
	b.Launch(jit.Launch{Sources: sources, File: file, Name: name, Defines: v.defines}.Cover(threads),
		slices.Concat(jit.Fields{"points", points}, geometry, jit.Fields{"from", v.volume(v.from), "to", v.volume(v.to)}, rest))
}

// Pool lowers an op.Pool.
func Pool(b *jit.Builder, k *op.Key) {
	v := newVolumes(b, k)
	if v.averagesPlanes() && !k.Has(op.Gradient) {
		sum := op.Key{Kind: op.Reduce, Fn: op.Identity, Operands: k.Operands} // X is A, and Y is Out
		elementwise.Reduce(b, &sum, 1/float64(v.in.Shape[2]*v.in.Shape[3]*v.in.Shape[4]))
		return
	}
	var axes []jit.Fields
	for a := range 3 {
		axes = append(axes, jit.Fields{"in", v.in.Shape[2+a], "out", v.out.Shape[2+a],
			"kernel", k.Kernel[a], "stride", k.Stride[a], "dilation", k.Dilation[a], "pad", k.Pad[a]})
	}
	geometry := jit.Fields{"axis", axes, "adaptive", k.Has(op.Adaptive), "count_padding", k.Has(op.CountPadding)}
	kernel, stride := v.fixedWindow()
	mark, markBytes := "Index", int(v.Indexing/8)
	if kernel != 0 {
		mark, markBytes = "uint8", 1
	}
	v.defines["MAXIMUM"], v.defines["KERNEL"], v.defines["STRIDE"], v.defines["MARK"] = k.Fn == op.Max, kernel, stride, mark
	v.defines["PLANES"] = v.averagesPlanes()

	v.defines["SCALED"], v.defines["RECTIFIED"] = k.Operands[op.Scale].Present(), k.Has(op.Rectified)
	geometry = append(geometry, "scale", jit.OptionalOperand(k, op.Scale), "shift", jit.OptionalOperand(k, op.Shift))

	name, marks := "safednn_pool", jit.Fields{"data", jit.Null(), "stride", make([]int, 5)}
	marked := k.Operands[op.Index].Present()
	if marked {
		name, marks = "safednn_pool_mark", v.volume(op.Index)
	}
	if k.Has(op.Gradient) {
		name = "safednn_pool_gradient"
		for a := 0; a < 3 && kernel != 0; a++ {
			v.grid.Shape[2+a] = jit.CeilDiv(v.in.Shape[2+a]+k.Pad[a]%k.Stride[a], k.Stride[a])
		}
	}
	if k.Has(op.Gradient) && k.Fn == op.Max && !marked {
		layout := k.Operands[op.X].Layout()
		if v.width > 1 {
			layout = op.ChannelsLast
		}
		dense := v.out.Like(op.Uint8, layout)
		marks = jit.Fields{"data", b.Reserve(dense.Len() * markBytes), "stride", dense.Strides[:5]}
		threads, points := v.points(&dense)
		b.Launch(jit.Launch{Sources: sources, File: "pool.cu", Name: "safednn_pool_mark", Defines: v.defines}.Cover(threads),
			slices.Concat(jit.Fields{"points", points}, geometry, jit.Fields{"from", v.volume(op.X), "to", v.volume(op.DX), "marks", marks}))
	}
	v.run(b, "pool.cu", name, geometry, "marks", marks)
}

// averagesPlanes reports whether a pooling is a global average.
func (v *volumes) averagesPlanes() bool {
	k := v.key
	for a := range 3 {
		if v.out.Shape[2+a] != 1 || !k.Has(op.Adaptive) && (k.Kernel[a] != v.in.Shape[2+a] || k.Pad[a] != 0) {
			return false
		}
	}
	return k.Fn == op.Average
}

// fixedWindow returns the macros KERNEL and STRIDE. They are 0 unless the windows are small and none is empty.
func (v *volumes) fixedWindow() (kernel, stride int) {
	for a := 0; a < 3 && v.key.HasSmallWindows(); a++ {
		kernel, stride = kernel*10+v.key.Kernel[a], stride*10+v.key.Stride[a]
	}
	return kernel, stride
}

// resampleNames are the enumerators of Fn in resample.cu.
var resampleNames = map[op.Fn]string{
	op.Nearest: "NEAREST", op.Linear: "LINEAR", op.Reflect: "REFLECT", op.Replicate: "REPLICATE", op.Circular: "CIRCULAR",
}

// Resample lowers an op.Resample.
func Resample(b *jit.Builder, k *op.Key) {
	v := newVolumes(b, k)
	if v.in.Len() == 0 && v.out.Len() > 0 && !k.Has(op.Gradient) {
		b.Fail("an input of shape %v has nothing to resample", k.Operands[op.X].Dims())
	}
	var axes []jit.Fields
	for a := range 3 {
		in, out := v.in.Shape[2+a], v.out.Shape[2+a]
		slope, intercept, denominator, scale := 1, 0, 1, 0.0
		switch {
		case k.Fn == op.Linear && k.Has(op.AlignCorners):
			slope, denominator = in-1, out-1
		case k.Fn == op.Linear:
			slope, intercept, denominator = 2*in, in-out, 2*out
		case k.Fn != op.Nearest:
			intercept = -k.Pad[a]
		case out == 2*in:
			denominator = 2
		case out != in:
			scale = float64(float32(in) / float32(out))
		}
		axes = append(axes, jit.Fields{"in", in, "out", out, "slope", slope, "intercept", intercept, "denominator", v.Divisor(denominator), "scale", scale})
	}
	v.defines["FN"] = resampleNames[k.Fn]
	v.run(b, "resample.cu", "safednn_resample", jit.Fields{"axis", axes})
}
