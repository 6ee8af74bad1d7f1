package fake

import (
	"math"
	"strings"
	"sync/atomic"

	"github.com/safednn/safednn/internal/cpu"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// directMicros is the time of the module's general convolution, which loses to every engine of a test.
const directMicros = 1e9

// Execute gives the right answer to an operation that reports no bad data.
func Execute(o *op.Op) { cpu.Execute(o, new(op.BadData), 0) }

type module struct{}

// kernel returns the work of one launch.
type kernel func(args []uintptr) work

// lowerer has the real library compile and load its kernels, and then runs Go in their place.
type lowerer struct {
	*kernels.Library
	gpu *GPU
}

func (l lowerer) step(k kernel, args ...driver.Arg) driver.Step {
	l.gpu.mu.Lock()
	defer l.gpu.mu.Unlock()
	l.gpu.kernels = append(l.gpu.kernels, &k)
	return driver.Step{Kind: driver.StepKernel, Function: driver.Function(len(l.gpu.kernels) - 1), Args: args}
}

func (l lowerer) Lower(k *op.Key) (jit.Lowered, error) {
	if k.Kind.IsConv() {
		return l.lower(*k, directMicros)
	}
	return l.lower(*k, 1)
}

func (l lowerer) lower(k op.Key, micros float64) (jit.Lowered, error) {
	lowered, err := l.Library.Lower(&k)
	if err != nil {
		return lowered, err
	}
	every := make([]driver.Arg, jit.SlotItems+k.Items*jit.ItemWords)
	for i := range every {
		every[i].Slot = i
	}
	lowered.Steps = []driver.Step{l.step(func(slots []uintptr) work {
		return work{kernel: strings.Join(lowered.Kernels, "+"), micros: micros, run: func() { l.gpu.runKernel(&k, slots, lowered.Workspace) }}
	}, every...)}
	return lowered, nil
}

func (l lowerer) Specialized(k *op.Key) []jit.Variant {
	if l.gpu.Special == 0 || !k.Kind.IsConv() {
		return nil
	}
	const name = "special kernel"
	return []jit.Variant{{Name: name, Build: func() (jit.Lowered, error) {
		lowered, err := l.lower(*k, l.gpu.Special)
		lowered.Name = name
		return lowered, err
	}}}
}

func (l lowerer) Mark(address uintptr, value uint32) (driver.Step, error) {
	_, err := l.Library.Mark(address, value)
	return l.step(func([]uintptr) work { return l.gpu.mark(address, value) }), err
}

func (l lowerer) Delay(released uintptr, micros int) (driver.Step, error) {
	_, err := l.Library.Delay(released, micros)
	return l.step(func([]uintptr) work { return work{micros: float64(micros)} }), err
}

func (g *GPU) runKernel(k *op.Key, slots []uintptr, workspace int64) {
	o := &op.Op{Key: *k, Args: op.Args{Seed: uint64(slots[jit.SlotSeed])}}
	for s := range op.Slots {
		if k.Operands[s].Present() {
			o.Ptr[s] = slots[jit.SlotOperands+int(s)]
		}
	}
	for i := range o.Scalars {
		o.Scalars[i] = math.Float64frombits(uint64(slots[jit.SlotScalars+i]))
	}
	for w := slots[jit.SlotItems:]; len(w) > 0; w = w[jit.ItemWords:] {
		o.List = append(o.List, op.Item{Value: w[0], Grad: w[1], Master: w[2], First: w[3], Second: w[4], Step: w[5], Len: int(w[6])})
	}
	if !g.admit(o, slots[jit.SlotWorkspace], workspace) {
		return
	}
	if !k.Reports() && k.Items == 0 {
		g.Kernel(o)
		return
	}
	flag, report := at[int32](slots[jit.SlotFlag]), at[op.BadData](slots[jit.SlotReport])
	bad := op.BadData{Tag: int64(*flag)}
	cpu.Execute(o, &bad, int64(slots[jit.SlotTag]))
	if *flag == 0 && bad.Tag != 0 {
		*flag, report.Position, report.Value, report.Limit = 1, bad.Position, bad.Value, bad.Limit
		atomic.StoreInt64(&report.Tag, bad.Tag)
	}
}

// admit overwrites an operation's workspace, and reports whether its operands are as package op promises.
func (m *machine) admit(o *op.Op, workspace uintptr, size int64) bool {
	if size > 0 && workspace%256 != 0 {
		m.misuse("workspace %#x is not aligned", workspace)
	}
	m.set(workspace, poison, int(size))
	for s := range op.Slots {
		d := &o.Operands[s]
		if d.Present() && !m.access(o.Ptr[s], d.Bytes(), d.Align) {
			return false
		}
		if d.Present() && o.Kind.IsConv() && !o.Has(op.Check) && !o.Fits(s, d) {
			m.misuse("the %s of %s is not dense", o.Role(s), o.Summary())
		}
	}
	if e := o.CheckAliasing(); e != nil {
		m.misuse("%v", e)
	}
	return true
}

// Compile returns the name as the code.
func (g *GPU) Compile(name, _ string, _ map[string]string, _ []string) ([]byte, error) {
	return []byte(name), g.call("nvrtcCompileProgram", func() error { return nil })
}

// LoadModule returns a module.
func (g *GPU) LoadModule([]byte) (driver.Module, error) {
	return create[driver.Module](g.machine, "cuModuleLoadData", func() any { return new(module) })
}

// UnloadModule frees a module.
func (g *GPU) UnloadModule(m driver.Module) error {
	return destroy[module](g.machine, "cuModuleUnload", m)
}

// Function returns a kernel that is never launched.
func (g *GPU) Function(m driver.Module, _ string, _ int) (driver.Function, error) {
	return driver.Function(m), g.call("cuModuleGetFunction", func() error { find[module](g.machine, m); return nil })
}
