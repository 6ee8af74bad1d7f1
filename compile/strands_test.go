package compile_test

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/compile"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/testing/fake"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// branched runs three branches of four convolutions on a part of its input. If that is large enough, they fit in its room.
func branched(net units, part int) func(cudnn.Queue, T) T {
	return func(q cudnn.Queue, x T) T {
		x = nn.Softmax(q, nn.Softmax(q, x, 1).Slice(0, 0, part), 2)
		var branches []T
		for four := range slices.Chunk(net, 4) {
			h := x
			for _, u := range four {
				h = nn.Tanh(q, u.Conv.Forward(q, h))
			}
			branches = append(branches, h)
		}
		return nn.Softmax(q, nn.Concat(q, 1, branches...), 1)
	}
}

func strandsOf(r *compile.Report) (count int) {
	for _, n := range r.Nodes {
		count = max(count, n.Branch)
	}
	return count
}

func TestBranchesRunSideBySideWhereThereIsRoom(t *testing.T) {
	cpu := testdev.Open(t, "cpu")
	input := func(q cudnn.Queue) T { return tensor.Randn(q, tensor.Float32, 1, 32, 8, 4, 4) }
	want := values(t, cpu, branched(newUnits(t, cpu, 12, 0), 1)(cpu, input(cpu)))
	// The fake interleaves the strands, and its engine fills the workspace.
	gpu := fake.New(t, fake.Engine{Index: 1, Workspace: func(*op.Key) int64 { return 4096 }})
	var branchings atomic.Int64
	gpu.Intercept(func(call string) error {
		if call == "cuGraphAddChildGraphNode" {
			branchings.Add(1)
		}
		return nil
	})
	dev := must(gpu.OpenPublic("fake", cudnn.Tuning(cudnn.HeuristicsOnly)))
	defer func() { assert.NoError(t, dev.Close()) }()
	for _, s := range []*cudnn.Stream{must(dev.NewStream()), testdev.Open(t, testdev.Name())} {
		net, x := newUnits(t, s, 12, 0), input(s)
		f := must(compile.New(s.Device(), "f", branched(net, 1)))
		assert.Equal(t, 3, strandsOf(must(f.Explain(s, x))))
		var captured T
		g := must(s.Capture("outer", func(sc *cudnn.Scope) error { captured = f.Call(sc, x); return captured.Err() }))
		require.NoError(t, g.Launch())
		for i, got := range []T{captured, f.Call(s, x), f.Call(s, x), f.Call(s, x)} {
			assert.InDeltaSlice(t, want, values(t, s, got), 1e-3, fmt.Sprint(s.Device(), ", call ", i))
		}

		crowded := must(compile.New(s.Device(), "crowded", branched(net, 32)))
		assert.LessOrEqual(t, must(crowded.Explain(s, x)).ActivationBytes, int64(6*4*x.Len()), "the concatenation, and three tensors of one branch")
		require.NoError(t, errors.Join(g.Close(), f.Close(), crowded.Close()))
	}
	assert.EqualValues(t, 2, branchings.Load(), "the caller's graph, and the function's own")
}
