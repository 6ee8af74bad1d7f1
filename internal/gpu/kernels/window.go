package kernels

import (
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// volumes is the part that Pool and Resample share: the host's half of cuda/volume.cuh.
type volumes struct {
	indexing
	in, out  op.Desc // the shapes of the forward pass
	grid     op.Desc // what the threads cover: the output, unless a kernel takes it in cells
	from, to op.Slot
	width    int
	key      *op.Key
	defines  defines
}

func (b *builder) volumes(k *op.Key) volumes {
	v := volumes{key: k, from: op.X, to: op.Y, in: k.Operands[op.X].Volume(), out: k.Operands[op.Y].Volume()}
	if k.Has(op.Gradient) {
		v.from, v.to, v.in, v.out = op.DY, op.DX, k.Operands[op.DX].Volume(), k.Operands[op.DY].Volume()
	}
	v.grid = k.Operands[v.to].Volume()
	var reaches []int
	for a := range 3 {
		in, out := v.in.Shape[2+a], v.out.Shape[2+a]
		reaches = append(reaches, max(k.Pad[a], -k.Pad[a])+k.Kernel[a]*k.Dilation[a]+(out+1)*k.Stride[a])
		if k.Has(op.Adaptive) || k.Fn == op.Linear {
			reaches = append(reaches, 2*min(in+1, narrowLimit)*min(out+1, narrowLimit))
		}
	}
	v.indexing, v.width = b.indexing(k, reaches...), op.MaxAlign/v.in.DType.Size()
	for _, d := range k.Operands {
		if d.Present() && !packsChannels(&d, v.width) {
			v.width = 1
		}
	}
	v.defines = v.with(defines{"ELEMENT": v.in.DType, "WIDTH": v.width, "GRADIENT": k.Has(op.Gradient)})
	return v
}

// packsChannels reports whether d's channels can be read in packs.
func packsChannels(d *op.Desc, width int) bool {
	return d.Shape[1]%width == 0 && slices.Concat(axisOrder{1}, logicalOrder(d).without(1)).packing(d, width) == packed
}

// points returns how many there are in d, and the words of Points.
func (v *volumes) points(d *op.Desc) (int, []any) {
	inner, outer := 1, d.Shape[1]/v.width
	if v.width > 1 || d.Strides[1] < d.Strides[4] {
		inner, outer = outer, inner
	}
	count := d.Len() / v.width
	return count, []any{count, v.divisor(inner), v.divisor(d.Shape[2]), v.divisor(d.Shape[3]), v.divisor(d.Shape[4]), v.divisor(outer)}
}

// volume returns the words of a Volume.
func (v *volumes) volume(s op.Slot) []any {
	d := v.key.Operands[s].Volume()
	return []any{s, d.Strides[:5]}
}

// run launches a kernel on the grid. Its Params are those points, the geometry, the input, the output
// and the rest.
func (v *volumes) run(b *builder, file, name string, geometry []any, rest ...any) {
	threads, points := v.points(&v.grid)
	b.launch(launch{file: file, name: name, defines: v.defines}.cover(threads), points, geometry, v.volume(v.from), v.volume(v.to), rest)
}

func (b *builder) pool(k *op.Key) {
	v := b.volumes(k)
	if v.averagesPlanes() && !k.Has(op.Gradient) {
		sum := op.Key{Kind: op.Reduce, Fn: op.Identity, Operands: k.Operands} // X is A, and Y is Out
		b.reduce(&sum, 1/float64(v.in.Shape[2]*v.in.Shape[3]*v.in.Shape[4]))
		return
	}
	var geometry []any
	for a := range 3 {
		geometry = append(geometry, v.in.Shape[2+a], v.out.Shape[2+a], k.Kernel[a], k.Stride[a], k.Dilation[a], k.Pad[a])
	}
	geometry = append(geometry, k.Has(op.Adaptive), k.Has(op.CountPadding))
	kernel, stride := v.fixedWindow()
	mark, markBytes := "Index", int(v.indexing/8)
	if kernel != 0 {
		mark, markBytes = "uint8", 1
	}
	v.defines["MAXIMUM"], v.defines["KERNEL"], v.defines["STRIDE"], v.defines["MARK"] = k.Fn == op.Max, kernel, stride, mark
	v.defines["PLANES"] = v.averagesPlanes()

	name, marks := "safednn_pool", []any{make([]int, 6)}
	if k.Has(op.Gradient) {
		name = "safednn_pool_gradient"
		for a := 0; a < 3 && kernel != 0; a++ {
			v.grid.Shape[2+a] = ceilDiv(v.in.Shape[2+a]+k.Pad[a]%k.Stride[a], k.Stride[a])
		}
	}
	if k.Has(op.Gradient) && k.Fn == op.Max {
		layout := k.Operands[op.X].Layout()
		if v.width > 1 {
			layout = op.ChannelsLast
		}
		dense := v.out.Like(op.Uint8, layout)
		marks = []any{b.reserve(dense.Len() * markBytes), dense.Strides[:5]}
		threads, points := v.points(&dense)
		b.launch(launch{file: "pool.cu", name: "safednn_pool_mark", defines: v.defines}.cover(threads),
			points, geometry, v.volume(op.X), v.volume(op.DX), marks)
	}
	v.run(b, "pool.cu", name, geometry, marks...)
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
	const mostTaps = 9 // larger windows would take too long to compile
	k := v.key
	if k.Has(op.Adaptive) || k.Dilation != op.Unit.Dilation || v.in.Len() == 0 || v.out.Len() == 0 {
		return 0, 0
	}
	for a, taps, cell := 0, 1, 1; a < 3; a++ {
		taps, cell = taps*k.Kernel[a], cell*k.Stride[a]
		if max(taps, cell) > mostTaps || k.Pad[a] >= k.Kernel[a] || (v.out.Shape[2+a]-1)*k.Stride[a]-k.Pad[a] >= v.in.Shape[2+a] {
			return 0, 0
		}
		kernel, stride = kernel*10+k.Kernel[a], stride*10+k.Stride[a]
	}
	return kernel, stride
}

func (b *builder) resample(k *op.Key) {
	v := b.volumes(k)
	if v.in.Len() == 0 && v.out.Len() > 0 && !k.Has(op.Gradient) {
		b.fail("an input of shape %v has nothing to resample", k.Operands[op.X].Dims())
	}
	var geometry []any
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
		geometry = append(geometry, in, out, slope, intercept, v.divisor(denominator), scale)
	}
	v.defines["FN"] = fnNames[k.Fn]
	v.run(b, "resample.cu", "safednn_resample", geometry)
}
