// Package tune decides how each operation runs on a GPU, and remembers.
//
// For a convolution it climbs a ladder of candidates: cuDNN's engines, fused or not, on the operands as they are or
// on copies in another form; the same in pieces; and the module's own kernels. A candidate is filtered by policy and
// workspace, checked against a reference on scratch data, and, once the shape has proved to recur, timed.
//
// Searches are jobs on the planner's own goroutines. A caller waits for its first plan, and for tuning only if it has
// asked to.
package tune

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/safednn/safednn/internal/alloc"
	"github.com/safednn/safednn/internal/backend"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/gpu/exclude"
	"github.com/safednn/safednn/internal/gpu/kernels"
	"github.com/safednn/safednn/internal/gpu/plan"
	"github.com/safednn/safednn/internal/gpu/queue"
	"github.com/safednn/safednn/internal/gpu/verify"
	"github.com/safednn/safednn/internal/op"
)

// recurring is the call on which a shape is tuned. It is above the number of times that one pass
// through an ordinary network meets a shape, so that a size seen once costs no search.
const recurring = 16

// rarely is the calls after which a shape is tuned that lacked memory. Memory may come back, but a search on every few
// calls would cost more than it gains.
const rarely = 64 * recurring

// Planner holds the plans of one device. It is safe for concurrent use.
type Planner struct {
	device    *queue.Device
	builder   *plan.Builder
	allocator *alloc.Allocator
	config    backend.Config
	disk      plan.Disk

	rules      exclude.Rules
	quarantine *exclude.Quarantine

	checking, timing *workbench
	pauser           *queue.Pauser      // the tuner's
	starters         chan struct{}      // a slot for each job that may be in [Planner.begin] at once
	arrivals         chan struct{}      // tells the tuner that there may be a new job for it
	handles          chan driver.Handle // idle ones, as each serves one thread at a time
	handleCount      atomic.Int32

	alive   context.Context // ends with Close
	stop    context.CancelFunc
	working sync.WaitGroup

	mu         sync.Mutex
	cache      *simplelru.LRU[uint64, *entry]
	neighbours *simplelru.LRU[uint64, []neighbour] // by layer
	retired    []retired
	jobs       []*job // the oldest first
	tunerRuns  bool

	built, tuned, loaded, stored, evicted atomic.Int64
}

// conditions are what a search is asked for.
type conditions struct {
	tune   bool
	tuneAt int64            // if it does not tune, the call on which to; 0 for never
	limit  int64            // of the workspace
	banned []errs.Candidate // those that failed on the caller's data
	blamed *errs.Error      // why one of those failed, if the install is the cause
}

// New returns a planner that tries candidates on the queue q and on a twin. Unless it fails, its Close closes q.
func New(d *queue.Device, q *queue.Queue, lowerer kernels.Lowerer, allocator *alloc.Allocator, cfg backend.Config) (*Planner, error) {
	cache, err := simplelru.NewLRU[uint64, *entry](cfg.PlanCacheSize, nil)
	if err != nil {
		return nil, errs.New(errs.ErrArgument, "plan cache: %w", err)
	}
	rules, err := exclude.NewRules(d.Context.Info())
	if err != nil {
		return nil, err
	}
	handle, err := d.NewHandle()
	if err != nil {
		return nil, err
	}
	twin, err := q.NewTwin()
	if err != nil {
		return nil, err
	}
	p := &Planner{
		device: d, builder: &plan.Builder{Device: d, Kernels: lowerer, Logger: cfg.Logger},
		allocator: allocator, config: cfg, disk: plan.NewDisk(cfg, d.Context.Info()), cache: cache, pauser: twin.NewPauser(),
		starters: make(chan struct{}, min(max(runtime.GOMAXPROCS(0), 4), 16)), handles: make(chan driver.Handle, mostHandles+1),
		arrivals: make(chan struct{}, 1), rules: rules, quarantine: exclude.OpenQuarantine(cfg.CacheDir, d.Context.Info(), cfg.Logger),
	}
	p.neighbours, _ = simplelru.NewLRU[uint64, []neighbour](cfg.PlanCacheSize, nil) // the size has just passed
	p.handles <- handle
	p.checking, p.timing = p.newWorkbench(q), p.newWorkbench(twin)
	p.alive, p.stop = context.WithCancel(context.Background())
	return p, nil
}

