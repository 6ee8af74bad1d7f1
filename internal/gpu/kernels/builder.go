package kernels

import (
	"math"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
)

// dim is the size of a grid or a block. Zeros after the first stand for 1.
type dim [3]int

// launch is one run of a kernel.
type launch struct {
	file        string // in the folder cuda, such as "map.cu"
	name        string // such as "safednn_map"
	defines     defines
	grid, block dim
	shared      int // bytes of dynamic shared memory
}

// builder collects the steps of one lowering. It keeps the first error, which finish returns.
type builder struct {
	*Library
	lowered  Lowered
	launches map[int]launch // by step
	err      error

	narrowLimit int // tests lower it, to reach 64-bit indexing with small operands
}

// newBuilder starts a lowering with the given [Lowered.Name].
func (l *Library) newBuilder(name string) *builder {
	return &builder{Library: l, lowered: Lowered{Name: name}, launches: map[int]launch{}, narrowLimit: narrowLimit}
}

// fail records that the operation cannot be lowered.
func (b *builder) fail(format string, args ...any) {
	if b.err == nil {
		b.err = errs.New(errs.ErrNotSupported, format, args...)
	}
}

// launch adds a kernel, unless its grid is empty. The args fill its Params in order: see [builder.words].
// In a graph it is launched early where the GPU allows, so every kernel calls await_previous before it touches memory.
func (b *builder) launch(k launch, args ...any) {
	if k.grid[0] == 0 {
		return
	}
	step := driver.Step{Kind: driver.StepKernel, Shared: uint32(k.shared), Early: b.info.Capability >= 90, Args: b.words(nil, args)}
	if k.grid[0] > math.MaxInt32 || max(k.grid[1], k.grid[2]) > math.MaxUint16 || len(step.Args) > driver.MaxArgs {
		b.fail("%s with a grid of %v and %d arguments is over CUDA's limits", k.name, k.grid, len(step.Args))
	}
	for i := range 3 {
		step.Grid[i], step.Block[i] = uint32(max(k.grid[i], 1)), uint32(max(k.block[i], 1))
	}
	if !slices.Contains(b.lowered.Kernels, k.name) {
		b.lowered.Kernels = append(b.lowered.Kernels, k.name)
	}
	b.launches[len(b.lowered.Steps)] = k
	b.lowered.Steps = append(b.lowered.Steps, step)
}

// words appends one 64-bit word for each driver.Arg, op.Slot (the operand's address), int, uint64, bool and
// float64, and one for each element of a slice of those or of a [3]int.
func (b *builder) words(words []driver.Arg, args []any) []driver.Arg {
	for _, arg := range args {
		switch v := arg.(type) {
		case driver.Arg:
			words = append(words, v)
		case op.Slot:
			words = append(words, operand(v))
		case int:
			words = append(words, constant(v))
		case uint64:
			words = append(words, driver.Arg{Add: v})
		case bool:
			words = append(words, constant(bit(v)))
		case float64:
			words = append(words, driver.Arg{Add: math.Float64bits(v)})
		case []driver.Arg:
			words = append(words, v...)
		case []int:
			for _, n := range v {
				words = append(words, constant(n))
			}
		case [3]int:
			words = b.words(words, []any{v[:]})
		case []any:
			words = b.words(words, v)
		default:
			b.fail("a %T is no kernel argument", arg)
		}
	}
	return words
}

// set adds a step that gives every byte of a region of device memory one value.
func (b *builder) set(address driver.Arg, value byte, bytes int) {
	if bytes > 0 {
		args := []driver.Arg{address, constant(int(value)), constant(bytes)}
		b.lowered.Steps = append(b.lowered.Steps, driver.Step{Kind: driver.StepSet, Args: args})
	}
}

// reserve returns the address of a new region of the workspace, aligned to 256 bytes, with undefined contents.
func (b *builder) reserve(bytes int) driver.Arg {
	start := b.lowered.Workspace
	b.lowered.Workspace += int64(ceilDiv(bytes, 256) * 256)
	return driver.Arg{Slot: SlotWorkspace, Add: uint64(start)}
}

// finish compiles the kernels, all at once.
func (b *builder) finish() (Lowered, error) {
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
	return b.lowered, nil
}

// operand is the address of an operand, which is null if it is absent.
func operand(s op.Slot) driver.Arg { return driver.Arg{Slot: SlotOperands + int(s)} }

// scalar is one of S0 to S5, as a double.
func scalar(i int) driver.Arg { return driver.Arg{Slot: SlotScalars + i} }

// seed is op.Args.Seed.
func seed() driver.Arg { return driver.Arg{Slot: SlotSeed} }

func constant(n int) driver.Arg { return driver.Arg{Add: uint64(n)} }

// offset returns an address moved by some bytes.
func offset(address driver.Arg, bytes int) driver.Arg {
	address.Add += uint64(bytes)
	return address
}

// reporter is the three words of a Reporter.
func reporter() []driver.Arg {
	return []driver.Arg{{Slot: SlotFlag}, {Slot: SlotReport}, {Slot: SlotTag}}
}

func ceilDiv(n, d int) int { return (n + d - 1) / d }

func bit(on bool) int {
	if on {
		return 1
	}
	return 0
}
