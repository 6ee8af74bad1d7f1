package queue

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/safednn/safednn/internal/backend"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels"
	"github.com/safednn/safednn/internal/op"
)

// Graph is a CUDA graph for one queue. Operations are first only listed. CUDA's own capture is open just for as long
// as it takes to queue the list on a private stream, so planning, allocation and other goroutines cannot break it.
type Graph struct {
	queue   *Queue
	name    string
	marks   kernels.Lowerer // nil for no markers
	entries []entry

	listed     []listed
	parts      []driver.Graph
	branch     branch
	executable driver.Executable
}

type listed struct {
	program *Program
	slots   []uint64

	strand    uint8
	footprint footprint // if it has a strand
}

var launchProgram = driver.NewProgram(driver.Step{Kind: driver.StepGraph, Args: []driver.Arg{{Slot: 1}}})

// NewGraph starts a graph. With marks, a replay notes each operation before it runs.
func (q *Queue) NewGraph(name string, marks kernels.Lowerer) *Graph {
	return &Graph{queue: q, name: name, marks: marks}
}

func (g *Graph) mark(value int) error {
	if g.marks == nil {
		return nil
	}
	step, err := g.marks.Mark(g.queue.address+unsafe.Offsetof(g.queue.page.replay), uint32(value))
	if err == nil {
		g.listed = append(g.listed, listed{program: &Program{Code: driver.NewProgram(step)}})
	}
	return err
}

// Place is where an operation stands in a graph.
type Place struct{ entry, listed int }

// Reserve keeps the next place for an operation, which must be filled before External or Finish.
func (g *Graph) Reserve() (Place, error) {
	if err := g.mark(len(g.entries) + 1); err != nil {
		return Place{}, err
	}
	g.entries, g.listed = append(g.entries, entry{}), append(g.listed, listed{})
	return Place{len(g.entries) - 1, len(g.listed) - 1}, nil
}

// Fill lists an operation.
func (g *Graph) Fill(at Place, o *op.Op, p *Program, workspace uintptr) {
	g.entries[at.entry], g.listed[at.listed] = entry{args: o.Args, program: p}, listed{program: p, slots: g.queue.bind(nil, o, workspace)}
	if l := &g.listed[at.listed]; o.Strand != 0 && g.marks == nil && len(o.List) == 0 && !o.Reports() {
		l.strand, l.footprint = o.Strand, footprintOf(o, p, workspace)
	}
}

// External captures the list so far, and then the work that f queues.
func (g *Graph) External(o *op.Op, f func(backend.Raw) error) error {
	if err := g.mark(len(g.entries) + 1); err != nil {
		return err
	}
	g.entries = append(g.entries, entry{args: o.Args, program: externalProgram(o)})
	if o.Has(op.Beside | op.Rejoins) {
		return g.queue.device.Notice(g.flushApart(o, f), o)
	}
	return g.queue.device.Notice(g.flush(f), o)
}

// flush makes parts of the list. The last has the work that f queues.
func (g *Graph) flush(f func(backend.Raw) error) error {
	for slices.ContainsFunc(g.listed, func(l listed) bool { return l.strand != 0 }) {
		var strands [][]listed
		strands, g.listed = nextStrands(g.listed)
		for i, strand := range strands {
			if i > 0 {
				g.branch.alongside = append(g.branch.alongside, len(g.parts))
			}
			if err := g.addPart(strand, nil); err != nil {
				return err
			}
		}
	}
	rest := g.listed
	g.listed = nil
	if len(rest) == 0 && f == nil && len(g.parts) > 0 {
		return nil
	}
	return g.addPart(rest, f)
}

func (g *Graph) addPart(list []listed, f func(backend.Raw) error) error {
	d := g.queue.device
	s, err := d.takeSeat()
	if err != nil {
		return err
	}
	defer d.leaveSeat(s)
	part, err := d.capture(s.own, func() error {
		for _, l := range list {
			if err := l.program.run(d.Context, &driver.Submission{Stream: s.own, Handle: s.handle, Slots: l.slots, Captured: true}); err != nil {
				return err
			}
		}
		if f == nil {
			return nil
		}
		return d.lend(s.own, f)
	})
	if err != nil {
		return cmp.Or(d.Probe(g.queue, nil), err)
	}
	g.parts = append(g.parts, part)
	return nil
}

// capture returns what f queues on a stream. The capture ends even if f panics.
func (d *Device) capture(stream driver.Stream, f func() error) (graph driver.Graph, err error) {
	d.captures.RLock()
	defer d.captures.RUnlock()
	if err := d.Context.BeginCapture(stream); err != nil {
		return 0, err
	}
	succeeded := false
	defer func() {
		var ended error
		graph, ended = d.Context.EndCapture(stream)
		if !succeeded || ended != nil {
			graph, err = 0, cmp.Or(err, ended, release(graph, d.Context.DestroyGraph))
		}
	}()
	err = f()
	succeeded = err == nil
	return 0, err
}

// Finish makes the graph ready to launch.
func (g *Graph) Finish() (err error) {
	c := g.queue.device.Context
	if err = g.mark(0); err == nil {
		err = g.flush(nil)
	}
	if err == nil && len(g.parts) > 1 {
		var whole driver.Graph
		if whole, err = c.Branch(g.parts, g.branch.dependencies(len(g.parts))); err == nil {
			g.parts = append(g.parts, whole)
		}
	}
	if err == nil {
		g.executable, err = c.Instantiate(g.parts[len(g.parts)-1])
	}
	return g.queue.device.Notice(cmp.Or(err, g.destroyParts()), nil)
}

func (g *Graph) destroyParts() (err error) {
	for _, part := range g.parts {
		err = cmp.Or(err, g.queue.device.Context.DestroyGraph(part))
	}
	g.parts = nil
	return err
}

// Launch queues a replay.
func (g *Graph) Launch(o *op.Op) error {
	return g.queue.steps(o, g, launchProgram, uint64(g.executable))
}

// Close frees the graph, whose launches have finished.
func (g *Graph) Close() error {
	d := g.queue.device
	if err := d.Err(); err != nil {
		return err
	}
	return d.Notice(cmp.Or(g.destroyParts(), release(g.executable, d.Context.DestroyExecutable)), nil)
}
