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
