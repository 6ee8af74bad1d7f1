package planner

import (
	"cmp"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
)

const (
	// atLeast is the number of candidates that are timed whatever the budget.
	atLeast = 3
	// hostNoise is the factor by which calls must be faster for a second plan, beside the graphs', to be kept.
	hostNoise = 1.15
	// smallProblem is the number of products up to which the general kernel may beat an engine.
	smallProblem = 1 << 24
)

// field returns the candidates to time, those that build quickly first.
func (s *search) field() []candidate {
	var all []candidate
	add := func(at place, c candidate) bool {
		known := slices.ContainsFunc(all, func(other candidate) bool { return other.name == c.name })
		if c.place = at; !known {
			all = append(all, c)
		}
		return !known
	}
	if !s.enginesOnly {
		for _, c := range s.specialized() {
			add(place{}, c)
		}
	}
	if s.call.Products() <= smallProblem {
		add(place{}, s.general())
	}
	forms := s.engineForms()
	native := slices.IndexFunc(forms, func(f form) bool { return !f.Compact })
	for i, f := range forms {
		// The forms with the least copying, and any that is channels-last, are the likeliest to win.
		widths := map[int32]int{driver.HeuristicsA: 4}
		if i <= native || f.Last {
			widths = map[int32]int{driver.HeuristicsA: 24, driver.HeuristicsB: 8}
		}
		for j, heuristic := range []int32{driver.HeuristicsA, driver.HeuristicsB} {
			rank := 0
			for c := range s.ranked(f, heuristic) {
				if rank == widths[heuristic] {
					break
				}
				if add(place{ranking: 1 + 2*i + j, rank: rank, turn: rank + i}, c) {
					rank++
				}
			}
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

// buildAll builds candidates on every core, starting few after the deadline.
func (s *search) buildAll(all []candidate, deadline time.Time) (entrants []*timed) {
	built, failed := make([]*plan, len(all)), make([]error, len(all))
	var workers errgroup.Group
	workers.SetLimit(runtime.GOMAXPROCS(0))
	for i, c := range all {
		workers.Go(func() error {
			if failed[i] = errOutOfTime; i < atLeast || time.Now().Before(deadline) {
				built[i], failed[i] = c.build()
			}
			return nil
		})
	}
	_ = workers.Wait() // each error is in failed
	for i, c := range all {
		if p := s.admit(c, built[i], failed[i]); p != nil {
			entrants = append(entrants, &timed{plan: p, place: c.place})
		}
	}
	return entrants
}

// fastest times the field and returns the best that pass the checker, or nil if there are none or scratch does not fit.
func (s *search) fastest() *entry {
	if !s.prepare() {
		return nil
	}
	// A split has up to three distinct pieces, which share the budget.
	start, half := time.Now(), s.config.TuningBudget/2>>(2*s.depth)
	field := s.field() // the first ranking in a process loads much of cuDNN
	entrants := s.buildAll(field, time.Now().Add(half))
	if c, ok := s.pieces(); ok && s.cramped && s.fault == nil {
		built, err := c.build()
		if built = s.admit(c, built, err); built != nil {
			entrants = slices.Insert(entrants, 0, &timed{plan: built})
		}
	}
	results := s.race(entrants, time.Now().Add(half))

	var e *entry
	verdicts := map[*plan]bool{}
	best := func(cost func(*timed) float64) *plan {
		slices.SortStableFunc(results, func(a, b *timed) int { return cmp.Compare(cost(a), cost(b)) })
		for _, t := range results {
			if _, known := verdicts[t.plan]; !known && s.fault == nil {
				_, verdicts[t.plan] = s.verify(t.plan)
			}
			if verdicts[t.plan] {
				return t.plan
			}
		}
		return nil
	}
	timeOf := func(p *plan) *timed {
		return results[slices.IndexFunc(results, func(t *timed) bool { return t.plan == p })]
	}
	if eager := best((*timed).eager); eager != nil {
		e = &entry{eager: eager, replay: best((*timed).replay), tuned: true}
		if timeOf(e.replay).eager() < hostNoise*timeOf(eager).eager() {
			e.eager = e.replay
		}
		e.checked.Store(s.checks(&s.call.Key))
		s.note(e, results, verdicts)
		s.config.Logger.Debug("tuned", "operation", s.call.Summary(), "plan", e.eager.Name, "timed", len(results), "took", time.Since(start))
	}
	var losers []*plan
	for _, t := range entrants {
		if e == nil || t.plan != e.eager && t.plan != e.replay {
			losers = append(losers, t.plan)
		}
	}
	s.discard(losers...)
	return e
}

// note lists the timed candidates that the checker has not already listed.
func (s *search) note(e *entry, results []*timed, verdicts map[*plan]bool) {
	var listed []errs.Candidate
	for _, t := range results {
		c := errs.Candidate{Plan: t.Name, Workspace: t.Workspace, Micros: t.replayed}
		switch passed, known := verdicts[t.plan]; {
		case known && !passed:
			continue
		case t.plan == e.eager:
		case t.plan == e.replay:
			c.Dropped = "it costs the host more, so it runs only in graphs"
		default:
			c.Dropped = "it is slower"
		}
		listed = append(listed, c)
	}
	s.candidates = append(listed, s.candidates...)
}
