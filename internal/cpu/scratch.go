package cpu

import (
	"runtime"
	"unsafe"

	"github.com/safednn/safednn/internal/alloc"
)

// smallScratch is the most bytes that one take gets from Go's heap, uncounted.
const smallScratch = 256 << 10

// scratch is where an operation gets all temporary memory that grows with its operands, so that the device's limit
// holds for it. With no allocator it is Go's heap.
type scratch struct {
	allocator *alloc.Allocator
	arena     *alloc.Arena
	blocks    []*alloc.Block
	err       error    // of the take that failed
	input     []uint64 // the result of a prologue, which an operation holds only by its address
}

// take returns n zero values, which hold no pointers, until the operation ends. If there is no room it returns false,
// and the operation must return before it has written anything. Only the operation's own goroutine calls it.
func take[T any](s *scratch, n int) (_ []T, ok bool) {
	bytes := int64(n) * int64(unsafe.Sizeof(*new(T)))
	if bytes <= smallScratch || s.allocator == nil {
		return make([]T, n), true
	}
	b, err := s.arena.Alloc(bytes)
	if err != nil {
		s.err = err
		return nil, false
	}
	s.blocks = append(s.blocks, b)
	values := unsafe.Slice((*T)(unsafe.Pointer(&Bytes(b.Address, 1)[0])), n)
	clear(values)
	return values, true
}

// workers returns how many goroutines may each take that many bytes: at least one, and within half of the room.
func (s *scratch) workers(bytes int) int {
	if s.allocator == nil || bytes*runtime.GOMAXPROCS(0) <= smallScratch {
		return runtime.GOMAXPROCS(0)
	}
	room, _ := s.allocator.Room() // the CPU's source never fails
	return max(1, int(room/2)/bytes)
}

// parallelIn is parallel for tasks that need room: each goroutine gets length values of its own.
func parallelIn[T any](s *scratch, length, n, cost int, work func(room []T, lo, hi int)) {
	bytes := max(length*int(unsafe.Sizeof(*new(T))), 1)
	workers := min(s.workers(bytes), workersFor(n, cost))
	rooms, ok := take[T](s, workers*length)
	if !ok {
		return
	}
	share(n, workers, func(worker, lo, hi int) { work(rooms[worker*length:][:length], lo, hi) })
}

// release ends the operation, and returns the error of its scratch.
func (s *scratch) release() error {
	for _, b := range s.blocks {
		b.Free(nil)
	}
	err := s.err
	s.blocks, s.err = s.blocks[:0], nil
	return err
}
