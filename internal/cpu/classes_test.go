package cpu

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/op"
)

// probability is the softmax of x along axis 1.
func probability(x array, n, c, i int) float64 {
	total := 0.0
	for k := range x.Shape[1] {
		total += math.Exp(x.at(n, k, i) - x.at(n, c, i))
	}
	return 1 / total
}

func TestSoftmax(t *testing.T) {
	f := newFixture(t)
	for _, flags := range []op.Flag{0, op.Logarithm} {
		x, y, dy, dx := f.strided(op.Float64, 2, 4, 3), f.strided(op.Float64, 2, 4, 3), f.strided(op.Float64, 2, 4, 3), f.strided(op.Float64, 2, 4, 3)
		forward := func() array { f.run(op.Key{Kind: op.Softmax, Axis: 1, Flags: flags}, with{op.X: x, op.Y: y}); return y }
		var want []float64
		for p := range positions(2, 4, 3) {
			v := probability(x, p[0], p[1], p[2])
			want = append(want, choose(flags == 0, v, math.Log(v)))
		}
		f.near(want, forward())
		f.run(op.Key{Kind: op.Softmax, Axis: 1, Flags: flags | op.Gradient}, with{op.Y: y, op.DY: dy, op.DX: dx})
		f.gradient(x, dx, dy.values(), forward, flags)
	}
}

func TestCrossEntropy(t *testing.T) {
	f := newFixture(t)
	for _, flags := range []op.Flag{0, op.Averaged} {
		x, w, labels := f.strided(op.Float64, 2, 4, 3), f.of(op.Float64, 1, 2, 0.5, 3), f.strided(op.Int64, 2, 3).fill([]float64{0, -100, 3, 9, 1, -1})
		in := with{op.X: x, op.W: w, op.Index: labels, op.Y: f.dense(op.Float64), op.DX: f.strided(op.Float64, 2, 4, 3).poison()}
		forward := func() array { f.run(op.Key{Kind: op.CrossEntropy, Flags: flags}, in, -100, 0.2); return in[op.Y] }
		want := 0.0
		for p := range positions(2, 4, 3) {
			if label := labels.at(p[0], p[2]); label >= 0 && label < 4 {
				want -= (0.05 + choose(int(label) == p[1], 0.8, 0)) * w.at(p[1]) * math.Log(probability(x, p[0], p[1], p[2]))
			}
		}
		f.near([]float64{want / choose(flags == 0, 1, 1+3+2)}, forward())
		require.Equal(t, op.BadData{Tag: 7, Position: 3, Value: 9, Limit: 4}, f.bad)
		f.gradient(x, in[op.DX], []float64{1}, forward, flags)
	}
}

// Lanes span several pieces, and the samples several batches.
func TestLongLanesAndManySamples(t *testing.T) {
	f := newFixture(t)
	for _, size := range [][2]int{{2*rowLen + 3, 2}, {2, 1<<14 + 5}} {
		classes, samples := size[0], size[1]
		array := func() array { return f.strided(op.Float64, 1, classes, samples) }
		x, y, dy, dx, labels := array(), array().poison(), array(), array().poison(), f.strided(op.Int32, 1, samples)
		loss, dots := 0.0, make([]float64, samples)
		for i := range samples {
			set(labels.memory, labels.logical(i, allAxes), int64(classes-1-i%classes))
			loss -= math.Log(probability(x, 0, classes-1-i%classes, i))
			for c := range classes {
				dots[i] += probability(x, 0, c, i) * dy.at(0, c, i)
			}
		}
		var wantY, wantDX, wantLossDX []float64
		for p := range positions(classes, samples) {
			v := probability(x, 0, p[0], p[1])
			wantY, wantDX = append(wantY, v), append(wantDX, v*(dy.at(0, p[0], p[1])-dots[p[1]]))
			wantLossDX = append(wantLossDX, (v-choose(int(labels.at(0, p[1])) == p[0], 1, 0))/float64(samples))
		}
		f.run(op.Key{Kind: op.Softmax, Axis: 1}, with{op.X: x, op.Y: y})
		f.near(wantY, y)
		f.run(op.Key{Kind: op.Softmax, Axis: 1, Flags: op.Gradient}, with{op.Y: y, op.DY: dy, op.DX: dx})
		f.near(wantDX, dx)
		got := f.dense(op.Float64)
		f.run(op.Key{Kind: op.CrossEntropy, Flags: op.Averaged}, with{op.X: x, op.Index: labels, op.Y: got, op.DX: dx.poison()}, -100)
		f.near([]float64{loss / float64(samples)}, got)
		f.near(wantLossDX, dx)
	}
}

func TestWideEmbedding(t *testing.T) {
	const width = 2*rowLen + 3
	f := newFixture(t)
	w, y, index := f.dense(op.Float64, 3, width), f.dense(op.Float64, 3, width).poison(), f.of(op.Int64, 2, 0, 2)
	f.run(op.Key{Kind: op.Embedding}, with{op.W: w, op.Index: index, op.Y: y})
	dy, wantDW := f.strided(op.Float64, 3, width), w.values()
	var wantY []float64
	for p := range positions(3, width) {
		row := int(index.at(p[0]))
		wantY = append(wantY, w.at(row, p[1]))
		wantDW[row*width+p[1]] += dy.at(p...)
	}
	f.near(wantY, y)
	f.run(op.Key{Kind: op.Embedding, Flags: op.Gradient}, with{op.DW: w, op.Index: index, op.DY: dy}, -1)
	f.near(wantDW, w)
}

func TestEmbedding(t *testing.T) {
	f := newFixture(t)
	w, y := f.dense(op.Float16, 3, 2).fill([]float64{1, 2, 3, 4, 5, 6}), f.alloc(op.Dense(op.Float16, op.ChannelsFirst, 2, 2, 2)).poison()
	index := f.strided(op.Int32, 2, 2).fill([]float64{2, 3, 0, 2})
	f.run(op.Key{Kind: op.Embedding}, with{op.W: w, op.Index: index, op.Y: y})
	f.near([]float64{5, 6, 0, 0, 1, 2, 5, 6}, y)
	require.Equal(t, op.BadData{Tag: 7, Position: 1, Value: 3, Limit: 3}, f.bad)

	dy := f.strided(op.Float16, 2, 2, 2).fill([]float64{10, 20, 30, 40, 50, 60, 70, 80})
	f.run(op.Key{Kind: op.Embedding, Flags: op.Gradient}, with{op.DW: w, op.Index: index, op.DY: dy}, 0)
	f.near([]float64{1, 2, 3, 4, 85, 106}, w)
}

// A few class weights that are added one by one round the same way each time, so that the error grows with the samples.
func TestTheMeanOfManyWeightedSamplesKeepsItsDigits(t *testing.T) {
	const samples = 100_000
	f := newFixture(t)
	x, labels := f.dense(op.Float64, samples, 2).fill(make([]float64, 2*samples)), f.dense(op.Int32, samples).fill(make([]float64, samples))
	y, dx := f.dense(op.Float64).poison(), f.dense(op.Float64, samples, 2).poison()
	f.run(op.Key{Kind: op.CrossEntropy, Flags: op.Averaged}, with{op.X: x, op.W: f.of(op.Float64, 0.1, 1), op.Index: labels, op.Y: y, op.DX: dx}, -100, 0)
	require.InEpsilon(t, math.Ln2, y.at(), 1e-13)
	require.InEpsilon(t, 0.5/samples, dx.at(0, 1), 1e-15)
}
