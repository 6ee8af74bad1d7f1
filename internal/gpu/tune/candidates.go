package tune

import (
	"errors"
	"iter"
	"slices"
	"strings"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/engine"
	"github.com/safednn/safednn/internal/gpu/plan"
	"github.com/safednn/safednn/internal/op"
)

type stagedGraph struct {
	*plan.Staging
	*engine.Graph
	handle driver.Handle // which the graph keeps, and its heuristics use
}

// candidate is a plan that has not been built.
type candidate struct {
	name     string
	compiled bool
	build    func() (*plan.Plan, error)
	position
}

// position is where a candidate stands when a shape is tuned.
type position struct {
	ranking int // from 1, the heuristic and form that listed it
	rank    int // within that, from 0
	turn    int // in which it is built and timed
}

// graph returns k's operation graph in a form, or nil if cuDNN or the limit refuses it.
func (s *search) graph(f plan.Form) *stagedGraph {
	old, tried := s.graphs[f]
	if tried && (old == nil || old.handle == s.handle) {
		return old
	}
	s.closeGraph(old) // tuning a piece gave its handle back, and another thread may have it now
	k, name := &s.call.Key, "any engine"+f.Describe(&s.call.Key)
	s.graphs[f] = nil
	staged, err := s.builder.Stage(k, f)
	if err == nil && (staged.Workspace() > s.limit || plan.Largest(&staged.Key) > plan.MaxElements) {
		s.tooLarge(name, staged.Workspace(), 0)
		return nil
	}
	var g *engine.Graph
	if err == nil {
		g, err = engine.NewGraph(s.device.Context, s.ownHandle(), &staged.Key, f.Layout())
	}
	if err != nil {
		s.drop(name, 0, err)
		return nil
	}
	s.graphs[f] = &stagedGraph{staged, g, s.handle}
	return s.graphs[f]
}

// ranked yields the engines that a heuristic gives for a form, and that are neither forbidden nor excluded.
func (s *search) ranked(f plan.Form, heuristic int32) iter.Seq[candidate] {
	return func(yield func(candidate) bool) {
		k, g := &s.call.Key, s.graph(f)
		if g == nil {
			return
		}
		for config, err := range g.Ranked(heuristic) {
			if err != nil {
				s.drop("any engine"+f.Describe(k), 0, err)
				return
			}
			name := config.String() + f.Describe(k)
			if why := config.Forbidden(k); why != "" {
				s.drop(name, 0, errors.New(why))
				continue
			}
			if why := s.excluded(g.Use(k, config.Choice)); why != nil {
				s.drop(name, 0, why)
				continue
			}
			build := func() (*plan.Plan, error) {
				handle := s.handle
				if handle == 0 { // candidates are being built on many threads
					handle = s.borrowHandle()
					defer func() { s.handles <- handle }()
				}
				e, err := g.Build(config, handle)
				if err != nil {
					return nil, err
				}
				choice := config.Choice
				if config.Compiled && s.tune {
					choice.Code, _ = e.Code() // without it the engine is only compiled again
				}
				return g.Around(k, g.Use(k, choice), e), nil
			}
			if !yield(candidate{name: name, compiled: config.Compiled, build: build}) {
				return
			}
		}
	}
}

const generalKernel = "direct kernel"

func (s *search) general() candidate {
	return candidate{name: generalKernel, build: func() (*plan.Plan, error) { return s.builder.General(&s.call.Key) }}
}

func (s *search) specialized() (all []candidate) {
	k := &s.call.Key
	for _, v := range s.builder.Kernels.Specialized(k) {
		all = append(all, candidate{name: v.Name, compiled: true, build: func() (*plan.Plan, error) {
			lowered, err := v.Build()
			return plan.FromVariant(k, lowered), err
		}})
	}
	return all
}

// pieces returns the candidate that splits the convolution, if it can be split. Each piece has a search of its own.
func (s *search) pieces() (candidate, bool) {
	const maxDepth = 3
	k := &s.call.Key
	cut, ok := plan.ChooseSplit(k, s.limit)
	if !ok || s.depth == maxDepth {
		return candidate{}, false
	}
	return candidate{name: cut.Describe(k), build: func() (*plan.Plan, error) {
		return s.builder.Assemble(k, cut, func(piece *op.Key, taken int64) (*plan.Plan, error) {
			inner := s.newSearch(&s.call, piece, conditions{tune: s.tune, limit: max(s.limit-taken, 0)})
			inner.depth, inner.enginesOnly = s.depth+1, s.enginesOnly || len(s.specialized()) > 0
			e, err := inner.run()
			if errors.Is(err, errNoSubstitute) {
				s.fault = err
			}
			if err != nil {
				return nil, err
			}
			if e.eager != e.replay {
				s.builder.Discard(e.eager)
			}
			return e.replay, nil
		})
	}}, true
}

// engineForms returns the forms, unless the convolution is too large for cuDNN to take whole.
func (s *search) engineForms() []plan.Form {
	if k := &s.call.Key; k.Kind.IsConv() && plan.Largest(k) <= plan.MaxElements {
		return plan.Forms(k)
	}
	s.workspaceTooSmall = s.call.Kind.IsConv()
	return nil
}

func (s *search) generalGoesFirst() bool { return s.builder.Kernels.BeatsHeuristics(&s.call.Key) }

// ladder yields the candidates in the order that needs no timing. It depends only on the key, the limit and cuDNN.
func (s *search) ladder(yield func(candidate) bool) {
	const fusedTries = 3 // further down a fused ranking, an unfused engine is likely to be faster
	all, splitTried := s.engineForms(), false
	// When a good engine lacks room, the same engine on pieces beats the poor ones that need none.
	split := func() bool {
		if !s.workspaceTooSmall || splitTried {
			return true
		}
		splitTried = true
		c, ok := s.pieces()
		return !ok || yield(c)
	}
	if s.generalGoesFirst() && !yield(s.general()) {
		return
	}
	for _, heuristic := range []int32{driver.HeuristicsA, driver.HeuristicsFallback} {
		for _, f := range all {
			if f.Fused && heuristic == driver.HeuristicsFallback {
				continue
			}
			rank := 0
			for c := range s.ranked(f, heuristic) {
				rank++
				if f.Fused && rank > fusedTries {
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
	yield(s.lastResort())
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
