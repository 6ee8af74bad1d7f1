package fake

import (
	"cmp"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/safednn/safednn/internal/cpu"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
)

// work is one item of a stream or a graph.
type work struct {
	kernel string
	micros float64
	ready  *bool // if set, the stream waits here until it is true
	run    func()
}

type stream struct {
	context uintptr
	pending []work
	clock   float64 // the microseconds of the work so far
	capture *graph
}

type event struct{ last *moment }

type moment struct {
	reached bool
	at      float64
}

type (
	graph      []work
	executable []work
)

func (m *machine) queue(s *stream, all ...work) {
	if s.capture != nil {
		*s.capture = append(*s.capture, all...)
		return
	}
	s.pending = append(s.pending, all...)
	if !slices.Contains(m.busy, s) {
		m.busy = append(m.busy, s)
	}
	m.advance()
}

// advance runs all the work that is not waiting.
func (m *machine) advance() {
	for m.fault == 0 {
		m.busy = slices.DeleteFunc(m.busy, func(s *stream) bool { return len(s.pending) == 0 })
		i := slices.IndexFunc(m.busy, func(s *stream) bool { return s.pending[0].ready == nil || *s.pending[0].ready })
		if i < 0 {
			return
		}
		s := m.busy[i]
		w := s.pending[0]
		s.pending, s.clock = s.pending[1:], s.clock+w.micros
		if w.run != nil {
			w.run()
		}
	}
}

func (m *machine) launch(s uintptr, w work) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.queue(find[stream](m, s), w)
}

// Stall queues a kernel that runs until release is called, or the test ends.
func (m *machine) Stall(s uintptr) (release func()) {
	done := new(bool)
	m.launch(s, work{ready: done})
	release = func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		*done = true
		m.advance()
	}
	m.t.Cleanup(release)
	return release
}

// Crash queues a kernel that faults.
func (m *machine) Crash(s uintptr, code errs.CUDAError) {
	m.launch(s, work{run: func() { m.fault = code }})
}

// Run queues a program, up to a step that is refused, and then its marker.
func (g *GPU) Run(sub *driver.Submission) (err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	s := find[stream](g.machine, sub.Stream)
	for _, step := range cmp.Or(sub.Program, new(driver.Program)).Steps() {
		if err = g.step(s, sub, step); err != nil {
			break
		}
	}
	if sub.Marker == 0 {
		return err
	}
	refused := g.enter("cuStreamWriteValue32")
	if refused == nil {
		g.queue(s, g.mark(sub.Marker, sub.Value))
	}
	return cmp.Or(err, refused)
}

func (m *machine) mark(address uintptr, value uint32) work {
	return work{run: func() {
		if m.access(address, 4, 4) {
			atomic.StoreUint32(at[uint32](address), value)
		}
	}}
}

func at[T any](address uintptr) *T { return (*T)(unsafe.Pointer(&cpu.Bytes(address, 1)[0])) }

const execute = "cudnnBackendExecute"

var stepCalls = [...]string{
	driver.StepKernel: "cuLaunchKernel", driver.StepEngine: execute, driver.StepCopy: "cuMemcpyAsync",
	driver.StepSet: "cuMemsetD8Async", driver.StepGraph: "cuGraphLaunch",
}

func (g *GPU) step(s *stream, sub *driver.Submission, step driver.Step) error {
	if err := g.enter(stepCalls[step.Kind]); err != nil {
		return err
	}
	args := make([]uintptr, len(step.Args))
	for i, a := range step.Args {
		args[i] = uintptr(a.Add)
		if a.Slot != 0 {
			args[i] += uintptr(sub.Slots[a.Slot])
		}
	}
	switch step.Kind {
	case driver.StepKernel:
		g.queue(s, (*g.kernels[step.Function])(args))
	case driver.StepEngine:
		if find[handle](g.machine, sub.Handle).stream != sub.Stream {
			g.misuse("a plan runs with a handle that is bound to another stream")
		}
		return g.execute(s, step.Engine, args)
	case driver.StepCopy:
		g.queue(s, work{run: func() {
			if n := int(args[2]); g.access(args[0], n, 1) && g.access(args[1], n, 1) {
				copy(cpu.Bytes(args[0], n), cpu.Bytes(args[1], n))
			}
		}})
	case driver.StepSet:
		g.queue(s, work{run: func() { g.set(args[0], byte(args[1]), int(args[2])) }})
	case driver.StepGraph:
		g.queue(s, *find[executable](g.machine, args[0])...)
	}
	return nil
}

// CreateStream returns an idle stream.
func (g *GPU) CreateStream() (driver.Stream, error) {
	return create[driver.Stream](g.machine, "cuStreamCreate", func() any { return &stream{context: g.Identity.Context} })
}

