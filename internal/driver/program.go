package driver

// Arg is one 64-bit argument of a step: the call's value in Slot, plus Add.
// Slot 0 always holds zero, so an Arg with only Add is a constant.
type Arg struct {
	Slot int
	Add  uint64
}

// StepKind is what a step does.
type StepKind uint8

// The kinds of step, and their arguments.
const (
	// StepKernel launches Function. Its parameter is a struct of the arguments, at most MaxArgs 64-bit words.
	// With Maps it has a second one, an array of those, and the last arguments are their tensors' addresses.
	StepKernel StepKind = iota
	// StepEngine executes the cuDNN plan Engine. The first argument is the workspace, and pairs of a tensor's ID
	// and its address follow.
	StepEngine
	// StepCopy copies between device or pinned memory: destination, source, bytes.
	StepCopy
	// StepSet sets bytes of device memory: destination, value, bytes.
	StepSet
	// StepGraph launches the instantiated graph that is its argument.
	StepGraph
)

// MaxArgs is the most arguments of one step.
const MaxArgs = 512

// Step is one piece of work on a stream.
type Step struct {
	Kind        StepKind
	Function    Function
	Grid, Block [3]uint32
	Shared      uint32 // bytes of dynamic shared memory
	Early       bool   // in a graph, the kernel may start before the one before it has ended, and waits for that itself; from sm_90
	Engine      Descriptor
	Args        []Arg
	Maps        []TensorMap // at most four
}

// Program is the steps of one operation, which [Context.Run] queues in a single cgo call. It is immutable.
type Program struct {
	steps []Step
	words []uint64 // the steps, encoded for the interpreter in C
}

// NewProgram encodes steps. It needs no driver.
func NewProgram(steps ...Step) *Program {
	p := &Program{steps: steps}
	for _, s := range steps {
		early := uint64(0)
		if s.Early {
			early = 1
		}
		p.words = append(p.words, uint64(s.Kind), uint64(s.Function)|uint64(s.Engine),
			uint64(s.Grid[0]), uint64(s.Grid[1]), uint64(s.Grid[2]),
			uint64(s.Block[0]), uint64(s.Block[1]), uint64(s.Block[2]), uint64(s.Shared), early, uint64(len(s.Args)), uint64(len(s.Maps)))
		for _, a := range s.Args {
			p.words = append(p.words, uint64(a.Slot), a.Add)
		}
		for _, m := range s.Maps {
			p.words = m.appendTo(p.words)
		}
	}
	return p
}

// Steps returns what the program was made from.
func (p *Program) Steps() []Step { return p.steps }

// Submission is one call of [Context.Run]. Callers keep one per stream and reuse it.
type Submission struct {
	Stream  Stream
	Handle  Handle   // bound to Stream; needed only by engine steps
	Program *Program // nil to write only the marker
	Slots   []uint64
	// Marker, unless zero, is the device address to which the stream writes Value after the steps.
	// It is written even if a step is refused.
	Marker uintptr
	Value  uint32
	// Captured says that Stream is being captured, and holds no work but ours and cuDNN's so far. Only then are kernels
	// launched early: on a live stream the one before can be anybody's, and may trap.
	Captured bool
}
