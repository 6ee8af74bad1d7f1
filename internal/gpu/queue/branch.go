package queue

import (
	"cmp"
	"slices"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/op"
)

// A weight gradient seldom fills the GPU, and the operations after it do not need it. So in a graph it runs on a
// branch beside them, up to the first one that shares memory with it.

// span is memory that an operation uses.
type span struct {
	start, end uintptr
	written    bool
}

// footprint returns all the memory that an operation uses, or nil if its operands do not tell.
func footprint(o *op.Op, p *Program, workspace uintptr) []span {
	if len(o.List) > 0 {
		return nil
	}
	spans := []span{{workspace, workspace + uintptr(p.Workspace), true}}
	for s := range op.Slots {
		if d := &o.Operands[s]; d.Present() {
			spans = append(spans, span{o.Ptr[s], o.Ptr[s] + uintptr(d.Bytes()), o.Writes(s)})
		}
	}
	return spans
}

func (l *listed) branches() bool { return l.program.Key.Kind == op.ConvWeight }

// follows reports whether l has to wait for an operation on the branch. The branch holds one at a time.
func (l *listed) follows(branch *listed) bool {
	return l.spans == nil || l.branches() || slices.ContainsFunc(l.spans, func(a span) bool {
		return slices.ContainsFunc(branch.spans, func(b span) bool {
			return (a.written || b.written) && max(a.start, b.start) < min(a.end, b.end)
		})
	})
}

// beside returns how many of the operations that come next can run beside l.
func (l *listed) beside(next []listed) (n int) {
	for l.branches() && n < len(next) && !next[n].follows(l) {
		n++
	}
	return n
}

// queueList queues operations on a seat that is being captured. branch is another, if any of them has company.
func (d *Device) queueList(list []listed, main, branch *seat) (err error) {
	run := func(on *seat, part []listed) (err error) {
		for i := 0; i < len(part) && err == nil; i++ {
			err = part[i].program.run(d.Context, &driver.Submission{Stream: on.own, Handle: on.handle, Slots: part[i].slots})
		}
		return err
	}
	order := func(first, then *seat) error {
		if err := d.Context.RecordEvent(first.event, first.own); err != nil {
			return err
		}
		return d.Context.WaitEvent(then.own, first.event)
	}
	for len(list) > 0 && err == nil {
		end := 1 + list[0].beside(list[1:])
		if end == 1 {
			err = run(main, list[:1])
		} else if err = order(main, branch); err == nil {
			if err = run(branch, list[:1]); err == nil {
				err = run(main, list[1:end])
			}
			err = cmp.Or(err, order(branch, main))
		}
		list = list[end:]
	}
	return err
}

// forks reports whether a list needs a branch.
func forks(list []listed) bool {
	for i := range list {
		if list[i].beside(list[i+1:]) > 0 {
			return true
		}
	}
	return false
}
