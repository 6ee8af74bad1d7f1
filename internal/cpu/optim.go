package cpu

import (
	"math"

	"github.com/safednn/safednn/internal/op"
)

// vector returns one of an item's arrays.
func vector(address uintptr, dtype op.DType, n int) *tensor {
	return &tensor{op.Dense(dtype, op.ChannelsFirst, n), memoryAt(address, dtype, n)}
}

func scaleGrads(o *op.Op) {
	factor := o.Scalars[0]
	if state := operand(o, op.State); state.present() {
		factor = min(1, factor/(math.Sqrt(state.get(0))+1e-6))
	}
	for _, item := range o.List {
		eachRow(func(r *row, buf *buffers) {
			values := buf[0][:r[0].n] // zeros, unless they are loaded
			if factor != 0 {
				for i, v := range load(values, r[0]) {
					values[i] = v * factor
				}
			}
			store(r[0], values, false)
		}, vector(item.Grad, o.ItemType, item.Len))
	}
}

func sumSquares(o *op.Op) {
	var buf [rowLen]float64
	total := 0.0
	for _, item := range o.List {
		for r := range newGrid(allAxes, vector(item.Grad, o.ItemType, item.Len)).from(offsets{}) {
			values := load(buf[:], r[0])
			for i, v := range values {
				values[i] = v * v
			}
			total += sum(values)
		}
	}
	operand(o, op.State).put(0, total, o.Has(op.Accumulate))
}

// rule updates a row of a parameter and its two moments in place. Steps count from 1.
type rule func(o *op.Op, rate float64, step int64, value, grad, first, second []float64)

func optimize(o *op.Op, update rule) {
	rate, wide := operand(o, op.State).get(0), op.Accumulator(o.ItemType)
	for _, item := range o.List {
		counter := memoryAt(item.Step, op.Int64, 1)
		step := get[int64](counter, 0) + 1
		set(counter, 0, step)
		eachRow(func(r *row, buf *buffers) {
			value, first, second := load(buf[0][:], r[0]), load(buf[2][:], r[3]), load(buf[3][:], r[4])
			if r[1].present() {
				refine(value, load(buf[1][:], r[1]), o.ItemType)
			}
			update(o, rate, step, value, load(buf[1][:], r[2]), first, second)
			store(r[0], value, false)
			store(r[1], value, false)
			store(r[3], first, false)
			store(r[4], second, false)
		}, vector(item.Value, o.ItemType, item.Len), vector(item.Master, wide, item.Len),
			vector(item.Grad, o.ItemType, item.Len), vector(item.First, wide, item.Len), vector(item.Second, wide, item.Len))
	}
}

// refine replaces each half value with its master, if that rounds to it.
func refine(value, master []float64, dtype op.DType) {
	narrow, widen := op.ToFloat16, op.FromFloat16
	if dtype == op.BFloat16 {
		narrow, widen = op.ToBFloat16, op.FromBFloat16
	}
	for i, m := range master {
		value[i] = choose(float64(widen(narrow(float32(m)))) == value[i], m, value[i])
	}
}

func sgd(o *op.Op, rate float64, step int64, value, grad, velocity, _ []float64) {
	decay, momentum, dampening, nesterov := o.Scalars[0], o.Scalars[1], o.Scalars[2], o.Has(op.Nesterov)
	for i, g := range grad {
		if decay != 0 {
			g += decay * value[i]
		}
		if momentum != 0 {
			velocity[i] = choose(step == 1, g, momentum*velocity[i]+(1-dampening)*g)
			g = choose(nesterov, g+momentum*velocity[i], velocity[i])
		}
		value[i] -= rate * g
	}
}

func adam(o *op.Op, rate float64, step int64, value, grad, first, second []float64) {
	decay, beta1, beta2, epsilon := o.Scalars[0], o.Scalars[1], o.Scalars[2], o.Scalars[3]
	size, correction := rate/(1-math.Pow(beta1, float64(step))), 1/(1-math.Pow(beta2, float64(step)))
	for i, g := range grad {
		if o.Has(op.Decoupled) {
			value[i] *= 1 - rate*decay
		} else if decay != 0 {
			g += decay * value[i]
		}
		first[i] = beta1*first[i] + (1-beta1)*g
		second[i] = beta2*second[i] + (1-beta2)*g*g
		value[i] -= size * first[i] / (math.Sqrt(second[i]*correction) + epsilon)
	}
}
