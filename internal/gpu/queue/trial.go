package queue

import (
	"cmp"
	"unsafe"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/op"
)

// Released returns the device address of a uint32 that is zero until [Queue.Repeat] has queued all its runs.
func (q *Queue) Released() uintptr { return q.address + unsafe.Offsetof(q.page.released) }

// Repeat queues an operation several times, as one entry, after the program first and between two events.
func (q *Queue) Repeat(o *op.Op, p *Program, workspace uintptr, times int, first *driver.Program, start, end driver.Event) error {
	q.slots = q.bind(q.slots, o, workspace)
	q.page.released.Store(0)
	defer q.page.released.Store(1)
	return q.marked(o, p, func() error {
		c, s := q.device.Context, driver.Submission{Stream: q.stream, Handle: q.handle, Slots: q.slots, Program: first}
		err := cmp.Or(c.Run(&s), c.RecordEvent(start, q.stream))
		for i := 0; i < times && err == nil; i++ {
			err = p.run(c, &s)
		}
		return cmp.Or(err, c.RecordEvent(end, q.stream))
	})
}

// Replay is Repeat with all the runs in one graph, which has finished when it returns. The gaps between the steps of a
// program differ there. Where the planner may not capture, the runs go to the stream.
func (q *Queue) Replay(o *op.Op, p *Program, workspace uintptr, times int, first *driver.Program, start, end driver.Event) error {
	if !q.device.mayCapture() {
		return q.Repeat(o, p, workspace, times, first, start, end)
	}
	c := q.device.Context
	graph, err := q.captureRuns(o, p, workspace, times)
	if err != nil {
		return err
	}
	executable, err := c.Instantiate(graph)
	if err = cmp.Or(err, c.DestroyGraph(graph)); err == nil {
		launch := driver.Step{Kind: driver.StepGraph, Args: []driver.Arg{{Add: uint64(executable)}}}
		replay := &Program{Key: p.Key, Name: p.Name, Kernels: p.Kernels, Suspected: p.Suspected, Code: driver.NewProgram(launch)}
		// A first launch also uploads the graph.
		err = cmp.Or(q.Run(o, replay, 0), q.Repeat(o, replay, 0, 1, first, start, end), q.Drain(o))
	}
	return cmp.Or(err, release(executable, c.DestroyExecutable))
}

// KernelNames returns the kernels that a program launches, or none where the planner may not capture.
func (q *Queue) KernelNames(o *op.Op, p *Program, workspace uintptr) ([]string, error) {
	if !q.device.mayCapture() {
		return nil, nil
	}
	graph, err := q.captureRuns(o, p, workspace, 1)
	if err != nil {
		return nil, err
	}
	names, err := q.device.Context.KernelNames(graph)
	return names, cmp.Or(err, q.device.Context.DestroyGraph(graph))
}

// mayCapture reports whether a capture that the caller has not asked for is harmless. In a process that shares CUDA,
// another library's synchronizing the context would fail while it is open.
func (d *Device) mayCapture() bool {
	d.Process.mu.Lock()
	defer d.Process.mu.Unlock()
	return d.shared == ""
}

func (q *Queue) captureRuns(o *op.Op, p *Program, workspace uintptr, times int) (driver.Graph, error) {
	s := driver.Submission{Stream: q.stream, Handle: q.handle, Slots: q.bind(nil, o, workspace), Captured: true}
	q.use.Lock() // nobody may query a stream that is being captured
	defer q.use.Unlock()
	return q.device.capture(q.stream, func() (err error) {
		for i := 0; i < times && err == nil; i++ {
			err = p.run(q.device.Context, &s)
		}
		return err
	})
}
