package tune

import (
	"cmp"
	"slices"

	"github.com/safednn/safednn/internal/alloc"
	"github.com/safednn/safednn/internal/backend"
	"github.com/safednn/safednn/internal/casefile"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/gpu/queue"
	"github.com/safednn/safednn/internal/op"
)

// Graph is a capture that keeps its plans from being freed. An operation that has no plan yet only keeps its place,
// so that all such are planned together.
type Graph struct {
	*queue.Graph
	planner *Planner
	queue   *queue.Queue
	entries []*entry
	pending []pending
	// late is the workspace of those operations. The capture's own free blocks are in use at their places by then.
	// Strands, which run at once, each have their own for all their operations.
	late    [op.MaxStrands + 1]*alloc.Arena
	failure error // of one of them, whose place then stays empty
}

type pending struct {
	claim
	call  op.Op
	place queue.Place
}

// NewGraph plans the operations of g, a graph of the queue q.
func (p *Planner) NewGraph(g *queue.Graph, q *queue.Queue) *Graph {
	return &Graph{Graph: g, planner: p, queue: q}
}

// Run adds an operation.
func (g *Graph) Run(o *op.Op, w backend.Workspace) error {
	c, err := g.planner.claim(g.queue, o, true)
	if err != nil {
		return err
	}
	if c.job == nil {
		return g.add(o, w, c.entry, g.Reserve)
	}
	place, err := g.Reserve()
	if err != nil {
		g.planner.abandon(c)
		return err
	}
	call := *o
	call.List = slices.Clone(o.List)
	g.pending = append(g.pending, pending{c, call, place})
	return nil
}

// add takes over a reference to e, and lists its plan, or else one whose workspace fits.
func (g *Graph) add(o *op.Op, w backend.Workspace, e *entry, reserve func() (queue.Place, error)) error {
	p := g.planner
	if o.Strand != 0 {
		w = lateWorkspace{g, o.Strand}
	}
	for attempt := 1; ; attempt++ {
		workspace, again, err := p.workspace(o, w, e, e.replay)
		if err == nil {
			g.entries = append(g.entries, e)
			place, err := reserve()
			if err == nil {
				g.Fill(place, o, &e.replay.Program, workspace)
			}
			return err
		}
		if again == nil || attempt == maxAttempts {
			p.release(e)
			return err
		}
		e, err = p.replace(g.queue, o, e, *again)
		if err != nil {
			return err
		}
	}
}

// fillPending waits for the plans of the pending operations, and lists them.
func (g *Graph) fillPending() error {
	p, all, err := g.planner, g.pending, g.failure
	g.pending = nil
	for i := range all {
		if err != nil {
			p.abandon(all[i].claim)
			all[i].entry = nil
			continue
		}
		all[i].entry, err = p.await(all[i].call.Context(), all[i].claim)
		err = p.describe(&all[i].call, err)
	}
	all = slices.DeleteFunc(all, func(a pending) bool { return a.entry == nil })
	// The largest workspace comes first, so that the others fit in it.
	slices.SortStableFunc(all, func(a, b pending) int { return cmp.Compare(b.entry.replay.Workspace, a.entry.replay.Workspace) })
	for i := range all {
		a := &all[i]
		if err != nil {
			p.release(a.entry)
			continue
		}
		err = p.describe(&a.call, g.add(&a.call, lateWorkspace{g, 0}, a.entry, func() (queue.Place, error) { return a.place, nil }))
	}
	g.failure = err
	return err
}

type lateWorkspace struct {
	*Graph
	strand uint8
}

func (w lateWorkspace) Take(bytes int64) (uintptr, error) {
	if w.late[w.strand] == nil {
		w.late[w.strand] = w.planner.allocator.NewArena(w.queue, alloc.ForGraph)
	}
	b, err := w.late[w.strand].Alloc(bytes)
	if err != nil {
		return 0, err
	}
	defer b.Free(nil) // the arena keeps the memory, and a strand's operations run one after another
	return b.Address, nil
}

// describe gives an error the parameters of an operation whose call has returned.
func (p *Planner) describe(o *op.Op, err error) error {
	bare := errs.As(err)
	if bare == nil || bare.Op != "" || bare.Fault != nil {
		return err
	}
	e := *bare
	o.Describe(&e, func(op.Slot) string { return p.device.Name })
	e.Case, e.Environment = cmp.Or(e.Case, casefile.Of(o, "")), p.device.Environment
	return &e
}

// External captures the operations so far, and then the work that f queues.
func (g *Graph) External(o *op.Op, f func(backend.Raw) error) error {
	if err := g.fillPending(); err != nil {
		return err
	}
	return g.Graph.External(o, f)
}

// Finish makes the graph ready to launch.
func (g *Graph) Finish() error {
	if err := g.fillPending(); err != nil {
		return err
	}
	return g.Graph.Finish()
}

// Close frees the graph, whose launches have finished.
func (g *Graph) Close() error {
	err := g.Graph.Close()
	for _, a := range g.pending {
		g.planner.abandon(a.claim)
	}
	for _, e := range g.entries {
		g.planner.release(e)
	}
	g.pending, g.entries = nil, nil
	for _, arena := range g.late {
		if arena != nil {
			err = cmp.Or(err, arena.Retire())
		}
	}
	return err
}
