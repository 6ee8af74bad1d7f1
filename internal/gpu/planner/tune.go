package planner

import (
	"cmp"
	"errors"
	"math"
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
	ranking   int
}

// eager is the time of a call among others: the slower of the GPU and the host, and a little of the other.
func (t *timed) eager() float64 { return max(t.gpu, t.host) + min(t.gpu, t.host)/8 }

func (t *timed) replay() float64 { return t.gpu }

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
	for _, c := range s.specialized() {
		add(place{}, c)
	}
	if s.call.Products() <= smallProblem {
		add(place{}, s.general())
	}
	for i, f := range s.engineForms() {
		// The first form, and any that is channels-last, are the likeliest to win.
		widths := map[int32]int{driver.HeuristicsA: 4}
		if i == 0 || f.Last {
			widths = map[int32]int{driver.HeuristicsA: 24, driver.HeuristicsB: 8}
		}
		for j, heuristic := range []int32{driver.HeuristicsA, driver.HeuristicsB} {
			rank := 0
			for c := range s.ranked(f, heuristic) {
				if rank == widths[heuristic] {
					break
				}
				if add(place{1 + 2*i + j, rank + i}, c) {
					rank++
				}
			}
		}
	}
	slices.SortStableFunc(all, func(a, b candidate) int { return cmp.Compare(a.rank, b.rank) })
	var quick, slow []candidate
	for _, c := range all {
		if c.compiled && c.rank > 0 {
			slow = append(slow, c)
		} else {
			quick = append(quick, c)
		}
	}
	return append(quick, slow...)
}

// buildAll builds candidates on every core, starting none after the deadline.
func (s *search) buildAll(all []candidate, deadline time.Time) (entrants []*timed) {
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
			entrants = append(entrants, &timed{plan: p, ranking: c.ranking})
		}
	}
	return entrants
}

var (
	errOutOfTime = errors.New("the tuning budget ran out before it")
	errOutranked = errors.New("cuDNN ranks it below an engine that was far too slow")
)

// fastest times the field and returns the best that pass the checker, or nil if there are none or scratch does not fit.
func (s *search) fastest() *entry {
	if !s.prepare() {
		return nil
	}
	// A split has up to three distinct pieces, which share the budget.
	start, half := time.Now(), s.config.TuningBudget/2>>(2*s.depth)
	entrants := s.buildAll(s.field(), start.Add(half))
	// A kernel of our own for the whole shape needs no pieces, and compiling it again for each would take long.
	ownKernel := slices.ContainsFunc(entrants, func(t *timed) bool { return t.recipe.Engine == nil && t.Name != generalKernel })
	if c, ok := s.pieces(); ok && s.cramped && !ownKernel && s.fault == nil {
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
// A run cannot be interrupted, and the engines at the end of a ranking can take seconds on a large shape,
// so a ranking is abandoned at its first hopeless one.
func (s *search) race(entrants []*timed, deadline time.Time) (results []*timed) {
	const atLeast, rounds = 3, 3
	best, abandoned := 0.0, map[int]bool{}
	for _, t := range entrants {
		if abandoned[t.ranking] {
			s.drop(t.Name, t.Workspace, errOutranked)
			continue
		}
		if s.fault != nil || len(results) >= atLeast && time.Now().After(deadline) {
			s.drop(t.Name, t.Workspace, errOutOfTime)
			continue
		}
		hopeless := cmp.Or(4*best, math.Inf(1)) + 1000
		// The first run loads the kernels, while the GPU waits for the host. It counts only if a second would cost too much.
		gpu, host, err := s.time(t.plan, 1)
		if gpu -= host; err == nil && gpu < hopeless+50_000 {
			gpu, host, err = s.time(t.plan, 1)
		}
		if err != nil {
			s.drop(t.Name, t.Workspace, err)
			continue
		}
		t.gpu, t.host, abandoned[t.ranking] = gpu, host, gpu > hopeless && t.ranking > 0
		results, best = append(results, t), min(cmp.Or(best, t.gpu), t.gpu)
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
			if gpu, host, err := s.time(t.plan, min(max(int(400/(best+1)), 1), 16)); err == nil {
				t.gpu, t.host = min(t.gpu, gpu), min(t.host, host)
			}
		}
	}
	return results
}

// time runs a plan on the trial's operands. The stream is held up while the runs are queued,
// so that the GPU's time leaves out the host's.
func (s *search) time(p *plan, runs int) (gpu, host float64, err error) {
	const hostPerStep = 30 // microseconds, generously
	delay, err := s.kernels.Delay(min(hostPerStep*(1+runs*len(p.Code.Steps())), 2000))
	if err != nil {
		return 0, 0, err
	}
	err = s.withWorkspace(p, func(workspace uintptr) error {
		begun := time.Now()
		if err := s.queue.Repeat(&s.call, &p.Program, workspace, runs, driver.NewProgram(delay), s.events[0], s.events[1]); err != nil {
			return err
		}
		host = float64(time.Since(begun).Microseconds())
		if err := s.queue.Drain(&s.call); err != nil {
			return err
		}
		gpu, err = s.device.Context.Elapsed(s.events[0], s.events[1])
		return err
	})
	return gpu / float64(runs), host / float64(runs), err
}
