// Package backend is the interface between package core and the CPU and GPU back ends.
package backend

import (
	"context"
	"log/slog"
	"time"

	"github.com/safednn/safednn/internal/alloc"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
)

// Tuning says when engines are timed.
type Tuning uint8

// The values that package cudnn exports.
const (
	TuneRecurring Tuning = iota
	TuneFirstCall
	HeuristicsOnly
)

// Config is a device's options.
type Config struct {
	Context        uintptr // a CUDA context to adopt
	MemoryLimit    int64   // 0 for none
	WorkspaceLimit int64
	Tuning         Tuning
	TuningBudget   time.Duration
	PlanCacheSize  int
	CacheDir       string // "" for none
	CacheLimit     int64
	Prefer         string // the name of a plan to try before all others, for a replay
	Unchecked      bool
	Synchronous    bool
	CheckNumerics  bool
	Deterministic  bool
	TF32           bool
	Seed           uint64
	Logger         *slog.Logger
}

// Option changes a Config.
type Option func(*Config)

// Defaults returns the options of a device that was given none, before the environment is read.
func Defaults() Config {
	return Config{
		WorkspaceLimit: 4 << 30,
		TuningBudget:   2 * time.Second,
		PlanCacheSize:  4096,
		CacheLimit:     1 << 30,
		TF32:           true,
		Logger:         slog.New(slog.DiscardHandler),
	}
}

// Info identifies a device.
type Info struct {
	Name        string // "cpu" or "cuda:0"
	Model       string
	Environment string // one line for reports
	Context     uintptr
	// BeforeAmpere is set for a GPU that lacks the tensor cores which our kernels use, or imitates one.
	BeforeAmpere bool
	// NotHopper is set for a GPU that is not sm_90, or imitates another.
	NotHopper bool
}

// Stats are a back end's counters.
type Stats struct {
	Plans                                           int
	Built, Tuned, Loaded, Evicted, Rejected, Faults int64
}

// Device is a CPU or a GPU. It is safe for concurrent use.
type Device interface {
	Info() Info
	Allocator() *alloc.Allocator
	// NewStream makes a stream, or with adopt set wraps the caller's.
	NewStream(adopt uintptr) (Stream, error)
	// Inspect checks that foreign memory is this device's, and long enough.
	Inspect(address uintptr, bytes int64) error
	// Share notes that code outside the record can now reach the device's memory.
	Share(what string)
	// Err returns the fault that ended the device, if one is known. Probe also asks the driver.
	Err() error
	Probe() error
	Faulted() <-chan struct{}
	Plans() []errs.Plan
	// WaitTuned tunes every shape that has a plan and may yet be tuned.
	WaitTuned(ctx context.Context) error
	Stats() Stats
	// Close is called after every stream has been closed.
	Close() error
}

// Workspace lends an operation temporary memory, aligned to 256 bytes, until its call returns.
type Workspace interface {
	Take(bytes int64) (uintptr, error)
}

// Raw is what a caller's own kernel is launched with. Both are zero on the CPU.
type Raw struct{ Context, Stream uintptr }

// Runner takes operations, one caller at a time. It keeps no pointer to an Op.
type Runner interface {
	Run(o *op.Op, w Workspace) error
	// External records o, and calls f to queue its work.
	External(o *op.Op, f func(Raw) error) error
}

// Stream runs operations in order. Only its Clock methods and Wait may be called concurrently.
type Stream interface {
	Runner
	alloc.Clock
	// After makes later operations wait for one of another stream.
	After(alloc.Stamp) error
	// Wait returns when operation n has finished. A fault's report names by as the call that noticed.
	Wait(ctx context.Context, n uint64, by *op.Op) error
	// Upload copies to the operand Y, and Download from X. Neither keeps the slice.
	Upload(o *op.Op, src []byte) error
	Download(ctx context.Context, o *op.Op, dst []byte) error
	// TakeBadData returns the standing report, if there is one, and clears it.
	TakeBadData() (op.BadData, error)
	// Prepare starts to plan operations that are about to run, and reports whether to capture them now: as a rule,
	// whether that would wait for no search. They need no addresses.
	Prepare(ctx context.Context, ops []op.Op) bool
	Capture(name string, markers bool) (Graph, error)
	// Close waits for the stream's work.
	Close() error
}

// Graph takes operations without running them, and after Finish replays them on the stream that made it.
type Graph interface {
	Runner
	Finish() error
	Launch(o *op.Op) error
	// Close is called when every launch has finished.
	Close() error
}
