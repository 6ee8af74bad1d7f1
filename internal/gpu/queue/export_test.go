package queue

const RingSize = ringSize

// Age makes an idle queue look as if it had run n operations.
func (q *Queue) Age(n uint64) {
	q.ring = make([]entry, ringSize)
	q.submitted.Store(n)
	q.queued.Store(n)
	q.page.finished.Store(uint32(n))
}
