package cudnn

import (
	"cmp"
	"context"
	"sync"

	"github.com/safednn/safednn/internal/errs"
)

// Pool lends streams to goroutines, so that one model serves many at once. They share its weights and its plans.
type Pool struct {
	streams []*Stream
	idle    chan *Stream
	closed  chan struct{}
	once    sync.Once
}

const maxPool = 1024

// NewPool opens a pool of 1 to 1024 streams.
func (d *Device) NewPool(streams int) (*Pool, error) {
	if streams < 1 || streams > maxPool {
		return nil, errs.New(errs.ErrArgument, "a pool of %d streams: it takes 1 to %d", streams, maxPool)
	}
	p := &Pool{idle: make(chan *Stream, streams), closed: make(chan struct{})}
	for range streams {
		s, err := d.NewStream()
		if err != nil {
			return nil, cmp.Or(err, p.Close())
		}
		p.streams = append(p.streams, s)
		p.idle <- s
	}
	return p, nil
}

// Do waits for an idle stream and calls f with a new scope on it. It then waits for f's work, unless ctx has ended,
// and closes the scope. It returns the first error, so that none is left for the stream's next user.
func (p *Pool) Do(ctx context.Context, f func(*Scope) error) (err error) {
	if p == nil || p.idle == nil || ctx == nil || f == nil {
		return errs.New(errs.ErrArgument, "Pool.Do needs a pool from Device.NewPool, a context and a function, and one is nil")
	}
	var s *Stream
	select {
	case s = <-p.idle:
	case <-p.closed:
		return errs.New(errs.ErrClosed, "the pool is closed")
	case <-ctx.Done():
		return errs.New(ctx.Err(), "%w while all %d streams of the pool were busy", context.Cause(ctx), len(p.streams))
	}
	sc := s.Scope()
	defer func() {
		waited := sc.Wait(ctx)
		err = cmp.Or(err, waited, sc.Close())
		if waited == nil || ctx.Err() == nil {
			p.idle <- s
			return
		}
		go func() {
			_ = s.Wait(context.WithoutCancel(ctx)) // bad data in abandoned work concerns nobody
			p.idle <- s
		}()
	}()
	return f(sc)
}

// Close waits for calls of Do in progress, and closes the streams.
func (p *Pool) Close() (err error) {
	if p == nil || p.idle == nil {
		return nil
	}
	p.once.Do(func() {
		close(p.closed)
		for range p.streams {
			err = cmp.Or(err, (<-p.idle).Close())
		}
	})
	return err
}