// Run queues an operation. If its plan fails or lacks memory, another takes its place.
func (p *Planner) Run(q *queue.Queue, o *op.Op, w backend.Workspace) error {
	c, err := p.claim(q, o, false)
	if err != nil {
		return err
	}
	e, err := p.await(o.Context(), c)
	for attempt := 1; err == nil; attempt++ {
		var again *conditions
		again, err = p.attempt(q, o, w, e)
		if again == nil || attempt == maxAttempts {
			p.release(e)
			return err
		}
		e, err = p.replace(q, o, e, *again)
	}
	return err
}

const maxAttempts = 8

// attempt runs an entry. With an error it may return the conditions on which another plan could succeed.
func (p *Planner) attempt(q *queue.Queue, o *op.Op, w backend.Workspace, e *entry) (*conditions, error) {
	workspace, again, err := p.workspace(o, w, e, e.eager)
	if err != nil {
		return again, err
	}
	if calls := e.calls.Load(); !e.checked.Load() && (calls <= recurring || calls&(calls-1) == 0) && p.checks(&o.Key) {
		err = p.runChecked(q, o, workspace, e)
	} else {
		err = q.Run(o, &e.eager.Program, workspace)
	}
	if ended := o.Context().Err(); err == nil || p.device.Err() != nil || ended != nil && errors.Is(err, ended) {
		return nil, err
	}
	// A failed run may have changed what it reads, and could not be repeated. The checker rejects such a call unrun.
	// Nor may another plan hide mixed releases.
	if !o.Kind.IsConv() || verify.Overwrites(o) && !errors.Is(err, errs.ErrWrongResult) || mixesReleases(err) {
		p.forget(&o.Key, e)
		return nil, err
	}
	if errors.Is(err, errs.ErrOutOfMemory) && o.Has(op.Deterministic) {
		return nil, err
	}
	next := e.conditions
	if next.tune && p.config.Tuning != backend.TuneFirstCall { // this caller did not ask to wait for tuning
		next.tune, next.tuneAt = false, recurring
	}
	next.banned = append(slices.Clone(next.banned), errs.Candidate{Plan: e.eager.Name, Dropped: err.Error()})
	if errors.Is(err, errs.ErrInstallation) {
		next.blamed = errs.As(err)
	}
	return &next, err
}

// runChecked runs a plan that scratch had no room to check, and checks it now if it can.
func (p *Planner) runChecked(q *queue.Queue, o *op.Op, workspace uintptr, e *entry) error {
	if err := q.Drain(o); err != nil {
		return err
	}
	if err := p.checking.take(o.Context()); err != nil {
		return err
	}
	here := &session{Planner: p, workbench: p.checking, atBench: true}
	defer p.checking.trim(keptScratch)
	defer here.end()
	if !verify.Overwrites(o) {
		// With no context, as the checker's results would arrive in the midst of its next use.
		passed, err := p.checking.checker.RunOnCallersData(q, &op.Op{Key: o.Key, Args: o.Args}, e.eager, workspace)
		if passed {
			e.checked.Store(true)
		}
		return err
	}
	s := here.newSearch(o, &o.Key, e.conditions)
	defer s.close()
	checked, usable := s.check(e.eager)
	e.checked.Store(checked && usable)
	if !usable {
		return s.failure()
	}
	return q.Run(o, &e.eager.Program, workspace)
}

// workspace takes a plan's workspace. If there is no room it returns the conditions for a smaller one.
func (p *Planner) workspace(o *op.Op, w backend.Workspace, e *entry, chosen *plan.Plan) (uintptr, *conditions, error) {
	if chosen.Workspace == 0 {
		return 0, nil, nil
	}
	address, err := w.Take(chosen.Workspace)
	if !errors.Is(err, errs.ErrOutOfMemory) || !o.Kind.IsConv() || o.Has(op.Deterministic) || e.conditions.limit == 0 {
		return address, nil, err
	}
	next := conditions{limit: min(e.conditions.limit, chosen.Workspace) / 4, banned: e.conditions.banned, blamed: e.conditions.blamed}
	if room, failed := p.allocator.Room(); failed == nil && errs.As(err).Memory != nil {
		next.limit = min(next.limit*2, room)
	}
	if p.mayTune(&o.Key) {
		next.tuneAt = rarely
	}
	return 0, &next, err
}

