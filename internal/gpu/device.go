// Package gpu is the back end on CUDA and cuDNN. It joins the planner, which decides how an operation runs,
// to the queues, which run and record it.
package gpu

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/safednn/safednn/internal/alloc"
	"github.com/safednn/safednn/internal/backend"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/gpu/kernels"
	"github.com/safednn/safednn/internal/gpu/queue"
	"github.com/safednn/safednn/internal/gpu/tune"
	"github.com/safednn/safednn/internal/op"
)

// watchEvery is how soon a fault is found when nobody is calling.
const watchEvery = 100 * time.Millisecond

// process is the one piece of global state, as CUDA's faults are global.
var process = queue.NewProcess()

// healthCheck is the call that notices a fault when nobody else does.
var healthCheck = op.Op{Args: op.Args{Title: "health check"}}

type device struct {
	*queue.Device
	kernels   kernels.Lowerer
	memory    *memory
	allocator *alloc.Allocator
	planner   *tune.Planner
	own       *queue.Queue // the planner's

	stop     chan struct{}
	watching sync.WaitGroup
}

// Open makes a device of a context, which it closes in the end, or at once if it fails.
func Open(context driver.Context, cfg backend.Config) (backend.Device, error) {
	return OpenIn(process, context, kernels.New(context, cfg.CacheDir), cfg)
}

// OpenIn is Open with its own kernels and its own faults, for a fake driver.
func OpenIn(p *queue.Process, context driver.Context, lowerer kernels.Lowerer, cfg backend.Config) (_ backend.Device, err error) {
	info := context.Info()
	d := &device{kernels: lowerer, stop: make(chan struct{}), Device: &queue.Device{
		Process: p, Context: context, Name: fmt.Sprintf("cuda:%d", info.Ordinal), Synchronous: cfg.Synchronous,
		Environment: fmt.Sprintf("%s (sm_%d, %s), driver %s, cuDNN %s from %s, cuBLASLt %s from %s",
			info.Name, info.Capability, alloc.Size(info.Memory), info.Driver, info.CuDNN, info.CuDNNPath, info.CuBLASLt, info.CuBLASLtPath),
	}}
	if info.Adopted {
		p.Share("the CUDA context is shared with another library")
	}
	d.memory = &memory{Device: d.Device}
	d.allocator = alloc.New(d.memory, cfg.MemoryLimit)
	d.own, err = d.NewQueue(0)
	if err == nil {
		d.planner, err = tune.New(d.Device, d.own, lowerer, d.allocator, cfg)
		if err != nil {
			err = cmp.Or(err, d.own.Close())
		}
	}
	if err != nil {
		if e := errs.As(err); e != nil && e.Fault == nil {
			e.Environment = d.Environment
		}
		return nil, cmp.Or(err, d.release())
	}
	d.watching.Go(func() {
		if d.watch() {
			cfg.Logger.Error("GPU fault", "error", d.Err())
		}
	})
	return d, nil
}

// watch polls until the device closes, and reports whether it ended on a fault.
func (d *device) watch() bool {
	ticker := time.NewTicker(watchEvery)
	defer ticker.Stop()
	for d.Err() == nil {
		select {
		case <-d.stop:
			return d.Err() != nil
		case <-d.Faulted():
		case <-ticker.C:
			_ = cmp.Or(d.Probe(), d.memory.freeDeferred()) // a fault is in Err, and anything else fails a caller's own call
		}
	}
	return true
}

func (d *device) Info() backend.Info {
	info := d.Context.Info()
	return backend.Info{Name: d.Name, Model: info.Name, Environment: d.Environment, Context: info.Context,
		BeforeAmpere: cmp.Or(info.Imitates, info.Capability) < 80, NotHopper: cmp.Or(info.Imitates, info.Capability) != 90}
}

func (d *device) Allocator() *alloc.Allocator { return d.allocator }
func (d *device) Plans() []errs.Plan          { return d.planner.Plans() }
func (d *device) Probe() error                { return d.Device.Probe(d.own, &healthCheck) }

func (d *device) WaitTuned(ctx context.Context) error { return d.planner.WaitTuned(ctx) }

func (d *device) Stats() backend.Stats {
	stats := d.planner.Stats()
	if d.Err() != nil {
		stats.Faults = 1
	}
	return stats
}

func (d *device) NewStream(adopt uintptr) (backend.Stream, error) {
	q, err := d.NewQueue(driver.Stream(adopt))
	if err != nil {
		return nil, err
	}
	return &stream{q, d}, nil
}

func (d *device) Inspect(address uintptr, bytes int64) error {
	a, err := d.Context.Inspect(address)
	switch own := d.Context.Info(); {
	case err != nil:
		return d.Notice(err, nil)
	case !a.Device:
		return errs.New(errs.ErrPlacement, "address %#x is not GPU memory: it is on the host, or has been freed; copy host data with tensor.FromSlice", address)
	case a.Ordinal != own.Ordinal:
		return errs.New(errs.ErrPlacement, "address %#x is on cuda:%d, but the stream is on %s: open that device", address, a.Ordinal, d.Name)
	case a.Context != 0 && a.Context != own.Context:
		return errs.New(errs.ErrPlacement, "address %#x belongs to CUDA context %#x, and %s works in another context, %#x: open the device with cudnn.AdoptContext",
			address, a.Context, d.Name, own.Context)
	case bytes > a.Size-int64(address-a.Start):
		return errs.New(errs.ErrShape, "the tensor needs %d bytes, and the allocation has %d from address %#x on", bytes, a.Size-int64(address-a.Start), address)
	}
	return nil
}

func (d *device) Close() error {
	close(d.stop)
	d.watching.Wait()
	return cmp.Or(d.Probe(), d.Notice(d.planner.Close(), nil), d.Notice(d.release(), nil))
}

// release frees what the driver holds. After a fault it frees nothing: every call would fail, and some crash.
func (d *device) release() error {
	if err := d.Err(); err != nil {
		_ = d.allocator.Close() // only to mark it closed
		return err
	}
	err := cmp.Or(d.allocator.Close(), d.memory.freeDeferred(), d.Exclusive(d.kernels.Close), d.Device.Close(), d.Context.Close())
	if err != nil && errs.As(err) == nil {
		return errs.New(errs.ErrNotSupported, "%w", err)
	}
	return err
}
