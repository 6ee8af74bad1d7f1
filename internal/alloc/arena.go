package alloc

import (
	"cmp"
	"slices"

	"github.com/safednn/safednn/internal/errs"
)

const (
	granule    = 512     // every block's alignment, and the unit of its size
	smallBlock = 1 << 20 // blocks up to this share segments, apart from the large ones that they would pin
	page       = 2 << 20 // the unit of a segment's size
)

// Role says what an arena is for.
type Role uint8

// The roles.
const (
	ForStream  Role = iota
	ForGraph        // it keeps every segment until it is retired, as a replay writes to freed blocks
	ForScratch      // its blocks are counted apart
)

// Arena is the blocks of one stream or graph.
type Arena struct {
	owner   *Allocator
	clock   Clock
	role    Role
	retired bool
	count   int         // segments
	free    [2][]*Block // small and large, by size and then address
	pending []*Block    // freed, but still in use on another stream
}

// Block is a piece of a segment.
type Block struct {
	Address uintptr

	size       int64
	arena      *Arena
	prev, next *Block // neighbours in the segment
	class      int    // index into Arena.free
	isFree     bool
	last       uint64 // no operation of the arena's stream after this one uses a free block
	waits      []Stamp
}

// NewArena returns an arena whose blocks are used in the order of clock.
func (a *Allocator) NewArena(clock Clock, role Role) *Arena {
	a.mu.Lock()
	defer a.mu.Unlock()
	arena := &Arena{owner: a, clock: clock, role: role}
	a.arenas[arena] = struct{}{}
	return arena
}

// Alloc returns a block. If there is no room it releases every cache of the device before giving up.
func (r *Arena) Alloc(bytes int64) (*Block, error) {
	a := r.owner
	size := roundUp(max(bytes, 1), granule)
	class, segment := 0, min(page, roundUp(a.limit/16+1, granule))
	if size > min(smallBlock, segment) {
		class, segment = 1, roundUp(size, segment)
	}
	for trimmed := false; ; trimmed = true {
		if b, err := r.reuse(size, class); b != nil || err != nil {
			return b, err
		}
		address, err := a.grow(segment)
		if err != nil {
			return nil, err
		}
		if address != 0 {
			a.mu.Lock()
			defer a.mu.Unlock()
			r.count++
			return r.cut(&Block{Address: address, size: segment, arena: r, class: class}, size), nil
		}
		if trimmed {
			return nil, a.shortage(bytes)
		}
		if r.role != ForScratch {
			a.lease.RLock() // wait for scratch to come back, and keep it from going out again
			defer a.lease.RUnlock()
		}
		if err := a.Trim(); err != nil {
			return nil, err
		}
		segment = size
	}
}

// Lease calls f, which takes blocks from this scratch arena and frees them. Meanwhile other arenas wait
// where they would run out of memory, so that scratch never costs a caller an error.
func (r *Arena) Lease(f func() error) error {
	r.owner.lease.Lock()
	defer r.owner.lease.Unlock()
	return f()
}

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

func (r *Arena) reuse(size int64, class int) (*Block, error) {
	r.owner.mu.Lock()
	defer r.owner.mu.Unlock()
	if r.owner.closed {
		return nil, errs.New(errs.ErrClosed, "the device is closed")
	}
	r.collect()
	i, _ := slices.BinarySearchFunc(r.free[class], size, func(b *Block, size int64) int { return cmp.Compare(b.size, size) })
	if i == len(r.free[class]) {
		return nil, nil
	}
	b := r.free[class][i]
	r.free[class] = slices.Delete(r.free[class], i, i+1)
	return r.cut(b, size), nil
}

// cut takes the front of b, which is on no list, and frees the rest.
func (r *Arena) cut(b *Block, size int64) *Block {
	a := r.owner
	b.isFree = false
	if rest := b.size - size; rest > 0 && (b.class == 0 || rest > smallBlock) {
		var tail *Block
		if n := len(a.spare); n > 0 {
			tail, a.spare = a.spare[n-1], a.spare[:n-1]
		} else {
			tail = new(Block)
		}
		*tail = Block{Address: b.Address + uintptr(size), size: rest, arena: r, prev: b, next: b.next, class: b.class, last: b.last}
		if b.next != nil {
			b.next.prev = tail
		}
		b.size, b.next = size, tail
		r.insert(tail)
	}
	r.account(b.size)
	return b
}