func (p *Planner) mayTune(k *op.Key) bool {
	return k.Kind.IsConv() && k.Products() > 0 && p.config.Tuning != backend.HeuristicsOnly && !k.Has(op.Deterministic)
}

func (p *Planner) checks(k *op.Key) bool {
	return !p.config.Unchecked && verify.Covers(k)
}

// searches reports whether an operation takes a search, and not only a lowering.
func (p *Planner) searches(k *op.Key) bool { return k.Kind.IsConv() || p.checks(k) }

// claim claims the entry for a call or for a capture, and starts its search if it needs one.
func (p *Planner) claim(q *queue.Queue, o *op.Op, capturing bool) (claim, error) {
	o.NoteInPlace()
	e := p.lookup(&o.Key)
	switch {
	case e == nil:
		if err := o.Verify(); err != nil {
			return claim{}, err
		}
		return p.requestAfter(q, o, nil, p.firstConditions(&o.Key, capturing))
	case e.broken.Load() != nil:
		p.release(e)
		return claim{}, e.broken.Load()
	case capturing && e.tuneAt.Load() != 0:
		return p.requestAfter(q, o, e, p.tuningConditions(e))
	}
	p.countCall(o, e)
	return claim{entry: e}, nil
}

// countCall has a shape tuned in the background once it has proved to recur.
func (p *Planner) countCall(o *op.Op, e *entry) {
	if e.calls.Add(1) == e.tuneAt.Load() {
		p.abandon(p.request(&op.Op{Key: o.Key, Args: o.Args}, e, p.tuningConditions(e)))
	}
}

func (p *Planner) firstConditions(k *op.Key, capturing bool) conditions {
	c := conditions{limit: p.config.WorkspaceLimit}
	if p.mayTune(k) {
		c.tune, c.tuneAt = capturing || p.config.Tuning == backend.TuneFirstCall, recurring
	}
	return c
}

func (p *Planner) tuningConditions(e *entry) conditions {
	return conditions{tune: true, limit: p.config.WorkspaceLimit, banned: e.conditions.banned, blamed: e.conditions.blamed}
}

// requestAfter is request after the work on q. If that faulted, the search would be a suspect too. It releases old.
func (p *Planner) requestAfter(q *queue.Queue, o *op.Op, old *entry, c conditions) (claim, error) {
	defer p.release(old)
	if p.searches(&o.Key) {
		if err := q.Drain(o); err != nil {
			return claim{}, err
		}
	}
	return p.request(o, old, c), nil
}

// replace releases old, and returns its successor.
func (p *Planner) replace(q *queue.Queue, o *op.Op, old *entry, c conditions) (*entry, error) {
	claimed, err := p.requestAfter(q, o, old, c)
	if err != nil {
		return nil, err
	}
	return p.await(o.Context(), claimed)
}

// Plans describes the cached convolutions and batch norms, the most recently used last.
func (p *Planner) Plans() (plans []errs.Plan) {
	p.mu.Lock()
	entries := p.cache.Values()
	p.mu.Unlock()
	for _, e := range entries {
		if k := &e.eager.Key; k.Kind.IsConv() || k.Kind == op.BatchNorm {
			plans = append(plans, errs.Plan{
				Operation: k.Summary(), Name: e.eager.Name, Workspace: e.eager.Workspace,
				Checked: e.checked.Load(), Tuned: e.tuned, Candidates: slices.Clone(e.candidates),
			})
		}
	}
	return plans
}

// Stats returns the planner's counters.
func (p *Planner) Stats() backend.Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return backend.Stats{
		Plans: p.cache.Len(), Built: p.built.Load(), Tuned: p.tuned.Load(), Loaded: p.loaded.Load(),
		Evicted: p.evicted.Load(), Rejected: p.checking.checker.Rejected.Load() + p.timing.checker.Rejected.Load(),
	}
}

// Close stops the searches, and frees every plan. No call or graph may be using one.
func (p *Planner) Close() error {
	p.stop()
	p.working.Wait()
	if p.built.Load() > p.loaded.Load() { // it may have stored a plan or a kernel
		p.disk.Prune()
	}
	err := cmp.Or(p.checking.close(), p.timing.close())
	p.mu.Lock()
	entries := p.cache.Values()
	p.cache.Purge()
	p.mu.Unlock()
	for _, e := range entries {
		p.release(e)
	}
	p.freeRetired(true)
	return err
}
