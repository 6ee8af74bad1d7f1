package tune_test

import (
	"cmp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/testing/fake"
)

func TestTuningReachesTheFastestEngine(t *testing.T) {
	padded := func(k *op.Key) bool { return k.Operands[op.X].Shape[1] == 8 }
	strided := func(k *op.Key) bool { return k.Stride != op.Unit.Stride && k.Operands[op.X].Is(op.ChannelsFirst) }
	fastest := func(e fake.Engine) fake.Engine { e.Index, e.Micros = 9, fast; return e }
	var mediocre []fake.Engine
	for i := range int64(6) {
		mediocre = append(mediocre, fake.Engine{Index: i, Micros: 2 * fast, Takes: strided})
	}
	for name, c := range map[string]struct {
		fake.Conv
		engines []fake.Engine
	}{
		"compiled, and so timed after a hopeless one": {small, []fake.Engine{
			{Index: 1, Micros: 2 * fast}, fastest(fake.Engine{Compiled: true}), {Index: 3, Micros: slow}, {Index: 4, Micros: slow},
		}},
		"second in the last form": {fake.Conv{Bias: true, X: []int{2, 6, 8, 8}, W: []int{8, 6, 3, 3}}, []fake.Engine{
			{Index: 1, Micros: 2 * fast, Takes: func(k *op.Key) bool { return !padded(k) }}, {Index: 2, Micros: slow, Takes: padded}, fastest(fake.Engine{Takes: padded}),
		}},
		"seventh in the form after the compact one": {
			fake.Conv{Pass: op.ConvData, Accumulate: true, X: []int{2, 8, 8, 8}, W: []int{8, 8, 1, 1}, Config: conv.Config{Stride: []int{2}}},
			append(mediocre, fastest(fake.Engine{Takes: strided})),
		},
		"in pieces, beside a slow kernel of our own": {small, []fake.Engine{fastest(fake.Engine{Workspace: perSample}), {Index: 1, Micros: slow}}},
	} {
		g := fake.New(t, c.engines...)
		g.Special = 2 * slow
		r := start(t, g, tuneAtOnce, workspaceLimit(3<<19))
		c.Check(t, r)
		assert.Contains(t, r.plan().Name, "engine 9", name)
	}
}

func TestTuningAsksOnlyTheHeuristicsWhoseEnginesItTimes(t *testing.T) {
	asked := map[op.Layout]int{}
	unbuilt := fake.Engine{Index: 2, Takes: func(k *op.Key) bool { asked[k.Operands[op.X].Layout()]++; return false }}
	c := small
	c.Layouts = [5]op.Layout{op.ChannelsLast, op.ChannelsLast, op.ChannelsLast}
	c.Check(t, start(t, fake.New(t, misranked[0], unbuilt), tuneAtOnce))
	assert.Equal(t, map[op.Layout]int{op.ChannelsLast: 2, op.ChannelsFirst: 1}, asked)
}

func perSample(k *op.Key) int64 { return int64(k.Operands[op.X].Shape[0]) << 20 }

func TestTuningAbandonsARankingAtAHopelessEngine(t *testing.T) {
	runs := 0
	g := fake.New(t, fake.Engine{Index: 1, Micros: 2 * fast}, fake.Engine{Index: 2, Micros: slow}, fake.Engine{Index: 3, Micros: slow},
		fake.Engine{Index: 4, Micros: fast}, fake.Engine{Index: 5, Micros: slow}, fake.Engine{Index: 6, Micros: 100 * slow, Run: counting(&runs)})
	r := start(t, g, tuneAtOnce)
	small.Check(t, r)
	assert.Equal(t, "engine 4 (k2=7)", r.plan().Name)
	assert.Contains(t, r.dropped("engine 6"), "far too slow")
	assert.Zero(t, runs)
}

func TestPausesOfTheHostDoNotCountAgainstAnEngine(t *testing.T) {
	executions := 0
	pause := func() time.Duration {
		executions++
		if executions <= 4 {
			return 20 * time.Millisecond
		}
		return 0
	}
	r := start(t, fake.New(t, fake.Engine{Index: 1, Micros: 200}, fake.Engine{Index: 2, Micros: 100, Pause: pause}), tuneAtOnce)
	small.Check(t, r)
	all := r.plan().Candidates
	fastest := slices.MinFunc(slices.DeleteFunc(all, func(c errs.Candidate) bool { return c.Micros == 0 }),
		func(a, b errs.Candidate) int { return cmp.Compare(a.Micros, b.Micros) })
	assert.Equal(t, "engine 2 (k2=7)", fastest.Plan)
	assert.InDelta(t, 100, fastest.Micros, 1e-3)
}

func TestTuningSplitsOnlyForAPromisingEngine(t *testing.T) {
	greedy := fake.Engine{Index: 9, Micros: fast, Workspace: perSample}
	for rank, want := range map[int]bool{0: true, 4: false} {
		engines := []fake.Engine{{Index: 1, Micros: slow}, {Index: 2, Micros: slow}, {Index: 3, Micros: slow}, {Index: 4, Micros: slow}}
		r := start(t, fake.New(t, slices.Insert(engines, rank, greedy)...), tuneAtOnce, workspaceLimit(3<<19))
		small.Check(t, r)
		assert.Equal(t, want, strings.Contains(r.plan().Name, "pieces"), r.plan().Name)
	}
}

func TestTheModulesOwnKernelCanWin(t *testing.T) {
	g := fake.New(t, misranked...)
	g.Special = fast / 2
	r := start(t, g, tuneAtOnce)
	small.Check(t, r)
	assert.Equal(t, "special kernel", r.plan().Name)
}

func TestANearTieGoesToCuDNN(t *testing.T) {
	g := fake.New(t, misranked...)
	g.Special = 0.99 * fast
	r := start(t, g, tuneAtOnce)
	small.Check(t, r)
	assert.Equal(t, "engine 2 (k2=7)", r.plan().Name)
}

func TestAShortKernelOfOursThatBeatsTheLikeliestEnginesEndsTheSearch(t *testing.T) {
	for name, c := range map[string]struct {
		ours, first float64
		want        string
	}{
		"ours is short and wins":   {3, 5, "special kernel"},
		"ours wins, but is long":   {30, 50, "engine 9"},
		"an engine is the fastest": {5, 3, "engine 9"},
	} {
		var built atomic.Bool
		g := fake.New(t, fake.Engine{Index: 1, Micros: c.first}, fake.Engine{Index: 2, Micros: 60}, fake.Engine{Index: 3, Micros: 60},
			fake.Engine{Index: 9, Micros: 1, Compiled: true, Build: func() { built.Store(true) }})
		g.Special = c.ours
		r := start(t, g, tuneAtOnce)
		small.Check(t, r)
		timed := slices.DeleteFunc(r.plan().Candidates, func(c errs.Candidate) bool { return c.Micros == 0 })
		fastest := slices.MinFunc(timed, func(a, b errs.Candidate) int { return cmp.Compare(a.Micros, b.Micros) })
		assert.Contains(t, fastest.Plan, c.want, name)
		assert.Equal(t, c.want == "engine 9", built.Load(), name)
	}
}
