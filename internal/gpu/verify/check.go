// Package verify checks that a plan computes the right result. It fills the outputs with NaN, runs the plan, scans
// them, and compares samples with a reference in float64.
package verify

import (
	"cmp"
	"sync/atomic"
	"unsafe"

	"github.com/safednn/safednn/internal/alloc"
	"github.com/safednn/safednn/internal/casefile"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/gpu/plan"
	"github.com/safednn/safednn/internal/gpu/queue"
	"github.com/safednn/safednn/internal/op"
)

// spareSize is the workspace that is kept for the checker's kernels, after the results. It covers their largest need.
const spareSize = 512 << 10

// Checker checks the plans of one device, one at a time.
type Checker struct {
	*plan.Builder
	Queue    *queue.Queue // on which trials run
	Scratch  *alloc.Arena // of that queue
	Rejected atomic.Int64 // the count of wrong results

	results uintptr // a results value on the device, whose memory is there even when scratch does not fit
	pinned  []byte  // and a copy on the host
	address uintptr // of pinned, for the GPU
}

// Covers reports whether the checker has a reference for an operation.
func Covers(k *op.Key) bool {
	return k.Kind.IsConv() && k.Products() > 0 || k.Kind == op.BatchNorm && k.Operands[op.X].Len() > 0
}

// Open allocates what the checker still lacks. It must have succeeded before a check.
func (c *Checker) Open() (err error) {
	if c.results == 0 {
		c.results, err = c.Device.Context.Alloc(int64(unsafe.Sizeof(results{})) + 256 + spareSize)
	}
	if c.pinned == nil && err == nil {
		c.pinned, c.address, err = c.Device.Context.AllocHost(int(unsafe.Sizeof(results{})))
	}
	return err
}

// Close frees what Open allocated.
func (c *Checker) Close() (err error) {
	if c.results != 0 {
		err = c.Device.Exclusive(func() error { return c.Device.Context.Free(c.results) })
	}
	if c.pinned != nil {
		err = cmp.Or(err, c.Device.Exclusive(func() error { return c.Device.Context.FreeHost(c.pinned) }))
	}
	return err
}

func (c *Checker) reject(o *op.Op, p *plan.Plan, why *errs.Error) error {
	c.Rejected.Add(1)
	c.Logger.Warn("rejected by the checker", "plan", p.Name, "reason", why.Message, "operation", o.Summary(), "case", casefile.Of(o, p.Name))
	why.Message, why.Plan = "rejected by the checker: "+why.Message, p.Name
	return why
}

// RunOnCallersData runs a plan on the caller's operands, and checks that result. Zeros and NaN say nothing about a
// plan, so it may return neither a pass nor an error. The operation must not be one that [Overwrites].
func (c *Checker) RunOnCallersData(q *queue.Queue, o *op.Op, p *plan.Plan, workspace uintptr) (passed bool, err error) {
	r := c.runner(q, o)
	r.poison(0)
	r.poisonWorkspace(p, workspace)
	if err := q.Run(o, &p.Program, workspace); err != nil {
		return false, err
	}
	informative := r.informative()
	got := r.inspect(0, true)
	if r.err != nil || !informative {
		return false, c.Device.Err() // the call itself has been queued
	}
	if err := judge(o, p, got, false); err != nil {
		return false, c.reject(o, p, err)
	}
	unwritten := got.unwritten(o)
	if unwritten == nil || !o.Kind.IsConv() {
		return unwritten == nil, nil
	}
	// Run on zeros, an overflow happens again, and a value that is left unwritten is finite.
	r.zero = true
	r.poison(0)
	r.poisonWorkspace(p, workspace)
	if err := q.Run(o, &p.Program, workspace); err != nil {
		return false, err
	}
	if r.inspect(0, true).firstNonFinite(o) == op.Slots && r.err == nil {
		return false, c.reject(o, p, unwritten)
	}
	return false, c.Device.Err()
}

// Overwrites reports whether an operation writes to memory that it also reads.
func Overwrites(o *op.Op) bool {
	inPlace := func(out, in op.Slot) bool { return o.Operands[out].Present() && o.Ptr[out] == o.Ptr[in] }
	return o.Has(op.Accumulate|op.AccumulateDW|op.AccumulateDB|op.InPlace) ||
		inPlace(op.Finished, op.X) || inPlace(op.Finished, op.Y) || inPlace(op.Y, op.X) || inPlace(op.Y, op.Residual) || inPlace(op.DX, op.DY) || inPlace(op.DResidual, op.DY)
}
