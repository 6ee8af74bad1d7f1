package planner

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/safednn/safednn/internal/alloc"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/gpu/engine"
	"github.com/safednn/safednn/internal/op"
)

// worthCompiling is the number of products from which even a first call may wait for cuDNN to compile an engine.
const worthCompiling = 1e11

// promising is how many engines at the top of a ranking may well be the best, however the others fare.
const promising = 4

// search finds the plan for one key.
type search struct {
	*lab
	terms
	call        op.Op // the key, with the caller's name and scalars; its addresses are scratch
	depth       int   // of splits around it
	enginesOnly bool  // it is a piece, and the whole has kernels of our own, which it need not compile again
	graphs      map[form]*stagedGraph
	trial       *trial

	candidates []errs.Candidate
	reasons    []error
	cramped    bool  // a promising candidate was dropped for its workspace
	starved    bool  // scratch ran out, so the outcome is not the best that the GPU can do
	fault      error // ends the search
}

type stagedGraph struct {
	*staging
	*engine.Graph
}

// candidate is a plan that has not been built.
type candidate struct {
	name     string
	compiled bool
	build    func() (*plan, error)
	place
}

// place is where a candidate stands when a shape is tuned.
type place struct {
	ranking int // from 1, the heuristic and form that listed it
	rank    int // within that, from 0
	turn    int // in which it is built and timed
}

func (l *lab) newSearch(o *op.Op, k *op.Key, t terms) *search {
	return &search{lab: l, terms: t, call: op.Op{Key: *k, Args: o.Args}, graphs: map[form]*stagedGraph{}, candidates: slices.Clone(t.banned)}
}

// run returns the entry that the search chooses.
func (s *search) run() (*entry, error) {
	defer s.close()
	var e *entry
	if s.config.Prefer != "" && s.depth == 0 && s.call.Kind.IsConv() {
		e = s.first(s.named(s.config.Prefer))
	}
	if e == nil && s.tune {
		e = s.fastest()
	}
	if e == nil {
		e = s.first(s.ladder)
	}
	if e == nil {
		return nil, cmp.Or(s.fault, s.failure())
	}
	if e.terms, e.candidates = s.terms, s.candidates; s.tune {
		e.terms.tuneAt = 0
	}
	return e, nil
}

func (s *search) close() {
	s.trial.free()
	for _, g := range s.graphs {
		if g == nil {
			continue
		}
		if err := g.Close(); err != nil {
			s.config.Logger.Warn("could not free an operation graph", "error", err)
		}
	}
}

