package tune

import (
	"cmp"
	"slices"
	"time"

	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/gpu/plan"
)

const (
	// minTimed is the number of candidates that are timed whatever the budget.
	minTimed = 3
	// hostNoise is the factor by which calls must be faster for a second plan, beside the graphs', to be kept.
	hostNoise = 1.15
)

// fastest times the candidates and returns the best that pass the checker, or nil if there are none or scratch does not fit.
func (s *search) fastest() *entry {
	s.buildFirst()
	start := time.Now()
	var results []*timed
	if !s.stopped() && s.makeTrial() == nil {
		results = s.timeAll()
	}
	if s.leftToOwnKernels(results) {
		results = nil // the ladder looks further for an engine
	}

	var e *entry
	verdicts := map[*plan.Plan]bool{}
	best := func(cost func(*timed) float64) *plan.Plan {
		slices.SortStableFunc(results, func(a, b *timed) int { return cmp.Compare(cost(a), cost(b)) })
		for _, t := range results {
			if _, known := verdicts[t.Plan]; !known && s.fault == nil {
				_, verdicts[t.Plan] = s.check(t.Plan)
			}
			if verdicts[t.Plan] {
				return t.Plan
			}
		}
		return nil
	}
	timeOf := func(p *plan.Plan) *timed {
		return results[slices.IndexFunc(results, func(t *timed) bool { return t.Plan == p })]
	}
	if eager := best((*timed).eager); eager != nil {
		e = &entry{eager: eager, replay: best((*timed).replay), tuned: true}
		if timeOf(e.replay).eager() < hostNoise*timeOf(eager).eager() {
			e.eager = e.replay
		}
		e.checked.Store(s.checks(&s.call.Key))
		s.listTimed(e, results, verdicts)
		for _, t := range results { // the fastest first
			if passed, known := verdicts[t.Plan]; (passed || !known) && s.remember(t.Plan, true) {
				break
			}
		}
		s.config.Logger.Debug("tuned", "operation", s.call.Summary(), "plan", e.eager.Name, "timed", len(results), "timing took", time.Since(start))
	}
	var losers []*plan.Plan
	for _, t := range s.built {
		if e == nil || t.Plan != e.eager && t.Plan != e.replay {
			losers = append(losers, t.Plan)
		}
	}
	s.builder.Discard(losers...)
	return e
}

// timeAll times every plan briefly, which drops the slow ones cheaply, and then the best few with care.
func (s *search) timeAll() (results []*timed) {
	defer s.pauser.Resume()
	untimed := s.built
	if s.shortlisted {
		results = s.timeEach(untimed, nil)
		s.timeFinalists(results)
		if settles(results) || s.stopped() {
			return results
		}
		s.stepAway()
		untimed = s.build(s.allEngines)
		if s.makeTrial() != nil {
			return nil // none could be checked
		}
	}
	results = s.timeEach(append(s.buildPieces(), untimed...), results)
	s.timeFinalists(results)
	return results
}

// stepAway gives back all that a caller could wait for. A piece's search leaves that to the whole's, whose trial is in use.
func (s *search) stepAway() {
	s.pauser.Resume()
	if s.depth == 0 {
		s.trial.Free()
		s.trial = nil
		s.end()
	}
}

// buildPieces returns the split, if a promising engine lacked room.
func (s *search) buildPieces() []*timed {
	c, ok := s.pieces()
	if !ok || !s.workspaceTooSmall {
		return nil
	}
	whole, err := c.build()
	whole = s.accept(c, whole, err)
	if whole == nil {
		return nil
	}
	t := &timed{Plan: whole}
	s.built = append(s.built, t)
	return []*timed{t}
}

// listTimed lists the timed candidates that the checker has not already listed.
func (s *search) listTimed(e *entry, results []*timed, verdicts map[*plan.Plan]bool) {
	var listed []errs.Candidate
	for _, t := range results {
		c := errs.Candidate{Plan: t.Name, Workspace: t.Workspace, Micros: t.replayed}
		switch passed, known := verdicts[t.Plan]; {
		case known && !passed:
			continue
		case t.Plan == e.eager:
		case t.Plan == e.replay:
			c.Dropped = "it costs the host more, so it runs only in graphs"
		default:
			c.Dropped = "it is slower"
		}
		listed = append(listed, c)
	}
	s.candidates = append(listed, s.candidates...)
}
