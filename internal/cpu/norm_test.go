package cpu

import (
	"maps"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/op"
)

const epsilon = 1e-3

// naiveMoments returns the mean and the biased variance of each set of x.
func naiveMoments(x array, sets int, setOf func(p []int) int) (mean, variance []float64) {
	mean, variance = make([]float64, sets), make([]float64, sets)
	count := float64(x.Len() / sets)
	for p := range positions(x.Dims()...) {
		mean[setOf(p)] += x.at(p...) / count
	}
	for p := range positions(x.Dims()...) {
		variance[setOf(p)] += math.Pow(x.at(p...)-mean[setOf(p)], 2) / count
	}
	return mean, variance
}

// randomNorm returns a batch norm or a group norm with a random choice of its options.
func (f *fixture) randomNorm(t op.DType) (op.Key, with) {
	shape := []int{f.between(2, 3), 4, f.between(1, 3), f.between(1, 3)}[:f.between(2, 4)]
	wide, key := op.Accumulator(t), op.Key{Kind: op.BatchNorm, Flags: f.flag(op.Training), Fn: op.Fn(f.IntN(2))}
	in := with{op.X: f.dense(t, shape...), op.Y: f.dense(t, shape...).poison()}
	if f.coin() {
		in[op.W], in[op.Bias] = f.dense(wide, 4), f.dense(t, 4)
	}
	if f.IntN(3) == 0 {
		key = op.Key{Kind: op.GroupNorm, Groups: f.between(1, 2)}
		in[op.Mean], in[op.InvStd] = f.dense(wide, shape[0], key.Groups), f.dense(wide, shape[0], key.Groups)
		return key, in
	}
	in[op.RunningMean], in[op.RunningVar] = f.dense(wide, 4), f.of(wide, 0.5, 1, 2, 3)
	if key.Has(op.Training) {
		in[op.Mean], in[op.InvStd] = f.dense(wide, 4), f.dense(wide, 4)
	}
	if f.coin() {
		in[op.Residual] = f.dense(t, shape...)
	}
	return key, in
}

func TestNormForward(t *testing.T) {
	f := newFixture(t)
	for i := range 200 {
		key, in := f.randomNorm(floats[i%4])
		x, sets, setOf := in[op.X], 4, func(p []int) int { return p[1] }
		if key.Kind == op.GroupNorm {
			sets, setOf = x.Shape[0]*key.Groups, func(p []int) int { return p[0]*key.Groups + p[1]*key.Groups/4 }
		}
		mean, variance := naiveMoments(x, sets, setOf)
		if _, live := in[op.Mean]; !live {
			mean, variance = in[op.RunningMean].values(), in[op.RunningVar].values()
		}
		var want []float64
		for p := range positions(x.Dims()...) {
			y := (x.at(p...) - mean[setOf(p)]) / math.Sqrt(variance[setOf(p)]+epsilon)
			if w, ok := in[op.W]; ok {
				y = y*w.at(p[1]) + in[op.Bias].at(p[1])
			}
			if residual, ok := in[op.Residual]; ok {
				y += residual.at(p...)
			}
			want = append(want, choose(key.Fn == op.ReLU && y < 0, 0, y))
		}
		f.run(key, in, epsilon, 0.1)
		f.near(want, in[op.Y], key.Kind, key.Flags)
		if key.Kind == op.BatchNorm {
			f.check(true, key, in, x.DType, epsilon)
			in[op.Y].fill([]float64{100})
			f.check(false, key, in, x.DType, epsilon)
		}
	}
}

func TestNormGradients(t *testing.T) {
	f := newFixture(t)
	for range 60 {
		key, in := f.randomNorm(op.Float64)
		forward := func() array { f.run(key, in, epsilon, 0); return in[op.Y] }
		forward()
		back, backKey, shape := maps.Clone(in), key, in[op.X].Dims()
		backKey.Flags |= op.Gradient
		back[op.DY] = f.dense(op.Float64, shape...)
		if _, ok := in[op.Residual]; !ok {
			delete(back, op.Y)
		}
		grads := map[op.Slot]op.Slot{op.X: op.DX, op.W: op.DW, op.Bias: op.DBias, op.Residual: op.DResidual}
		maps.DeleteFunc(grads, func(slot, _ op.Slot) bool { return in[slot].tensor == nil })
		for slot, grad := range grads {
			back[grad] = f.alloc(in[slot].Desc).poison()
		}
		f.run(backKey, back, epsilon)
		if key.Kind == op.BatchNorm {
			f.check(true, backKey, back, op.Float64, epsilon)
		}
		doubled := map[op.Slot][]float64{}
		for slot, grad := range grads {
			f.gradient(in[slot], back[grad], back[op.DY].values(), forward, key.Kind, key.Flags, slot)
			for _, v := range back[grad].values() {
				doubled[grad] = append(doubled[grad], choose(grad == op.DResidual, v, 2*v))
			}
		}
		forward()
		backKey.Flags |= op.Accumulate | op.AccumulateDW | op.AccumulateDB
		f.run(backKey, back, epsilon)
		for grad, want := range doubled {
			f.near(want, back[grad], grad)
		}
	}
}

func TestBatchNormStatistics(t *testing.T) {
	f := newFixture(t)
	x, state := f.dense(op.Float32, 3, 2, 700), f.of(op.Int64, 3)
	f.run(op.Key{Kind: op.Map, Fn: op.Affine}, with{op.A: x, op.Out: x}, 0, 1, 10000)
	mean, variance := naiveMoments(x, 2, func(p []int) int { return p[1] })
	in := with{op.X: x, op.Y: x, op.State: state, op.RunningMean: f.of(op.Float32, 4, 4), op.RunningVar: f.of(op.Float32, 4, 4)}
	key := op.Key{Kind: op.BatchNorm, Flags: op.Training | op.Cumulative}
	f.run(key, in, epsilon, 0.9)
	wantMean, wantVar := []float64{3 + mean[0]/4, 3 + mean[1]/4}, []float64{3 + variance[0]*2100/2099/4, 3 + variance[1]*2100/2099/4}
	f.near(wantMean, in[op.RunningMean])
	f.near(wantVar, in[op.RunningVar])

	in[op.X], in[op.Y] = f.dense(op.Float32, 0, 2, 700), f.dense(op.Float32, 0, 2, 700)
	f.run(key, in, epsilon)
	f.near(wantVar, in[op.RunningVar], "an empty batch changes only the count")
	require.Equal(t, []float64{5}, state.values())
}
