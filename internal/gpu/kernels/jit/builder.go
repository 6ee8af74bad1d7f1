package jit

import (
	"cmp"
	"io/fs"
	"maps"
	"math"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
)

// Dim is the size of a grid or a block. Zeros after the first stand for 1.
type Dim [3]int

// Launch is one run of a kernel.
type Launch struct {
	Sources     fs.FS  // the family's folder, whose headers File may include beside those of this package
	File        string // such as "map.cu"; no two families use one name
	Name        string // such as "safednn_map"
	Defines     Defines
	Generated   map[string]string // the texts of further headers, by the names that File includes
	Grid, Block Dim
	Shared      int         // bytes of dynamic shared memory
	Maps        []TensorMap // the kernel's second parameter, if there are any
}

// Builder collects the steps of one lowering. It keeps the first error, which Finish returns.
type Builder struct {
	*Library
	lowered  Lowered
	launches map[int]Launch // by step
	appended []func() error // each releases a lowering that was appended
	err      error

	Wide bool // tests set it, to reach 64-bit indexing with small operands
}

// NewBuilder starts a lowering with the given [Lowered.Name].
func (l *Library) NewBuilder(name string) *Builder {
	return &Builder{Library: l, lowered: Lowered{Name: name}, launches: map[int]Launch{}}
}

// Fail records that the operation cannot be lowered.
func (b *Builder) Fail(format string, args ...any) {
	if b.err == nil {
		b.err = errs.New(errs.ErrNotSupported, format, args...)
	}
}

// Launch adds a kernel, unless its grid is empty. The params are its one argument, a struct.
// In a graph it is launched early where the GPU allows, so every kernel calls await_previous before it touches memory.
func (b *Builder) Launch(k Launch, params Fields) {
	if k.Grid[0] == 0 {
		return
	}
	args, sound := appendArgs(nil, params)
	if !sound || b.Inspect != nil {
		words, err := params.Words()
		if err == nil {
			err = b.Inspect(k, words)
		}
		if err != nil {
			b.Fail("the arguments of %s: %w", k.Name, err)
		}
	}
	step := driver.Step{Kind: driver.StepKernel, Shared: uint32(k.Shared), Early: b.Info.Capability >= 90, Args: args}
	for _, m := range k.Maps {
		step.Args, step.Maps = append(step.Args, m.Address), append(step.Maps, m.TensorMap)
	}
	k.Defines = maps.Clone(k.Defines) // the caller may go on to change them
	b.checkLimits(k, len(step.Args))
	for i := range 3 {
		step.Grid[i], step.Block[i] = uint32(max(k.Grid[i], 1)), uint32(max(k.Block[i], 1))
	}
	if !slices.Contains(b.lowered.Kernels, k.Name) {
		b.lowered.Kernels = append(b.lowered.Kernels, k.Name)
	}
	b.launches[len(b.lowered.Steps)] = k
	b.lowered.Steps = append(b.lowered.Steps, step)
}

// checkLimits refuses a launch that the driver would, or that the imitated GPU's driver would.
func (b *Builder) checkLimits(k Launch, arguments int) {
	const mostThreads, deepestBlock = 1024, 64
	switch threads := max(k.Block[0], 1) * max(k.Block[1], 1) * max(k.Block[2], 1); {
	case k.Grid[0] > math.MaxInt32 || max(k.Grid[1], k.Grid[2]) > math.MaxUint16 || arguments > driver.MaxArgs:
		b.Fail("%s with a grid of %v and %d arguments is over CUDA's limits", k.Name, k.Grid, arguments)
	case threads > mostThreads || k.Block[2] > deepestBlock:
		b.Fail("%s with a block of %v is over CUDA's limits", k.Name, k.Block)
	case k.Shared > b.Info.SharedMemory:
		b.Fail("%s needs %d bytes of shared memory, and sm_%d has %d", k.Name, k.Shared, b.Info.Capability, b.Info.SharedMemory)
	}
}

// Set adds a step that gives every byte of a region of device memory one value.
func (b *Builder) Set(address driver.Arg, value byte, bytes int) {
	if bytes > 0 {
		args := []driver.Arg{address, Constant(int(value)), Constant(bytes)}
		b.lowered.Steps = append(b.lowered.Steps, driver.Step{Kind: driver.StepSet, Args: args})
	}
}

// Reserve returns the address of a new region of the workspace, aligned to 256 bytes, with undefined contents.
func (b *Builder) Reserve(bytes int) driver.Arg {
	start := b.lowered.Workspace
	b.lowered.Workspace += int64(CeilDiv(bytes, 256) * 256)
	return driver.Arg{Slot: SlotWorkspace, Add: uint64(start)}
}

// Redirect runs lower, and gives the steps that it adds other addresses in place of some operands.
func (b *Builder) Redirect(addresses map[op.Slot]driver.Arg, lower func()) {
	first := len(b.lowered.Steps)
	lower()
	for _, step := range b.lowered.Steps[first:] {
		for i, arg := range step.Args {
			for s, address := range addresses {
				if arg.Slot == Operand(s).Slot {
					step.Args[i] = Offset(address, int(arg.Add))
				}
			}
		}
	}
}

// Append adds the steps of a finished lowering, whose workspace must be the first that was reserved.
// The result of Finish releases it too.
func (b *Builder) Append(l Lowered) {
	for _, step := range l.Steps {
		step.Args = slices.Clone(step.Args)
		b.lowered.Steps = append(b.lowered.Steps, step)
	}
	b.lowered.Kernels, b.appended = append(b.lowered.Kernels, l.Kernels...), append(b.appended, l.Release)
}

// Finish compiles the kernels, all at once.
func (b *Builder) Finish() (Lowered, error) {
	if b.err != nil {
		return Lowered{}, b.err
	}
	var group errgroup.Group
	for i, k := range b.launches {
		group.Go(func() (err error) {
			b.lowered.Steps[i].Function, err = b.function(k)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return Lowered{}, err
	}
	library, launches, appended := b.Library, b.launches, b.appended
	b.lowered.Release = func() (err error) {
		for _, release := range appended {
			err = cmp.Or(err, release())
		}
		for _, k := range launches {
			err = cmp.Or(err, library.release(k))
		}
		return err
	}
	return b.lowered, nil
}
