package tune

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/safednn/safednn/internal/alloc"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/gpu/plan"
	"github.com/safednn/safednn/internal/gpu/verify"
	"github.com/safednn/safednn/internal/op"
)

// worthCompiling is the number of products from which even a first call may wait for cuDNN to compile an engine.
const worthCompiling = 1e11

// promising is how many engines at the top of a ranking may well be the best, however the others fare.
const promising = 4

// search finds the plan for one key.
type search struct {
	*session
	conditions
	call         op.Op // the key, with the caller's name and scalars; its addresses are scratch
	depth        int   // of splits around it
	enginesOnly  bool  // it is a piece, and the whole has kernels of our own, which it need not compile again
	graphs       map[plan.Form]*stagedGraph
	checkKernels verify.Kernels
	trial        *verify.Trial
	trialErr     error    // why there is none
	built        []*timed // the candidates to time
	isBuilt      bool
	shortlisted  bool            // at first it has only the likeliest engines
	listed       map[string]bool // the engines that have been candidates to time
	deadline     time.Time       // after which few more are timed

	candidates        []errs.Candidate
	reasons           []error
	workspaceTooSmall bool  // a promising candidate was dropped for its workspace
	scratchExhausted  bool  // scratch ran out, so the outcome is not the best that the GPU can do
	fault             error // ends the search
}

func (s *session) newSearch(o *op.Op, k *op.Key, c conditions) *search {
	return &search{session: s, conditions: c, call: op.Op{Key: *k, Args: o.Args},
		graphs: map[plan.Form]*stagedGraph{}, listed: map[string]bool{}, candidates: slices.Clone(c.banned)}
}

// run returns the entry that the search chooses.
func (s *search) run() (*entry, error) {
	defer s.close()
	if s.blamed != nil {
		s.noteInstall(s.blamed)
	}
	var e *entry
	if s.config.Prefer != "" && s.depth == 0 && s.call.Kind.IsConv() {
		e = s.first(s.named(s.config.Prefer))
	}
	if e == nil && s.tune {
		e = s.fastest()
		if e == nil && s.scratchExhausted && s.job.replaces != nil && s.inBackground() {
			s.fault = cmp.Or(s.fault, errPostponed) // the ladder would only give the present plan again, unchecked
		}
	}
	if e == nil && s.fault == nil {
		e = s.firstPlan()
	}
	if e == nil {
		return nil, cmp.Or(s.fault, s.failure())
	}
	e.conditions, e.candidates = s.conditions, s.candidates
	if s.tune {
		e.conditions.tuneAt = 0
	}
	return e, nil
}

func (s *search) close() {
	if s.trial != nil {
		s.trial.Free()
	}
	s.closeGraphs()
}

func (s *search) closeGraphs() {
	for _, g := range s.graphs {
		s.closeGraph(g)
	}
	clear(s.graphs)
}

func (s *search) closeGraph(g *stagedGraph) {
	if g == nil {
		return
	}
	if err := g.Close(); err != nil {
		s.config.Logger.Warn("could not free an operation graph", "error", err)
	}
}

// stopped reports whether the search must end, and sets its fault to the reason.
func (s *search) stopped() bool {
	if s.fault == nil {
		s.fault = s.interruption()
	}
	return s.fault != nil
}

// drop notes why a candidate is not used. A failure may be the first sign of a fault, which the driver is asked about.
func (s *search) drop(name string, workspace int64, why error) {
	s.candidates, s.reasons = append(s.candidates, errs.Candidate{Plan: name, Workspace: workspace, Dropped: why.Error()}), append(s.reasons, why)
	if e := errs.As(why); e != nil && (e.Call != "" || e.Fault != nil) {
		why = s.device.Notice(why, &s.call)
		if !errors.Is(why, errs.ErrFault) {
			why = s.device.Probe(s.queue, &s.call)
		}
		if errors.Is(why, errs.ErrFault) {
			s.fault = why
		} else if errors.Is(e, errs.ErrInstallation) {
			s.noteInstall(e)
		} else if s.call.Has(op.Deterministic) && errors.Is(e, errs.ErrOutOfMemory) {
			s.fault = e // going on would make the plan depend on the free memory
		}
	}
}

// failure is the error when every candidate has been dropped. The last is the module's own kernel, which takes any
// valid call, so its reason is the one to act on.
func (s *search) failure() error {
	var last error = errs.New(errs.ErrNotSupported, "every candidate has failed on an earlier call")
	if n := len(s.reasons); n > 0 {
		last = s.reasons[n-1]
	}
	e := *cmp.Or(errs.As(last), errs.New(errs.ErrNotSupported, "%w", last))
	e.Message = fmt.Sprintf("none of %d candidates can run it; the last: %s", len(s.candidates), e.Message)
	e.Candidates = s.candidates
	return &e
}

// accept takes the outcome of building a candidate, and returns the plan if it may be used.
func (s *search) accept(c candidate, built *plan.Plan, err error) *plan.Plan {
	if err != nil {
		s.drop(c.name, 0, err)
		return nil
	}
	if slices.ContainsFunc(s.banned, func(b errs.Candidate) bool { return b.Plan == built.Name }) {
		s.builder.Discard(built)
		return nil
	}
	// The general kernel's workspace is small, and nothing would be left if it were refused.
	if built.Workspace > s.limit && built.Name != generalKernel {
		s.tooLarge(built.Name, built.Workspace, c.rank)
		s.builder.Discard(built)
		return nil
	}
	s.answerForFaults(built)
	return built
}

func (s *search) tooLarge(name string, workspace int64, rank int) {
	s.workspaceTooSmall = s.workspaceTooSmall || rank < promising
	s.drop(name, workspace, fmt.Errorf("its workspace of %s is over the limit of %s", alloc.Size(workspace), alloc.Size(s.limit)))
}

// first returns the first candidate that builds and passes the checker.
func (s *search) first(candidates iter.Seq[candidate]) *entry {
	for c := range candidates {
		if s.stopped() {
			break
		}
		built, err := c.build()
		built = s.accept(c, built, err)
		if built == nil {
			continue
		}
		if checked, ok := s.check(built); ok {
			s.candidates = append(s.candidates, errs.Candidate{Plan: built.Name, Workspace: built.Workspace})
			e := &entry{eager: built, replay: built}
			e.checked.Store(checked)
			return e
		}
		s.builder.Discard(built)
	}
	return nil
}
