package model

import (
	"sync"

	"github.com/safednn/safednn/cudnn"
)

// Derived is tensors that are computed from parameters.
type Derived interface {
	// Refresh computes them again if the parameters have changed, in place where it can.
	Refresh(q cudnn.Queue) error
	// Release frees them until the next Refresh.
	Release()
}

// Cache is a field in which a layer keeps [Derived] values, for the walk to find.
type Cache struct{ sync.Map }

func (m *Model) derived(yield func(Derived) bool) {
	for _, cache := range m.caches {
		for _, value := range cache.Range {
			if d, ok := value.(Derived); ok && !yield(d) {
				return
			}
		}
	}
}

// Refresh brings all that is derived from the parameters up to date. Call it after loading them, for the sake of
// captured graphs, which cannot notice the change.
func (m *Model) Refresh(q cudnn.Queue) error {
	for d := range m.derived {
		if err := d.Refresh(q); err != nil {
			return err
		}
	}
	return nil
}

// Release frees all that is derived from the parameters.
func (m *Model) Release() {
	for d := range m.derived {
		d.Release()
	}
}
