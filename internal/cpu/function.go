package cpu

import (
	"math"
	"unsafe"

	"github.com/safednn/safednn/internal/cpu/simd"
	"github.com/safednn/safednn/internal/op"
)

// instruction is one function of a Map, a Reduce or an epilogue.
type instruction struct {
	op.Instruction
	floatLoop  op.Loop[float64]
	accumulate bool
}

// programOf returns the elementwise work of an operation, with scalars in the precision in which each step computes.
func programOf(o *op.Op) []instruction {
	var program []instruction
	for _, in := range o.Program() {
		if in.Result == op.Head {
			in.S1, in.S2 = o.Scalars[1], o.Scalars[2]
		}
		if in.Number == op.Float32 {
			in.S1, in.S2 = float64(float32(in.S1)), float64(float32(in.S2))
		}
		program = append(program, instruction{in, loopFor(&in), o.Has(op.Accumulate)})
	}
	return program
}

// run stores the function of a row of A, B and C in out.
func (in *instruction) run(out run, inputs []run, buf *buffers) {
	if in.Number == op.Int64 {
		s1, s2 := saturate(in.S1, math.MinInt64, math.MaxInt64), saturate(in.S2, math.MinInt64, math.MaxInt64)
		room := (*[len(buf)][rowLen]int64)(unsafe.Pointer(buf))
		store(out, evaluate(in.Formula, in.Int, inputs, room, s1, s2), in.accumulate)
		return
	}
	values := in.floats(inputs, buf)
	// Float64 serves for float32 too, except that truncation shows the difference: float32(0.2)*5 must give 1.
	if in.Number == op.Float32 && !in.DType.IsFloat() {
		for i, v := range values {
			values[i] = float64(float32(v))
		}
	}
	store(out, values, in.accumulate)
}

// floats returns the function of a row of A, B and C.
func (in *instruction) floats(inputs []run, buf *buffers) []float64 {
	return evaluate(in.Formula, in.floatLoop, inputs, (*[len(buf)][rowLen]float64)(buf), in.S1, in.S2)
}

func evaluate[T float64 | int64](f *op.Formula, loop op.Loop[T], inputs []run, room *[len(buffers{})][rowLen]T, s1, s2 T) []T {
	var values [3][]T
	for i := range f.Inputs {
		values[i] = load(room[i][:], inputs[i])
		if !inputs[i].present() {
			fill(values[i], T(f.Default))
		}
	}
	out := room[0][:inputs[0].n]
	for _, term := range inputs[1:] {
		if f.Inputs == 1 && term.present() {
			addTo(out, load(room[1][:], term))
		}
	}
	loop(out, values[0], values[1], values[2], s1, s2)
	return out
}

func addTo[T float64 | int64](sums, values []T) {
	if floats, ok := any(sums).([]float64); ok {
		simd.Add(floats, floats, any(values).([]float64))
		return
	}
	for i, v := range values {
		sums[i] += v
	}
}

// mapElements runs a Map and its epilogue a row at a time. Each step is a Map of its own, into a row of scratch.
func mapElements(o *op.Op) {
	tensors := []*tensor{operand(o, op.Out)}
	var column [op.Slots]int // of each operand in a row of the grid
	for s := range op.Slots {
		if s != op.Out && o.Operands[s].Present() {
			column[s], tensors = len(tensors), append(tensors, operand(o, s))
		}
	}
	program, g := programOf(o), newGrid(allAxes, tensors...)
	last := len(program) - 1
	parallel(g.rows, g.points/max(g.rows, 1)*len(program), func(lo, hi int) {
		buf, scratch, results := new(buffers), make([][rowLen]uint64, last), make([]run, last)
		for r := range g.span(offsets{}, lo, hi) {
			for step := range program {
				in := &program[step]
				var inputs [3]run
				for i, source := range in.In {
					if slot, ok := source.Slot(); ok {
						inputs[i] = r[column[slot]]
					} else if source != 0 {
						inputs[i] = results[source-op.Head]
					}
					inputs[i].n = r[0].n
				}
				switch {
				case step == last:
					in.run(r[0], inputs[:], buf)
				case in.Fn == op.Identity && !in.Gradient && in.Types == [3]op.DType{in.DType}: // it changes nothing
					results[step] = inputs[0]
				default:
					results[step] = run{memory{unsafe.Pointer(&scratch[step]), rowLen, in.DType}, 0, 1, r[0].n}
					in.run(results[step], inputs[:], buf)
				}
			}
		}
	})
}

// applyEpilogue runs the epilogue of an operation other than a Map, on its finished result.
func applyEpilogue(o *op.Op) {
	m := op.Op{Key: o.EpilogueAsMap(), Args: o.Args}
	m.Ptr[op.A], m.Ptr[op.Out] = o.Ptr[o.OwnOutput()], o.Ptr[o.Kind.Output()]
	mapElements(&m)
}

// bareConv runs a convolution's prologue into scratch, and returns what comes between that and the epilogue.
func bareConv(o *op.Op, s *scratch) (_ *op.Op, ok bool) {
	if o.FinishesNorm() {
		return finishNorm(o), true
	}
	if !o.PreparesInput() && !o.Operands[op.Own].Present() {
		return o, true
	}
	bare := *o
	bare.Key, bare.Ptr[o.Kind.Output()] = o.WithoutPrologue(), o.Ptr[o.OwnOutput()]
	if !o.PreparesInput() {
		return &bare, true
	}
	room, ok := take[uint64](s, bare.Operands[op.X].Bytes()/8+1)
	if !ok {
		return nil, false
	}
	s.input = room
	m := op.Op{Key: o.PrologueAsMap()}
	for slot, from := range op.PrologueSlots {
		m.Ptr[slot] = o.Ptr[from]
	}
	m.Ptr[op.Out] = uintptr(unsafe.Pointer(&room[0]))
	mapElements(&m)
	bare.Ptr[op.X] = m.Ptr[op.Out]
	return &bare, true
}

// activate applies the Fn of a norm in place.
func activate(fn op.Fn, values []float64) { fn.Formula(false).Float(values, values, nil, nil, 0, 0) }

func choose(condition bool, yes, no float64) float64 { return op.Choose(condition, yes, no) }