// DestroyStream frees a stream.
func (g *GPU) DestroyStream(s driver.Stream) error {
	return destroy[stream](g.machine, "cuStreamDestroy", s)
}

// StreamContext returns the context that made a stream.
func (g *GPU) StreamContext(s driver.Stream) (context uintptr, err error) {
	err = g.call("cuStreamGetCtx", func() error { context = find[stream](g.machine, s).context; return nil })
	return context, err
}

// outside is the body of a call that a stream cannot take while it is captured.
func (m *machine) outside(call string, h driver.Stream, f func(*stream)) error {
	return m.call(call, func() error {
		s := find[stream](m, h)
		if s.capture != nil {
			m.misuse("%s on a stream that is being captured", call)
		}
		f(s)
		return nil
	})
}

// Query reports whether a stream is idle.
func (g *GPU) Query(h driver.Stream) (idle bool, err error) {
	err = g.outside("cuStreamQuery", h, func(s *stream) { idle = len(s.pending) == 0 })
	return idle, err
}

// CreateEvent returns an event.
func (g *GPU) CreateEvent(bool) (driver.Event, error) {
	return create[driver.Event](g.machine, "cuEventCreate", func() any { return &event{&moment{reached: true}} })
}

// DestroyEvent frees an event.
func (g *GPU) DestroyEvent(e driver.Event) error {
	return destroy[event](g.machine, "cuEventDestroy", e)
}

// RecordEvent makes an event stand for the present end of a stream.
func (g *GPU) RecordEvent(e driver.Event, h driver.Stream) error {
	return g.outside("cuEventRecord", h, func(s *stream) {
		now := new(moment)
		find[event](g.machine, e).last = now
		g.queue(s, work{run: func() { *now = moment{true, s.clock} }})
	})
}

// WaitEvent makes a stream wait for what an event stands for now.
func (g *GPU) WaitEvent(h driver.Stream, e driver.Event) error {
	return g.outside("cuStreamWaitEvent", h, func(s *stream) { g.queue(s, work{ready: &find[event](g.machine, e).last.reached}) })
}

// Elapsed returns the nominal time between two events that have been reached.
func (g *GPU) Elapsed(start, end driver.Event) (micros float64, err error) {
	err = g.call("cuEventElapsedTime", func() error {
		micros = find[event](g.machine, end).last.at - find[event](g.machine, start).last.at
		return nil
	})
	return micros, err
}

// BeginCapture makes a stream keep its work.
func (g *GPU) BeginCapture(h driver.Stream) error {
	return g.outside("cuStreamBeginCapture", h, func(s *stream) { s.capture, g.captures = new(graph), g.captures+1 })
}

// EndCapture ends the capture even if it fails.
func (g *GPU) EndCapture(h driver.Stream) (driver.Graph, error) {
	g.mu.Lock()
	s := find[stream](g.machine, h)
	captured := s.capture
	s.capture, g.captures = nil, g.captures-1
	g.mu.Unlock()
	return create[driver.Graph](g.machine, "cuStreamEndCapture", func() any { return captured })
}

// Branch joins graphs. The work of parts that need not wait for each other takes turns, from the last such part.
func (g *GPU) Branch(parts []driver.Graph, after [][]int) (driver.Graph, error) {
	return create[driver.Graph](g.machine, "cuGraphAddChildGraphNode", func() any {
		left, ended := make([]graph, len(parts)), make([]bool, len(parts))
		for i, part := range parts {
			left[i] = *find[graph](g.machine, part)
		}
		var whole graph
		for slices.Contains(ended, false) {
			for i := range slices.Backward(parts) {
				switch {
				case slices.ContainsFunc(after[i], func(earlier int) bool { return !ended[earlier] }):
				case len(left[i]) == 0:
					ended[i] = true
				default:
					whole, left[i] = append(whole, left[i][0]), left[i][1:]
				}
			}
		}
		return &whole
	})
}

// KernelNames lists the engines and kernels of a graph.
func (g *GPU) KernelNames(h driver.Graph) (names []string, err error) {
	err = g.call("cuGraphGetNodes", func() error {
		for _, w := range *find[graph](g.machine, h) {
			if w.kernel != "" {
				names = append(names, w.kernel)
			}
		}
		return nil
	})
	return names, err
}

// Instantiate makes a graph ready to launch.
func (g *GPU) Instantiate(h driver.Graph) (driver.Executable, error) {
	return create[driver.Executable](g.machine, "cuGraphInstantiate", func() any { return new(executable(*find[graph](g.machine, h))) })
}

// DestroyGraph frees a graph.
func (g *GPU) DestroyGraph(h driver.Graph) error {
	return destroy[graph](g.machine, "cuGraphDestroy", h)
}

// DestroyExecutable frees an instantiated graph.
func (g *GPU) DestroyExecutable(h driver.Executable) error {
	return destroy[executable](g.machine, "cuGraphExecDestroy", h)
}
