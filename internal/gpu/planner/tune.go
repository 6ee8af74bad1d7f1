package planner

import (
	"cmp"
	"errors"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
)

const (
	finalists = 6
	// hostNoise is the factor by which calls must be faster for a second plan, beside the graphs', to be kept.
	hostNoise = 1.15
	// smallProblem is the number of products up to which the general kernel may beat an engine.
	smallProblem = 1 << 24
)

// timed is a plan with its microseconds for one call.
type timed struct {
	*plan
	gpu, host float64
}

// eager is the time of a call among others: the slower of the GPU and the host, and a little of the other.
func (t *timed) eager() float64 { return max(t.gpu, t.host) + min(t.gpu, t.host)/8 }

func (t *timed) replay() float64 { return t.gpu }

// field returns the candidates to time, those that build quickly first.
func (s *search) field() []candidate {
	type placed struct {
		candidate
		rank int
	}
	var all []placed
	add := func(rank int, c candidate) bool {
		known := slices.ContainsFunc(all, func(p placed) bool { return p.name == c.name })
		if !known {
			all = append(all, placed{c, rank})
		}
		return !known
	}
	for _, c := range s.specialized() {
		add(0, c)
	}
	if s.call.Products() <= smallProblem {
		add(0, s.general())
	}
	for i, f := range s.engineForms() {
		// The first form, and any that is channels-last, are the likeliest to win.
		widths := map[int32]int{driver.HeuristicsA: 4}
		if i == 0 || f.Last {
			widths = map[int32]int{driver.HeuristicsA: 24, driver.HeuristicsB: 8}
		}
		for _, heuristic := range []int32{driver.HeuristicsA, driver.HeuristicsB} {
			rank := 0
			for c := range s.ranked(f, heuristic) {
				if rank == widths[heuristic] {
					break
				}
				if add(rank+i, c) {
					rank++
				}
			}
		}
	}
	slices.SortStableFunc(all, func(a, b placed) int { return cmp.Compare(a.rank, b.rank) })
	var quick, slow []candidate
	for _, p := range all {
		if p.compiled && p.rank > 0 {
			slow = append(slow, p.candidate)
		} else {
			quick = append(quick, p.candidate)
		}
	}
	return append(quick, slow...)
}

// buildAll builds candidates on every core, starting none after the deadline.
func (s *search) buildAll(all []candidate, deadline time.Time) (plans []*plan) {
	built, failed := make([]*plan, len(all)), make([]error, len(all))
	var workers errgroup.Group
	workers.SetLimit(runtime.GOMAXPROCS(0))
	for i, c := range all {
		workers.Go(func() error {
			if failed[i] = errOutOfTime; i == 0 || time.Now().Before(deadline) {
				built[i], failed[i] = c.build()
			}
			return nil
		})
	}
	_ = workers.Wait() // each error is in failed
	for i, c := range all {
		if p := s.admit(c, built[i], failed[i]); p != nil {
			plans = append(plans, p)
		}
	}
	return plans
}

var errOutOfTime = errors.New("the tuning budget ran out before it")

// fastest times the field and returns the best that pass the checker, or nil if there are none or scratch does not fit.
func (s *search) fastest() *entry {
	if !s.prepare() {
		return nil
	}
	start := time.Now()
	plans := s.buildAll(s.field(), start.Add(s.config.TuningBudget/2))
	if c, ok := s.pieces(); ok && s.cramped && s.fault == nil {
		built, err := c.build()
		if built = s.admit(c, built, err); built != nil {
			plans = slices.Insert(plans, 0, built)
		}
	}
	results := s.race(plans, time.Now().Add(s.config.TuningBudget/2))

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
	s.discard(slices.DeleteFunc(plans, func(p *plan) bool { return e != nil && (p == e.eager || p == e.replay) })...)
	return e
}

// note lists the timed candidates that the checker has not already listed.
func (s *search) note(e *entry, results []*timed, verdicts map[*plan]bool) {
	var listed []errs.Candidate
	for _, t := range results {
		c := errs.Candidate{Plan: t.Name, Workspace: t.Workspace, Micros: t.gpu}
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

// race times every plan once, which drops the slow ones cheaply, and then the best few with care.
func (s *search) race(plans []*plan, deadline time.Time) (results []*timed) {
	const atLeast, rounds = 3, 3
	best := 0.0
	for _, p := range plans {
		if s.fault != nil || len(results) >= atLeast && time.Now().After(deadline) {
			s.drop(p.Name, p.Workspace, errOutOfTime)
			continue
		}
		// The first run loads the kernels, so it counts only if it is hopeless.
		t, err := s.time(p, 1)
		if hopeless := best > 0 && t.gpu > 4*best+20_000; err == nil && !hopeless {
			t, err = s.time(p, 1)
		}
		if err != nil {
			s.drop(p.Name, p.Workspace, err)
			continue
		}
		results, best = append(results, &t), min(cmp.Or(best, t.gpu), t.gpu)
	}
	var final []*timed
	for _, cost := range []func(*timed) float64{(*timed).eager, (*timed).replay} {
		slices.SortStableFunc(results, func(a, b *timed) int { return cmp.Compare(cost(a), cost(b)) })
		for _, t := range results[:min(len(results), finalists)] {
			if cost(t) < 1.25*cost(results[0])+3 && !slices.Contains(final, t) {
				final = append(final, t)
			}
		}
	}
	for round := 0; round < rounds && s.fault == nil && (round == 0 || time.Now().Before(deadline)); round++ {
		for _, t := range final {
			if again, err := s.time(t.plan, min(max(int(400/(best+1)), 1), 16)); err == nil {
				t.gpu, t.host = min(t.gpu, again.gpu), min(t.host, again.host)
			}
		}
	}
	return results
}

// time runs a plan on the trial's operands. The stream is held up while the runs are queued,
// so that the GPU's time leaves out the host's.
func (s *search) time(p *plan, runs int) (timed, error) {
	const hostPerStep = 30 // microseconds, generously
	t := timed{plan: p}
	delay, err := s.kernels.Delay(min(hostPerStep*(1+runs*len(p.Code.Steps())), 2000))
	if err != nil {
		return t, err
	}
	err = s.withWorkspace(p, func(workspace uintptr) error {
		begun := time.Now()
		if err := s.queue.Repeat(&s.call, &p.Program, workspace, runs, driver.NewProgram(delay), s.events[0], s.events[1]); err != nil {
			return err
		}
		t.host = float64(time.Since(begun).Microseconds()) / float64(runs)
		if err := s.queue.Drain(&s.call); err != nil {
			return err
		}
		t.gpu, err = s.device.Context.Elapsed(s.events[0], s.events[1])
		t.gpu /= float64(runs)
		return err
	})
	return t, err
}
