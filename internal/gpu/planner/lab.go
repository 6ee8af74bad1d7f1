package planner

import (
	"cmp"
	"errors"
	"math"
	"time"
	"unsafe"

	"github.com/safednn/safednn/internal/alloc"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/gpu/queue"
	"github.com/safednn/safednn/internal/op"
)

// keptScratch is the most scratch that stays cached after a search. Mapping it again would cost small shapes more
// than the search itself.
const keptScratch = 8 << 20

const hangsAfter = 10 * time.Second

// spareSize is the workspace that is kept for the checker's kernels, after the results. It covers their largest need.
const spareSize = 512 << 10

// lab is where candidates are tried, on a stream and on data that are not the caller's.
type lab struct {
	*Planner
	queue   *queue.Queue
	scratch *alloc.Arena

	kept    int64 // about the scratch that is cached
	events  [2]driver.Event
	results uintptr // a results value on the device, whose memory is there even when scratch does not fit
	pinned  []byte  // and a copy on the host
	address uintptr // of pinned, for the GPU
}

func (l *lab) open() (err error) {
	c := l.device.Context
	for i := range l.events {
		if l.events[i] == 0 && err == nil {
			l.events[i], err = c.CreateEvent(true)
		}
	}
	if l.results == 0 && err == nil {
		l.results, err = c.Alloc(int64(unsafe.Sizeof(results{})) + 256 + spareSize)
	}
	if l.pinned == nil && err == nil {
		l.pinned, l.address, err = c.AllocHost(int(unsafe.Sizeof(results{})))
	}
	return err
}

func (l *lab) close() error {
	c, err := l.device.Context, l.queue.Close()
	if l.device.Err() != nil {
		return err
	}
	for _, e := range l.events {
		if e != 0 {
			err = cmp.Or(err, c.DestroyEvent(e))
		}
	}
	if l.results != 0 {
		err = cmp.Or(err, c.Free(l.results))
	}
	if l.pinned != nil {
		err = cmp.Or(err, l.device.Exclusive(func() error { return c.FreeHost(l.pinned) }))
	}
	return err
}

// plan returns the entry for an operation: from the cache on disk, or from a search.
func (l *lab) plan(o *op.Op, t terms) (e *entry, err error) {
	if err := l.open(); err != nil {
		return nil, err
	}
	stored := l.mayTune(&o.Key) && t.limit == l.config.WorkspaceLimit && t.banned == nil && l.config.Prefer == ""
	held := l.allocator.Stats().Held
	err = l.scratch.Lease(func() (err error) {
		if stored {
			if e = l.newSearch(o, &o.Key, t).load(); e != nil {
				l.loaded.Add(1)
				return nil
			}
		}
		s := l.newSearch(o, &o.Key, t)
		if e, err = s.run(); err == nil && e.tuned {
			if l.tuned.Add(1); stored && !s.starved {
				l.disk.save(&o.Key, e)
			}
		}
		return err
	})
	if l.kept += l.allocator.Stats().Held - held; l.kept > keptScratch {
		l.kept = 0
		if failed := l.scratch.Trim(); failed != nil {
			l.config.Logger.Warn("could not release scratch memory", "error", failed)
		}
	}
	return e, err
}

// trial is scratch operands for a search, with random inputs.
type trial struct {
	blocks []*alloc.Block
	old    uintptr // what the output holds before a run that adds to it
	err    error   // why there are none
}

func (t *trial) free() {
	if t == nil {
		return
	}
	for _, b := range t.blocks {
		b.Free(nil)
	}
	t.blocks = nil
}

// prepare makes the trial once, and reports whether there is one.
func (s *search) prepare() bool {
	if s.trial == nil {
		s.trial = new(trial)
		if s.trial.err = s.fillTrial(); s.trial.err != nil {
			s.trial.free()
			s.starved = true
			s.drop("trying candidates on scratch data", 0, s.trial.err)
		}
	}
	return s.trial.err == nil
}

