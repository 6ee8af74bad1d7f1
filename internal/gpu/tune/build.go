package tune

import (
	"cmp"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/plan"
	"github.com/safednn/safednn/internal/op"
)

const (
	// tinyProblem is the number of products up to which the general kernel may beat an engine.
	tinyProblem = 1 << 24
	// smallProblem is the number up to which our kernels for one shape seldom lose to one.
	smallProblem = 1 << 27
	// shortRun is the microseconds below which little is left to gain, as most of them go to starting a kernel.
	shortRun = 8
)

// budget returns the time for building a search's candidates, and as much again for timing them.
// A split has up to three distinct pieces, which share it.
func (s *search) budget() time.Duration { return s.config.TuningBudget / 2 >> (2 * s.depth) }

// buildFirst builds the candidates that are timed first, once. It holds nothing that a caller needs.
func (s *search) buildFirst() {
	if s.isBuilt || s.stopped() {
		return
	}
	s.isBuilt = true
	var helpers sync.WaitGroup
	defer helpers.Wait()
	helpers.Go(s.lowerChecks)
	helpers.Go(func() { _, _ = s.builder.Kernels.Delay(0, 0) }) // only to compile it; a timed run meets any error

	var own []candidate
	if !s.enginesOnly {
		own = s.specialized()
	}
	engines := s.allEngines
	if len(own) > 0 && s.call.Products() <= smallProblem {
		engines, s.shortlisted = s.likeliestEngines, true
	}
	if len(own) == 0 && s.call.Products() <= tinyProblem || s.generalGoesFirst() {
		own = append(own, s.general())
	}
	// Ours compile while cuDNN's are listed, which may wait for the kernels that copy their operands.
	s.build(func() []candidate { return own }, engines)
}

// settles reports whether a kernel of ours has beaten the likeliest engines, in so short a time that the others are not worth building.
func settles(results []*timed) bool {
	if !slices.ContainsFunc(results, func(t *timed) bool { return t.Recipe.Engine != nil }) {
		return false
	}
	best := slices.MinFunc(results, func(a, b *timed) int { return cmp.Compare(a.replay(), b.replay()) })
	return best.Recipe.Kernel != "" && best.replayed < shortRun
}

// likeliestEngines returns the first few that need no compiling, of the forms with the least copying.
func (s *search) likeliestEngines() (all []candidate) {
	const width = 3
	for i, f := range s.engineForms() {
		all = append(all, s.bestRanked(f, driver.HeuristicsA, width, position{ranking: 1 + 2*i, turn: i}, false)...)
		if !f.Fused && !f.Compact {
			break
		}
	}
	return all
}

// allEngines returns those that are worth timing and not yet listed. The ones that build quickly come first.
func (s *search) allEngines() []candidate {
	var all []candidate
	forms := s.engineForms()
	native := slices.IndexFunc(forms, func(f plan.Form) bool { return !f.Compact })
	for i, f := range forms {
		// The forms with the least copying, and any that is channels-last, are the likeliest to win.
		widths := []int{4}
		if i <= native || f.Layout() == op.ChannelsLast {
			widths = []int{24, 8}
		}
		for j, width := range widths {
			heuristic := []int32{driver.HeuristicsA, driver.HeuristicsB}[j]
			all = append(all, s.bestRanked(f, heuristic, width, position{ranking: 1 + 2*i + j, turn: i}, true)...)
		}
	}
	slices.SortStableFunc(all, func(a, b candidate) int { return cmp.Compare(a.turn, b.turn) })
	var quick, slow []candidate
	for _, c := range all {
		if c.compiled && c.turn > 0 {
			slow = append(slow, c)
		} else {
			quick = append(quick, c)
		}
	}
	return append(quick, slow...)
}

// bestRanked returns the first engines of a ranking that the search has not listed yet, from a position on.
func (s *search) bestRanked(f plan.Form, heuristic int32, width int, at position, compiledToo bool) (found []candidate) {
	for c := range s.ranked(f, heuristic) {
		if s.listed[c.name] || c.compiled && !compiledToo {
			continue
		}
		s.listed[c.name], c.position = true, at
		found = append(found, c)
		if len(found) == width {
			break
		}
		at.rank++
		at.turn++
	}
	return found
}

// build builds the candidates of some lists on many threads, and returns those that it adds to the search's.
// The budget counts the time as if the search had all the machine's cores, so a busy tuner chooses as an idle one does.
func (s *search) build(lists ...func() []candidate) []*timed {
	defer s.closeGraphs()
	type outcome struct {
		candidate
		plan *plan.Plan
		err  error
	}
	var outcomes []*outcome
	var workers sync.WaitGroup
	var spent atomic.Int64
	for _, list := range lists {
		candidates := list()
		s.returnHandle()
		for _, c := range candidates {
			o, optional := &outcome{candidate: c, err: errOutOfTime}, len(outcomes) >= minTimed
			outcomes = append(outcomes, o)
			s.cores <- struct{}{}
			workers.Go(func() {
				defer func() { <-s.cores }()
				if s.alive.Err() != nil || optional && time.Duration(spent.Load()) > s.budget() {
					return
				}
				start := time.Now()
				o.plan, o.err = c.build()
				spent.Add(int64(time.Since(start)) / int64(runtime.GOMAXPROCS(0)))
			})
		}
	}
	workers.Wait()
	before := len(s.built)
	for _, o := range outcomes {
		if p := s.accept(o.candidate, o.plan, o.err); p != nil {
			s.built = append(s.built, &timed{Plan: p, position: o.position})
		}
	}
	return s.built[before:]
}
