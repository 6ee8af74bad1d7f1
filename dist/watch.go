package dist

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/link"
)

// Tests shorten these.
var (
	watchEvery = 20 * time.Millisecond
	// disagreementGrace lets the other ranks receive this one's note, and so report the same, before it aborts.
	disagreementGrace = 500 * time.Millisecond
	// exitGrace lets the last data of a rank that has ended arrive.
	exitGrace = 2 * time.Second
	// abortLimit bounds Close. NCCL's abort stops the work at once, but may not return while graphs exist.
	abortLimit = time.Second
)

// watcher follows a group's collectives on its board, and ends the job if one cannot finish.
type watcher struct {
	group     *Group
	board     link.Board
	processes atomic.Pointer[[][]int64] // of each rank, once they have joined
	causes    chan error                // from other goroutines
	stop      chan struct{}
	stopped   chan struct{}

	// Other goroutines read these once stopped is closed.
	failure error
	aborted <-chan struct{}

	exited string // the ranks on this machine that were first seen to have ended
}

func newWatcher(g *Group) *watcher {
	w := &watcher{group: g, board: g.link.Board(), causes: make(chan error), stop: make(chan struct{}), stopped: make(chan struct{})}
	go func() {
		defer close(w.stopped)
		switch e, failed := w.watch(); {
		case e != nil:
			w.failure, w.aborted = e, g.link.Abort(e)
		case failed:
			w.failure, w.aborted = g.device.Health(), g.link.Abort(nil)
		}
	}()
	return w
}

// watch returns when the group closes or the job fails. With no error, the failure is the device's own.
func (w *watcher) watch() (_ *errs.Error, failed bool) {
	ticker := time.NewTicker(watchEvery)
	defer ticker.Stop()
	var last uint64
	var since time.Time
	for {
		select {
		case <-w.group.device.Faulted():
			return nil, true
		case <-w.stop:
			select {
			case <-w.group.device.Faulted():
				return nil, true
			default:
				return nil, false
			}
		case cause := <-w.causes:
			return w.explain("failed", cause), true
		case <-ticker.C:
		}
		running := w.board.Running()
		if running != last {
			last, since = running, time.Now()
		} else if running != 0 {
			if e := w.checkProgress(time.Since(since)); e != nil {
				return e, true
			}
		}
	}
}

// checkProgress returns an error if the running collective will not finish.
func (w *watcher) checkProgress(waited time.Duration) *errs.Error {
	if w.board[link.Refused].Load() != 0 {
		time.Sleep(disagreementGrace)
		return w.explain("was refused", nil)
	}
	if err := w.group.link.Err(); err != nil {
		return w.explain("failed", err)
	}
	if limit := time.Duration(w.group.timeout.Load()); waited > limit {
		return w.explain(fmt.Sprintf("has not finished in %v, the group's timeout", limit), nil)
	}
	if w.exited == "" && waited > exitGrace/10 {
		w.exited, _ = w.localTrouble()
	}
	if w.exited != "" && waited > exitGrace {
		return w.explain("cannot finish", nil)
	}
	return nil
}

// ncclsCUDAFailure is how NCCL says that one of its calls to CUDA failed. On a full GPU the reason can be "invalid argument".
const ncclsCUDAFailure = "unhandled cuda error"

// explain returns the error that ends the job: a disagreement if the board shows one, this rank's own failure, or else a lost rank.
func (w *watcher) explain(what string, cause error) *errs.Error {
	g := w.group
	own := w.board.Note(g.rank)
	var silent []string
	for rank := range g.size {
		switch note := w.board.Note(rank); {
		case note[link.Number] != own[link.Number]:
			silent = append(silent, strconv.Itoa(rank))
		case note[link.Signature] != own[link.Signature]:
			return w.complete(own, errs.New(ErrMismatch, "the ranks disagree on collective %d: rank %d has %v, but rank %d has %v: "+
				"every rank must queue the same ones, in the same order", own[link.Number], g.rank, own, rank, note))
		}
	}
	if cause != nil && strings.Contains(cause.Error(), ncclsCUDAFailure) {
		return w.complete(own, errs.New(ErrRankLost, "rank %d failed on its own GPU: %w. Check that it has memory free for NCCL, and start "+
			"the job again from its checkpoint; NCCL_DEBUG=WARN shows more", g.rank, cause))
	}
	subject := fmt.Sprintf("%v, collective %d of rank %d,", own, own[link.Number], g.rank)
	if w.board.Running() == 0 {
		subject, silent = fmt.Sprintf("rank %d", g.rank), nil
	}
	message := fmt.Sprintf("%s %s: %s; start the job again from its checkpoint", subject, what, w.describeLostRank(silent))
	if cause != nil {
		return w.complete(own, errs.New(ErrRankLost, "%s (%w)", message, cause))
	}
	return w.complete(own, errs.New(ErrRankLost, "%s", message))
}

func (w *watcher) complete(own link.Note, e *errs.Error) *errs.Error {
	e.Op, e.Environment = "job", w.group.device.Info().Environment
	if text := own.String(); strings.Contains(text, " at ") {
		e.Site = text[strings.LastIndex(text, " at ")+len(" at "):]
	}
	return e
}

// describeLostRank says what is known of the lost rank. Notes travel through other ranks, so a silent one may only be waiting too.
func (w *watcher) describeLostRank(silent []string) string {
	exited, stopped := w.localTrouble()
	switch known := cmp.Or(stopped, w.exited, exited); {
	case known != "":
		return known
	case len(silent) == 1:
		return "rank " + silent[0] + " has not reached it"
	case len(silent) > 1:
		const shown = 16
		if len(silent) > shown {
			silent = append(silent[:shown], "...")
		}
		return "at least one of the ranks " + strings.Join(silent, ", ") + " has not reached it"
	case w.group.size == 2:
		return w.group.others() + " has stalled or ended"
	}
	return "another rank has stalled or ended"
}

// fail ends the job, unless it has ended, and returns its error.
func (w *watcher) fail(cause error) error {
	select {
	case w.causes <- cause:
	case <-w.stopped:
	}
	<-w.stopped
	return cmp.Or(w.failure, cause)
}

// close ends the watch and the link, and returns the job's failure if there was one.
func (w *watcher) close() error {
	close(w.stop)
	<-w.stopped
	if w.aborted == nil {
		return w.group.link.Close()
	}
	select {
	case <-w.aborted:
	case <-time.After(abortLimit):
	}
	return w.failure
}