func (s *search) fillTrial() error {
	o, t := &s.call, s.trial
	take := func(d *op.Desc) (uintptr, error) {
		b, err := s.scratch.Alloc(int64(d.Bytes()) + op.MaxAlign)
		if err != nil {
			return 0, err
		}
		t.blocks = append(t.blocks, b)
		return b.Address + uintptr(d.Align%op.MaxAlign), nil
	}
	var err error
	for slot := range op.Slots {
		if d := &o.Operands[slot]; d.Present() && err == nil {
			o.Ptr[slot], err = take(d)
		}
	}
	if out := o.Kind.Output(); o.Has(op.InPlace) {
		t.old, o.Ptr[op.Residual] = o.Ptr[op.Residual], o.Ptr[out]
	} else if o.Kind.IsConv() && o.Has(op.Accumulate) && err == nil {
		t.old, err = take(&o.Operands[out])
	}
	if err != nil {
		return err
	}
	r := s.runner(s.queue, o)
	// Sums of any length then come out near 1, like the bias: neither hides the other, and float16 does not overflow.
	size := 1.0
	if o.Kind.IsConv() {
		size = math.Pow(float64(o.Terms()), -0.25)
	}
	for slot := range op.Slots {
		switch d := &o.Operands[slot]; {
		case !d.Present():
		case slot == op.Signs: // the bits of random numbers will do
			r.random(new(op.Dense(op.BFloat16, op.ChannelsFirst, (d.Len()+1)/2)), o.Ptr[slot], -1, 1)
		case !d.DType.IsFloat():
			r.fill(d, o.Ptr[slot], 0)
		case slot == op.RunningVar || slot == op.W && o.Kind == op.BatchNorm:
			r.random(d, o.Ptr[slot], 0.5, 1.5)
		case slot <= op.Y:
			r.random(d, o.Ptr[slot], -size, size)
		default:
			r.random(d, o.Ptr[slot], -1, 1)
		}
	}
	if t.old != 0 {
		r.random(&o.Operands[o.Kind.Output()], t.old, -1, 1)
	}
	if o.Kind == op.BatchNorm && o.Has(op.Gradient) && o.Has(op.Training) {
		r.saveStatistics()
	}
	return r.err
}

// withWorkspace calls f with scratch for a plan's workspace.
func (s *search) withWorkspace(p *plan, f func(uintptr) error) error {
	// Nothing can stop a kernel that hangs, but the log can name it.
	defer time.AfterFunc(hangsAfter, func() {
		s.config.Logger.Warn("a candidate has not finished", "after", hangsAfter, "plan", p.Name, "case", s.call.Case(p.Name))
	}).Stop()
	if p.Workspace == 0 {
		return f(0)
	}
	b, err := s.scratch.Alloc(p.Workspace)
	if err != nil {
		s.starved = s.starved || errors.Is(err, errs.ErrOutOfMemory)
		return err
	}
	defer b.Free(nil)
	return f(b.Address)
}

// runner queues the small operations around a call, under that call's name. Its first error sticks.
type runner struct {
	*lab
	on   *queue.Queue
	call *op.Op
	seed uint64
	zero bool // it poisons with zeros
	err  error
}

func (l *lab) runner(on *queue.Queue, call *op.Op) *runner {
	return &runner{lab: l, on: on, call: call}
}

// begin returns an operation with one operand.
func (r *runner) begin(kind op.Kind, fn op.Fn, slot op.Slot, d *op.Desc, address uintptr) *op.Op {
	o := &op.Op{Key: op.Key{Kind: kind, Fn: fn}, Args: op.Args{Title: r.call.Title, Name: r.call.Name, Site: r.call.Site}}
	o.Operands[slot], o.Ptr[slot] = *d, address
	return o
}

func (r *runner) run(o *op.Op) {
	if r.err != nil {
		return
	}
	var p *plan
	if p, r.err = r.lower(&o.Key); r.err != nil {
		return
	}
	workspace := (r.results + unsafe.Sizeof(results{}) + 255) &^ 255
	if p.Workspace > spareSize {
		var b *alloc.Block
		if b, r.err = r.scratch.Alloc(p.Workspace); r.err != nil {
			return
		}
		workspace = b.Address
		defer func() { b.Free([]alloc.Stamp{{Clock: r.on, N: r.on.Submitted()}}) }()
	}
	p.Name = "the checker's " + p.Name
	r.err = r.on.Run(o, &p.Program, workspace)
}

func (r *runner) fill(d *op.Desc, address uintptr, value float64) {
	o := r.begin(op.Map, op.Fill, op.Out, d, address)
	o.Scalars[1] = value
	r.run(o)
}

func (r *runner) random(d *op.Desc, address uintptr, low, high float64) {
	o := r.begin(op.Random, op.Uniform, op.Out, d, address)
	r.seed++
	o.Scalars[0], o.Scalars[1], o.Seed = low, high, r.seed
	r.run(o)
}

func (r *runner) copy(d *op.Desc, dst, src uintptr) {
	o := r.begin(op.Map, op.Identity, op.Out, d, dst)
	o.Operands[op.A], o.Ptr[op.A] = *d, src
	r.run(o)
}

// saveStatistics makes the saved mean and deviation of a batch norm's backward pass those of its X.
func (r *runner) saveStatistics() {
	c := r.call
	o := r.begin(op.BatchNorm, op.Identity, op.Y, &c.Operands[op.DY], c.Ptr[op.DY])
	o.Flags, o.Scalars = op.Training, c.Scalars
	for _, slot := range []op.Slot{op.X, op.Mean, op.InvStd} {
		o.Operands[slot], o.Ptr[slot] = c.Operands[slot], c.Ptr[slot]
	}
	r.run(o)
	r.random(&c.Operands[op.DY], c.Ptr[op.DY], -0.5, 1)
}