func (r *Arena) account(bytes int64) {
	s := &r.owner.stats
	s.InUse += bytes
	if r.role == ForScratch {
		s.Scratch += bytes
	}
	s.Peak, s.PeakScratch = max(s.Peak, s.InUse-s.Scratch), max(s.PeakScratch, s.Scratch)
}

// Free gives the block back. It is reused only after the given operations, and all that its own stream has queued.
func (b *Block) Free(uses []Stamp) {
	a := b.arena.owner
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return
	}
	r := b.arena
	r.account(-b.size)
	for _, s := range uses {
		if s.Clock != r.clock && !s.done() {
			b.waits = append(b.waits, s)
		}
	}
	if len(b.waits) > 0 {
		r.pending = append(r.pending, b)
		return
	}
	r.merge(b)
}

// collect frees the pending blocks that other streams have finished with.
func (r *Arena) collect() {
	r.pending = slices.DeleteFunc(r.pending, func(b *Block) bool {
		if b.waits = slices.DeleteFunc(b.waits, Stamp.done); len(b.waits) > 0 {
			return false
		}
		r.merge(b)
		return true
	})
}

// merge joins b with its free neighbours and lists the result.
func (r *Arena) merge(b *Block) {
	if next := b.next; next != nil && next.isFree {
		r.remove(next)
		r.absorb(b, next)
	}
	if prev := b.prev; prev != nil && prev.isFree {
		r.remove(prev)
		r.absorb(prev, b)
		b = prev
	}
	b.last = r.clock.Submitted()
	r.insert(b)
}

func (r *Arena) absorb(b, next *Block) {
	b.size, b.next = b.size+next.size, next.next
	if b.next != nil {
		b.next.prev = b
	}
	*next = Block{}
	r.owner.spare = append(r.owner.spare, next)
}

func (r *Arena) find(b *Block) int {
	i, _ := slices.BinarySearchFunc(r.free[b.class], b, func(x, y *Block) int {
		return cmp.Or(cmp.Compare(x.size, y.size), cmp.Compare(x.Address, y.Address))
	})
	return i
}

func (r *Arena) insert(b *Block) {
	b.isFree = true
	r.free[b.class] = slices.Insert(r.free[b.class], r.find(b), b)
}

func (r *Arena) remove(b *Block) {
	i := r.find(b)
	r.free[b.class] = slices.Delete(r.free[b.class], i, i+1)
}

// takeIdle moves the wholly free segments to idle.
func (r *Arena) takeIdle(idle []*Block) []*Block {
	if r.role == ForGraph && !r.retired {
		return idle
	}
	r.collect()
	for class := range r.free {
		r.free[class] = slices.DeleteFunc(r.free[class], func(b *Block) bool {
			whole := b.prev == nil && b.next == nil
			if whole {
				if r.role == ForGraph {
					b.last = r.clock.Submitted()
				}
				idle = append(idle, b)
				r.count--
			}
			return whole
		})
	}
	if r.retired && r.count == 0 {
		delete(r.owner.arenas, r)
	}
	return idle
}

// Trim is [Allocator.Trim] for this arena alone.
func (r *Arena) Trim() error { return r.owner.trim(r) }

// Retire ends the arena's allocating and releases its unused segments. Blocks in use stay valid. Their segments go
// back when some other arena retires after they are freed, or at the next [Allocator.Trim].
func (r *Arena) Retire() error {
	a := r.owner
	a.mu.Lock()
	r.retired = true
	var retired []*Arena
	for arena := range a.arenas {
		if arena.retired {
			retired = append(retired, arena)
		}
	}
	a.mu.Unlock()
	for _, arena := range retired {
		if err := arena.Trim(); err != nil {
			return err
		}
	}
	return nil
}
