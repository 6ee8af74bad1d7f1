package cudnn_test

import (
	"cmp"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/tensor"
)

// A graph runs weight gradients beside the operations after them. Here those read the gradient, overwrite its inputs
// in whole or in part, and take the memory of inputs that were freed.
func TestAGraphGivesTheResultsOfItsCallsInOrder(t *testing.T) {
	everywhere(t, func(t *testing.T, s *cudnn.Stream) {
		for seed := range uint64(20) {
			called, replayed := tangled(t, s, seed, false), tangled(t, s, seed, true)
			require.InDeltaSlice(t, called, replayed, 1e-9, "seed %d", seed)
		}
	})
}

// tangled runs a random program on a few tensors, and returns all their values.
func tangled(t *testing.T, s *cudnn.Stream, seed uint64, capture bool) []float64 {
	const count, batch, channels, length = 3, 4, 8, 512
	sc := s.Scope()
	defer func() { require.NoError(t, sc.Close()) }()
	var data, weights []*tensor.Tensor
	for i := range uint64(count) {
		data, weights = append(data, tensor.New(sc, tensor.Float64, batch, channels, length)), append(weights, tensor.New(sc, tensor.Float64, channels, channels, 1))
		require.NoError(t, tensor.FillUniform(sc, data[i], -0.02, 0.02, i))
		require.NoError(t, tensor.FillUniform(sc, weights[i], -0.3, 0.3, count+i))
	}
	program := func(q *cudnn.Scope) (err error) {
		r := rand.New(rand.NewPCG(seed, 0))
		for range 16 {
			d, w := r.Perm(count), r.Perm(count)
			x, dy, dx := data[d[0]], data[d[1]], data[d[2]]
			switch r.IntN(5) {
			case 0:
				err = cmp.Or(err, conv.Backward(q, conv.Gradients{DX: dx, DWeight: weights[w[0]], AccumulateDWeight: true}, dy, x, weights[w[1]], conv.Config{}))
			case 1:
				temporary := tensor.Clone(q, x)
				err = cmp.Or(err, conv.Backward(q, conv.Gradients{DWeight: weights[w[0]]}, dy, temporary, weights[w[1]], conv.Config{}))
				temporary.Free()
			case 2:
				err = cmp.Or(err, conv.Forward(q, dx, x, weights[w[0]], conv.Config{}))
			case 3:
				err = cmp.Or(err, tensor.FillUniform(q, x.Slice(2, length-9, length), -0.02, 0.02, r.Uint64()))
			case 4:
				tensor.Full(q, tensor.Float64, math.NaN(), batch, channels, length).Free()
			}
		}
		return err
	}
	if capture {
		g, err := s.Capture("tangled", program)
		require.NoError(t, err)
		require.NoError(t, cmp.Or(g.Launch(), g.Close()))
	} else {
		require.NoError(t, program(sc))
	}
	var all []float64
	for _, each := range append(data, weights...) {
		values, err := tensor.ToSlice[float64](t.Context(), sc, each)
		require.NoError(t, err)
		all = append(all, values...)
	}
	return all
}
