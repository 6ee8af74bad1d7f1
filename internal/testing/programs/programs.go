// Package programs makes random epilogues for tests, and takes them apart into plain Maps.
package programs

import (
	"math/rand/v2"

	"github.com/safednn/safednn/internal/op"
)

// DTypes lists every element type.
var DTypes = []op.DType{op.Float32, op.Float16, op.BFloat16, op.Float64, op.Uint8, op.Int32, op.Int64, op.Bool}

// exact are functions that both devices round correctly, given scalars that are small powers of two. A program of them
// gives the same bits on both, where a last digit that differed could turn a later comparison.
var exact = []op.Fn{
	op.Identity, op.ReLU, op.LeakyReLU, op.ReLU6, op.PReLU, op.Fill, op.AddScalar, op.Negate, op.Subtract, op.Multiply, op.Divide,
	op.Abs, op.Floor, op.Ceil, op.Round, op.Clamp, op.Minimum, op.Maximum, op.Equal, op.NotEqual, op.Less, op.LessOrEqual,
	op.Greater, op.GreaterOrEqual, op.And, op.Or, op.Not, op.IsNaN, op.Where,
}

func oneOf[T any](r *rand.Rand, values ...T) T { return values[r.IntN(len(values))] }

// AddEpilogue gives k a random valid epilogue of n steps, over the operands that it has. Mostly the steps have the
// output's dtype. Their functions are exact on both devices, unless anyFunction is set.
func AddEpilogue(r *rand.Rand, k *op.Key, n int, anyFunction bool) {
	out := k.Operands[k.Kind.Output()].DType
	dtype := func() op.DType { return oneOf(r, out, out, oneOf(r, DTypes...)) }
	functions, sources := exact, []op.Source{op.Head}
	if anyFunction {
		functions = op.Functions()
	}
	for s := range op.Slots {
		if k.Operands[s].Present() && (s >= op.Extra || k.Kind == op.Map && s != op.Out) {
			sources = append(sources, op.FromSlot(s))
		}
	}
	for {
		head, steps, known, latest := out, make([]op.Step, n), sources, op.Head
		if k.Kind == op.Map {
			head = dtype()
		}
		for i := range steps {
			step := &steps[i]
			*step = op.Step{Fn: oneOf(r, functions...), S1: oneOf(r, -2, -0.5, 0.25, 2), S2: oneOf(r, 1.0, 4), DType: dtype()}
			step.Gradient = anyFunction && r.IntN(3) == 0 && step.Fn.Formula(true) != nil
			inputs := step.Fn.Formula(step.Gradient).Inputs
			if inputs == 1 && (anyFunction || step.Fn == op.Identity || step.Fn == op.ReLU) { // elsewhere a sum is rounded twice
				inputs = oneOf(r, 1, 1, 2)
			}
			for j := range inputs {
				step.In[j] = oneOf(r, known...)
			}
			if inputs > 0 {
				step.In[r.IntN(inputs)] = latest
			}
			latest = op.FromStep(i)
			known = append(known[:len(known):len(known)], latest)
		}
		steps[n-1].DType = out
		k.Epilogue = op.NewEpilogue(head, steps...)
		if fits(k) {
			return
		}
	}
}

// AddPrologue gives a forward convolution of one group a random prologue, and at times makes X a slice of more channels.
func AddPrologue(r *rand.Rand, k *op.Key) {
	x := &k.Operands[op.X]
	vectors := func() op.Desc {
		d := op.Desc{DType: oneOf(r, x.DType, op.Accumulator(x.DType)), Align: op.MaxAlign, Rank: x.Rank, Shape: x.Shape}
		d.Strides[0], d.Strides[1] = oneOf(r, 0, x.Shape[1]), 1
		return d
	}
	k.Operands[op.Scale], k.Operands[op.Shift] = vectors(), oneOf(r, vectors(), op.Desc{})
	k.Set(op.Rectified, r.IntN(2) == 0)
	wider := x.Dims()
	wider[1] += oneOf(r, 0, 8, 32)
	x.Strides = op.Dense(x.DType, x.Layout(), wider...).Strides
}

// fits reports whether every step that computes in integers can.
func fits(k *op.Key) bool {
	for _, in := range k.Program() {
		if in.Number == op.Int64 && in.Int == nil {
			return false
		}
	}
	return true
}

// Decompose returns the operations that o stands for: itself without its epilogue, and a Map for each step.
// temporary returns the address of new memory for a dense tensor.
func Decompose(o *op.Op, temporary func(op.Desc) uintptr) []*op.Op {
	type value struct {
		desc    op.Desc
		address uintptr
	}
	slot := o.Kind.Output()
	out, steps := o.Operands[slot], o.Epilogue.Steps()
	values := map[op.Source]value{}
	for s := range op.Slots {
		values[op.FromSlot(s)] = value{o.Operands[s], o.Ptr[s]}
	}
	produce := func(by *op.Op, s op.Slot, result op.Source, t op.DType) {
		values[result] = values[op.FromSlot(slot)]
		if result == op.Head && o.Operands[op.Own].Present() {
			values[result] = values[op.FromSlot(op.Own)]
		} else if result != op.FromStep(len(steps)-1) {
			d := out.Like(t, out.Layout())
			values[result] = value{d, temporary(d)}
		}
		by.Operands[s], by.Ptr[s] = values[result].desc, values[result].address
	}
	all := []*op.Op{{Key: o.WithoutEpilogue(), Args: o.Args}}
	produce(all[0], slot, op.Head, o.Epilogue.Head())
	for i, step := range steps {
		m := &op.Op{Key: op.Key{Kind: op.Map, Fn: step.Fn}, Args: op.Args{Scalars: [6]float64{1: step.S1, 2: step.S2}}}
		m.Set(op.Gradient, step.Gradient)
		for j, s := range op.InputSlots {
			m.Operands[s], m.Ptr[s] = values[step.In[j]].desc, values[step.In[j]].address
		}
		produce(m, op.Out, op.FromStep(i), step.DType)
		all = append(all, m)
	}
	return all
}