// drop notes why a candidate is not used. A failure may be the first sign of a fault, which the driver is asked about.
func (s *search) drop(name string, workspace int64, why error) {
	s.candidates, s.reasons = append(s.candidates, errs.Candidate{Plan: name, Workspace: workspace, Dropped: why.Error()}), append(s.reasons, why)
	if e := errs.As(why); e != nil && (e.Call != "" || e.Fault != nil) {
		if why = s.device.Notice(why, &s.call); !errors.Is(why, errs.ErrFault) {
			why = s.device.Probe(s.queue, &s.call)
		}
		if errors.Is(why, errs.ErrFault) {
			s.fault = why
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

// admit takes the outcome of building a candidate, and returns the plan if it may be used.
func (s *search) admit(c candidate, built *plan, err error) *plan {
	if err != nil {
		s.drop(c.name, 0, err)
		return nil
	}
	if slices.ContainsFunc(s.banned, func(b errs.Candidate) bool { return b.Plan == built.Name }) {
		s.discard(built)
		return nil
	}
	// The general kernel's workspace is small, and nothing would be left if it were refused.
	if built.Workspace > s.limit && built.Name != generalKernel {
		s.tooLarge(built.Name, built.Workspace, c.rank)
		s.discard(built)
		return nil
	}
	return built
}

func (s *search) tooLarge(name string, workspace int64, rank int) {
	s.cramped = s.cramped || rank < promising
	s.drop(name, workspace, fmt.Errorf("its workspace of %s is over the limit of %s", alloc.Size(workspace), alloc.Size(s.limit)))
}

// first returns the first candidate that builds and passes the checker.
func (s *search) first(candidates iter.Seq[candidate]) *entry {
	for c := range candidates {
		if s.fault != nil {
			break
		}
		built, err := c.build()
		if built = s.admit(c, built, err); built == nil {
			continue
		}
		if checked, ok := s.verify(built); ok {
			s.candidates = append(s.candidates, errs.Candidate{Plan: built.Name, Workspace: built.Workspace})
			e := &entry{eager: built, replay: built}
			e.checked.Store(checked)
			return e
		}
		s.discard(built)
	}
	return nil
}

// graph returns k's operation graph in a form, or nil if cuDNN or the limit refuses it.
func (s *search) graph(f form) *stagedGraph {
	if g, tried := s.graphs[f]; tried {
		return g
	}
	k, name := &s.call.Key, "any engine"+f.describe(&s.call.Key)
	s.graphs[f] = nil
	staged, err := s.stage(k, f)
	if err == nil && (staged.before.most > s.limit || largest(&staged.key) > maxElements) {
		s.tooLarge(name, staged.before.most, 0)
		return nil
	}
	var g *engine.Graph
	if err == nil {
		g, err = engine.NewGraph(s.device.Context, s.queue.Handle(), &staged.key, f.layout())
	}
	if err != nil {
		s.drop(name, 0, err)
		return nil
	}
	s.graphs[f] = &stagedGraph{staged, g}
	return s.graphs[f]
}

// ranked yields the engines that a heuristic gives for a form, and that the policy allows.
func (s *search) ranked(f form, heuristic int32) iter.Seq[candidate] {
	return func(yield func(candidate) bool) {
		k, g := &s.call.Key, s.graph(f)
		if g == nil {
			return
		}
		for config, err := range g.Ranked(heuristic) {
			if err != nil {
				s.drop("any engine"+f.describe(k), 0, err)
				return
			}
			name := config.String() + f.describe(k)
			if why := config.Forbidden(k); why != "" {
				s.drop(name, 0, errors.New(why))
				continue
			}
			build := func() (*plan, error) {
				e, err := g.Build(config)
				if err != nil {
					return nil, err
				}
				choice := config.Choice
				if config.Compiled && s.tune {
					choice.Code, _ = e.Code() // without it the engine is only compiled again
				}
				return g.around(k, choice, e), nil
			}
			if !yield(candidate{name: name, compiled: config.Compiled, build: build}) {
				return
			}
		}
	}
}

const generalKernel = "direct kernel"

func (s *search) general() candidate {
	return candidate{name: generalKernel, build: func() (*plan, error) { return s.lower(&s.call.Key) }}
}

func (s *search) specialized() (all []candidate) {
	k := &s.call.Key
	for _, v := range s.kernels.Specialized(k) {
		all = append(all, candidate{name: v.Name, compiled: true, build: func() (*plan, error) {
			lowered, err := v.Build()
			return fromKernel(k, lowered), err
		}})
	}
	return all
}

// pieces returns the candidate that splits the convolution, if it can be split. Each piece has a search of its own.
func (s *search) pieces() (candidate, bool) {
	const maxDepth = 3
	k := &s.call.Key
	cut, ok := chooseSplit(k, s.limit)
	if !ok || s.depth == maxDepth {
		return candidate{}, false
	}
	return candidate{name: cut.describe(k), build: func() (*plan, error) {
		return s.assemble(k, cut, func(piece *op.Key, taken int64) (*plan, error) {
			inner := s.newSearch(&s.call, piece, terms{tune: s.tune, limit: max(s.limit-taken, 0)})
			inner.depth, inner.enginesOnly = s.depth+1, s.enginesOnly || len(s.specialized()) > 0
			e, err := inner.run()
			if err != nil {
				return nil, err
			}
			if e.eager != e.replay {
				s.discard(e.eager)
			}
			return e.replay, nil
		})
	}}, true
}

// engineForms returns the forms, unless the convolution is too large for cuDNN to take whole.
func (s *search) engineForms() []form {
	if k := &s.call.Key; k.Kind.IsConv() && largest(k) <= maxElements {
		return forms(k)
	}
	s.cramped = s.call.Kind.IsConv()
	return nil
}

// ladder yields the candidates in the order that needs no timing. It depends only on the key, the limit and cuDNN.
func (s *search) ladder(yield func(candidate) bool) {
	const fusedTries = 3 // further down a fused ranking, an unfused engine is likely to be faster
	all, splitTried := s.engineForms(), false
	// When a good engine lacks room, the same engine on pieces beats the poor ones that need none.
	split := func() bool {
		if !s.cramped || splitTried {
			return true
		}
		splitTried = true
		c, ok := s.pieces()
		return !ok || yield(c)
	}
	for _, heuristic := range []int32{driver.HeuristicsA, driver.HeuristicsFallback} {
		for _, f := range all {
			if f.Fused && heuristic == driver.HeuristicsFallback {
				continue
			}
			rank := 0
			for c := range s.ranked(f, heuristic) {
				if rank++; f.Fused && rank > fusedTries {
					break
				}
				if c.compiled && s.call.Products() < worthCompiling {
					s.drop(c.name, 0, errors.New("it has to be compiled, which is left to tuning"))
				} else if !yield(c) || !split() {
					return
				}
			}
		}
		if !split() {
			return
		}
	}
	yield(s.general())
}

// named yields the candidate of a plan's name, for a replay.
func (s *search) named(name string) iter.Seq[candidate] {
	return func(yield func(candidate) bool) {
		all := append(s.specialized(), s.general())
		if c, ok := s.pieces(); ok {
			all = append(all, c)
		}
		for _, f := range s.engineForms() {
			for _, heuristic := range []int32{driver.HeuristicsA, driver.HeuristicsB, driver.HeuristicsFallback} {
				all = slices.AppendSeq(all, s.ranked(f, heuristic))
			}
		}
		whole, _, _ := strings.Cut(name, ":")
		if i := slices.IndexFunc(all, func(c candidate) bool { return c.name == whole }); i >= 0 {
			yield(all[i])
		} else {
			s.drop(name, 0, errors.New("this GPU and cuDNN do not offer it"))
		}
	}
}
