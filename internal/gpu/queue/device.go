package queue

import (
	"cmp"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
)

// Device makes the queues of one context.
type Device struct {
	*Process
	Context     driver.Context
	Name        string
	Environment string
	Synchronous bool

	pause atomic.Pointer[pause]

	mu    sync.Mutex
	seats []*seat
	idle  []*seat
}

// seat is the driver objects behind a queue. Freeing some of them would synchronize the context,
// so a closed queue leaves its seat to the next.
type seat struct {
	own     driver.Stream
	handle  driver.Handle
	event   driver.Event
	flag    uintptr
	pinned  []byte
	page    *page
	address uintptr // of page, for the GPU
	staging [2]buffer
}

// page is the host memory that a stream reads and writes.
type page struct {
	bad      op.BadData
	finished atomic.Uint32 // the number of the last operation, which wraps
	replay   atomic.Uint32 // within a graph with markers, the running operation, from 1
	released atomic.Uint32 // the host sets it when timed runs are all queued
}

func (d *Device) takeSeat() (*seat, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if n := len(d.idle); n > 0 {
		s := d.idle[n-1]
		d.idle = d.idle[:n-1]
		return s, nil
	}
	s := new(seat)
	d.seats = append(d.seats, s) // Close frees even a part of one
	return s, d.Notice(d.Exclusive(func() (err error) {
		s.own, err = d.Context.CreateStream()
		if err != nil {
			return err
		}
		s.handle, err = d.Context.CreateHandle(s.own)
		if err != nil {
			return err
		}
		s.event, err = d.Context.CreateEvent(false)
		if err != nil {
			return err
		}
		s.flag, err = d.Context.Alloc(4)
		if err != nil {
			return err
		}
		s.pinned, s.address, err = d.Context.AllocHost(int(unsafe.Sizeof(page{})))
		if err != nil {
			return err
		}
		s.page = (*page)(unsafe.Pointer(&s.pinned[0]))
		return nil
	}), nil)
}

func (d *Device) leaveSeat(s *seat) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.idle = append(d.idle, s)
}

// NewQueue returns a queue on a stream of its own, or on the caller's if adopt is not zero.
func (d *Device) NewQueue(adopt driver.Stream) (*Queue, error) { return d.newQueue(adopt, nil) }

func (d *Device) newQueue(adopt driver.Stream, twin *Queue) (*Queue, error) {
	if err := d.Err(); err != nil {
		return nil, err
	}
	if adopt != 0 {
		context, err := d.Context.StreamContext(adopt)
		if err != nil {
			return nil, d.Notice(err, nil)
		}
		if want := d.Context.Info().Context; context != want {
			return nil, errs.New(errs.ErrPlacement, "stream %#x belongs to CUDA context %#x, and %s works in another context, %#x: open the device with cudnn.AdoptContext",
				adopt, context, d.Name, want)
		}
		d.Share("a stream is shared with another library")
	}
	s, err := d.takeSeat()
	if err != nil {
		return nil, err
	}
	q := &Queue{device: d, seat: s, stream: cmp.Or(adopt, s.own), ordered: map[*Queue]uint64{}}
	s.page.finished.Store(0)
	s.page.replay.Store(0)
	s.staging[0].last, s.staging[1].last = 0, 0
	if err = d.Context.SetStream(s.handle, q.stream); err == nil {
		err = q.clearBadData()
	}
	if err != nil {
		d.leaveSeat(s)
		return nil, d.Notice(err, nil)
	}
	d.Process.mu.Lock()
	defer d.Process.mu.Unlock()
	if twin != nil {
		q.id = twin.id
	} else {
		q.id = d.lastID
		d.lastID++
	}
	d.queues[q] = struct{}{}
	return q, nil
}

// NewTwin returns a queue that reports call by the number of q, so that the callers' streams count from 1.
func (q *Queue) NewTwin() (*Queue, error) { return q.device.newQueue(0, q) }

// NewHandle returns a cuDNN handle on an idle stream, which lasts until the device closes.
func (d *Device) NewHandle() (driver.Handle, error) {
	s, err := d.takeSeat()
	if err != nil {
		return 0, err
	}
	return s.handle, nil
}

// Probe asks the driver, without waiting, whether the GPU has faulted. idle is any queue of ours that no one captures.
func (d *Device) Probe(idle *Queue, by *op.Op) error {
	for _, q := range d.all() {
		if q.device == d && (q == idle || q.Completed() < q.Submitted()) {
			if err := q.poll(by); err != nil {
				return err
			}
		}
	}
	return d.Err()
}

// Close frees every seat. All queues and recordings must be closed.
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.Exclusive(func() (err error) {
		for _, s := range d.seats {
			for _, memory := range [][]byte{s.pinned, s.staging[0].memory, s.staging[1].memory} {
				if memory != nil {
					err = cmp.Or(err, d.Context.FreeHost(memory))
				}
			}
			err = cmp.Or(err, release(s.flag, d.Context.Free), release(s.event, d.Context.DestroyEvent),
				release(s.handle, d.Context.DestroyHandle), release(s.own, d.Context.DestroyStream))
		}
		d.seats, d.idle = nil, nil
		return err
	})
}

// release frees a handle unless it is zero.
func release[T ~uintptr](handle T, free func(T) error) error {
	if handle == 0 {
		return nil
	}
	return free(handle)
}
