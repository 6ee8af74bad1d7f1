package cpu

import (
	"math"

	"github.com/safednn/safednn/internal/op"
)

// reach is the inputs that one output reads along one axis. Pooling, resampling and padding differ only in these.
type reach struct {
	first, step, count int
	head, tail         float64 // the weight of the first input, and of each other one
}

func (r *reach) weight(i int) float64 { return choose(i == 0, r.head, r.tail) }

// poolReach returns the window of output i of out, along an axis with in inputs.
func poolReach(o *op.Op, axis, i, in, out int) reach {
	if o.Has(op.Adaptive) {
		first := i * in / out
		count := ceilDiv((i+1)*in, out) - first
		return reach{first, 1, count, 1 / float64(count), 1 / float64(count)}
	}
	start, step := i*o.Stride[axis]-o.Pad[axis], o.Dilation[axis]
	tapsBefore := func(limit int) int { return min(o.Kernel[axis], ceilDiv(max(limit-start, 0), step)) }
	count := tapsBefore(in) - tapsBefore(0)
	divisor := count
	if o.Has(op.CountPadding) {
		divisor = tapsBefore(in + o.Pad[axis])
	}
	return reach{start + tapsBefore(0)*step, step, count, 1 / float64(divisor), 1 / float64(divisor)}
}

// resampleReach is like poolReach.
func resampleReach(o *op.Op, axis, i, in, out int) reach {
	at := i - o.Pad[axis]
	switch o.Fn {
	case op.Linear:
		source := max((float64(i)+0.5)*float64(in)/float64(out)-0.5, 0)
		if o.Has(op.AlignCorners) {
			source = float64(i) * float64(in-1) / float64(max(out-1, 1))
		}
		at = int(source)
		if fraction := source - float64(at); fraction > 0 && at+1 < in {
			return reach{at, 1, 2, 1 - fraction, fraction}
		}
	case op.Nearest:
		switch out {
		case in:
			at = i
		case 2 * in:
			at = i / 2
		default: // PyTorch's choice of neighbour depends on this rounding
			at = int(float32(i) * (float32(in) / float32(out)))
		}
	case op.Reflect:
		at = max(at, -at)
		at = min(at, 2*(in-1)-at)
	case op.Circular:
		at = (at%in + in) % in
	}
	return reach{first: max(0, min(at, in-1)), count: 1, head: 1}
}

// window is the reach of one output along the three axes, as offsets in a dense plane.
type window struct{ d, h, w *reach }

// slide runs a Pool or a Resample, one plane (a channel of a sample) at a time.
func slide(o *op.Op, reachOf func(o *op.Op, axis, i, in, out int) reach) {
	x, in, out := volume(o, op.X), volume(o, op.X), volume(o, op.Y)
	gradient := o.Has(op.Gradient)
	if gradient {
		in, out = volume(o, op.DX), volume(o, op.DY)
	}
	if in.Len() == 0 {
		eachRow(func(r *row, buf *buffers) { store(r[0], buf[0][:r[0].n], false) }, volume(o, op.Y))
		return
	}
	var reaches [3][]reach
	stride := 1
	for axis := 2; axis >= 0; axis-- {
		reaches[axis] = make([]reach, out.Shape[2+axis])
		for i := range reaches[axis] {
			r := reachOf(o, axis, i, in.Shape[2+axis], out.Shape[2+axis])
			r.first, r.step = r.first*stride, r.step*stride
			reaches[axis][i] = r
		}
		stride *= in.Shape[2+axis]
	}
	inPlanes, outPlanes, xPlanes := newPlanes(in), newPlanes(out), newPlanes(x)
	parallel(in.Shape[0]*in.Shape[1], inPlanes.points+outPlanes.points, func(lo, hi int) {
		inputs, outputs := make([]float64, inPlanes.points), make([]float64, outPlanes.points)
		var dx []float64
		if gradient {
			dx = make([]float64, len(inputs))
		}
		for plane := lo; plane < hi; plane++ {
			if !gradient || o.Fn == op.Max {
				xPlanes.load(plane, inputs)
			}
			if gradient {
				clear(dx)
				outPlanes.load(plane, outputs)
			}
			slidePlane(&reaches, o.Fn == op.Max, inputs, outputs, dx)
			if gradient {
				inPlanes.store(plane, dx)
			} else {
				outPlanes.store(plane, outputs)
			}
		}
	})
}

// slidePlane computes y from x or, if there is a dx, adds to it the gradient that y holds.
func slidePlane(reaches *[3][]reach, isMax bool, x, y, dx []float64) {
	i := 0
	for d := range reaches[0] {
		for h := range reaches[1] {
			for w := range reaches[2] {
				win := window{&reaches[0][d], &reaches[1][h], &reaches[2][w]}
				switch {
				case isMax && dx == nil:
					_, y[i] = win.largest(x)
				case isMax:
					if at, _ := win.largest(x); at != outside {
						dx[at] += y[i]
					}
				case dx == nil:
					y[i] = 0
					win.each(func(at int, weight float64) { y[i] += weight * x[at] })
				default:
					win.each(func(at int, weight float64) { dx[at] += weight * y[i] })
				}
				i++
			}
		}
	}
}

func (win window) each(visit func(at int, weight float64)) {
	for d := range win.d.count {
		for h := range win.h.count {
			at, weight := win.d.first+d*win.d.step+win.h.first+h*win.h.step+win.w.first, win.d.weight(d)*win.h.weight(h)
			for w := range win.w.count {
				visit(at+w*win.w.step, weight*win.w.weight(w))
			}
		}
	}
}

// largest returns the first maximum or, like PyTorch, the last NaN.
func (win window) largest(x []float64) (best int, value float64) {
	best, value = outside, math.Inf(-1)
	win.each(func(at int, _ float64) {
		if v := x[at]; v > value || math.IsNaN(v) || best == outside {
			best, value = at, v
		}
	})
	return best, value
}

// planes copies the planes of a volume to and from dense arrays.
type planes struct {
	*tensor
	points int
	lines  []run // those of the first plane, in row-major order
}

func newPlanes(t *tensor) planes {
	p := planes{tensor: t, points: product(t.spatial())}
	for d := range t.Shape[2] {
		for h := range t.Shape[3] {
			line := t.along(4, t.offset(0, [3]int{d, h, 0}))
			if last := len(p.lines) - 1; last >= 0 && p.lines[last].at+p.lines[last].n*line.step == line.at {
				p.lines[last].n += line.n
			} else {
				p.lines = append(p.lines, line)
			}
		}
	}
	return p
}

func (p planes) start(plane int) int {
	return plane/p.Shape[1]*p.Strides[0] + plane%p.Shape[1]*p.Strides[1]
}

func (p planes) load(plane int, dense []float64) {
	for _, line := range p.lines {
		line.at += p.start(plane)
		dense = dense[len(load(dense, line)):]
	}
}

func (p planes) store(plane int, dense []float64) {
	for _, line := range p.lines {
		line.at += p.start(plane)
		store(line, dense[:line.n], false)
		dense = dense[line.n:]
	}
}
