package thorough

import (
	"math/rand/v2"
	"slices"

	"github.com/safednn/safednn/internal/casefile"
	"github.com/safednn/safednn/internal/catalog"
)

var (
	floatTypes  = []string{"float16", "bfloat16", "float32", "float64"}
	bothLayouts = []string{"channels_first", "channels_last"}
)

// essentials are entries of the catalog that, with the convolutions and batch norms, launch every family of our kernels.
var essentials = []string{
	"add", "copy", "prod.Backward", "dropout.Backward", "softmax.Backward", "cross_entropy", "embedding.Backward", "matmul",
	"group_norm.Backward", "layer_norm.Backward", "rankings", "gather", "nms", "max_pool.Backward", "upsample.Backward",
	"interpolate.Backward", "optim.SGD", "optim.AdamW",
}

func everyOperator() []catalog.Operator {
	return slices.Concat(catalog.Operators(), catalog.Optimizers)
}

// schedule is the endless list of a seed's tasks. Its opening reaches a little of everything, and the rest is random.
type schedule struct {
	seed      uint64
	operators []catalog.Operator
	opening   []task
}

func newSchedule(seed uint64) *schedule {
	s := &schedule{seed: seed, operators: everyOperator()}
	r, d := s.dice(0)
	for i, dtype := range floatTypes {
		for j, layout := range bothLayouts {
			convolution := []string{casefile.Conv, casefile.ConvTranspose}[(i+j)%2]
			s.opening = append(s.opening, firstPlans(fullCase(d, convolution, dtype, layout), eager))
		}
		s.opening = append(s.opening, firstPlans(fullCase(d, casefile.BatchNorm, dtype, bothLayouts[i%2]), eager))
	}
	for _, l := range layers {
		s.opening = append(s.opening, tunedPlans(l.draw(d), eager))
	}
	for _, o := range s.operators {
		if !slices.Contains(essentials, o.Name) {
			continue
		}
		draw := r.Uint64()
		if o.Name == "dropout.Backward" { // an odd seed may drop everything, which is only a fill
			draw &^= 1
		}
		s.opening = append(s.opening, operator(o, draw, eager))
		if o.Name == "matmul" { // the half types, which odd seeds give, have a kernel of their own
			s.opening = append(s.opening, operator(o, draw+1, eager))
		}
	}
	const foldsInFloat16 = 6 // a seed whose program does, and so scans its folded weights
	s.opening = append(s.opening, tunedPlans(fullCase(d, casefile.Conv, "float16", "channels_last"), captured),
		operator(catalog.InferenceProgram, foldsInFloat16, compiled), operator(catalog.TrainingProgram, r.Uint64(), compiled),
		operator(catalog.MobileProgram, r.Uint64(), compiled), operator(catalog.FeedForwardProgram, r.Uint64(), compiled))
	r.Shuffle(len(s.opening), func(i, j int) { s.opening[i], s.opening[j] = s.opening[j], s.opening[i] })
	return s
}

func (s *schedule) dice(number int) (*rand.Rand, catalog.Dice) {
	r := rand.New(rand.NewPCG(s.seed, uint64(number)))
	return r, func() bool { return r.IntN(2) == 0 }
}

// fullCase draws a case that has values, and runs all its passes.
func fullCase(d catalog.Dice, op, dtype, layout string) *casefile.Case {
	for {
		c := d.ValidCase()
		if c.Op == op && c.DType == dtype && c.Layout == layout && c.Backward && c.Omit == nil && !c.Deterministic && !slices.Contains(c.Input, 0) {
			return c
		}
	}
}

// task returns the task of a trial. They count from 1.
func (s *schedule) task(number int) task {
	if number <= len(s.opening) {
		return s.opening[number-1]
	}
	r, d := s.dice(number)
	mostlyEager := catalog.Choice(d, eager, eager, eager, captured)
	switch n := r.IntN(16); {
	case n < 5:
		return firstPlans(d.ValidCase(), mostlyEager)
	case n < 7:
		return tunedPlans(d.ValidCase(), mostlyEager)
	case n == 7:
		return tunedPlans(catalog.Choice(d, layers...).draw(d), mostlyEager)
	case n == 8, n == 9:
		return operator(catalog.Choice(d, catalog.InferenceProgram, catalog.InferenceProgram, catalog.InferenceProgram, catalog.MobileProgram), r.Uint64(), compiled)
	case n == 10:
		return operator(catalog.TrainingProgram, r.Uint64(), catalog.Choice(d, compiled, compiled, captured))
	default:
		return operator(s.operators[r.IntN(len(s.operators))], r.Uint64(), catalog.Choice(d, eager, captured, compiled))
	}
}
