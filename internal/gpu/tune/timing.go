package tune

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/plan"
	"github.com/safednn/safednn/internal/gpu/queue"
	"github.com/safednn/safednn/internal/op"
)

var (
	errOutOfTime = errors.New("the tuning budget ran out before it")
	errOutranked = errors.New("cuDNN ranks it below an engine that was far too slow")
)

// timed is a plan with its microseconds for one call.
type timed struct {
	*plan.Plan
	position
	gpu, host float64 // on a stream
	replayed  float64 // in a graph
}

// eager is the cost of a call among others: the slower of the GPU and the host, and a little of the other.
func (t *timed) eager() float64 { return max(t.gpu, t.host) + min(t.gpu, t.host)/8 }

// replay is the cost in a graph. Near ties go to cuDNN, whose engines lose less speed when a busy GPU lowers its clock.
func (t *timed) replay() float64 {
	const margin = 1.03
	if t.Recipe.Kernel != "" {
		return margin * t.replayed
	}
	return t.replayed
}

// fastestRun returns the least time on the GPU, or infinity.
func fastestRun(results []*timed) float64 {
	best := math.Inf(1)
	for _, t := range results {
		best = min(best, t.gpu)
	}
	return best
}

// timeEach times plans briefly, within the budget, and adds them to the results.
// A run cannot be interrupted, and the engines at the end of a ranking can be very slow on a large shape,
// so past its promising ones a ranking is abandoned at the first that is hopeless.
func (s *search) timeEach(built, results []*timed) []*timed {
	s.deadline = time.Now().Add(s.budget())
	abandoned := map[int]int{} // the rank at which each ranking was left
	for _, t := range built {
		hopeless := 4*fastestRun(results) + 1000
		var err error
		switch {
		case abandoned[t.ranking] > 0 && t.rank > abandoned[t.ranking]:
			err = errOutranked
		case s.stopped() || len(results) >= minTimed && time.Now().After(s.deadline):
			err = errOutOfTime
		default:
			err = s.timeBriefly(t, hopeless)
		}
		if err != nil {
			s.drop(t.Name, t.Workspace, err)
			continue
		}
		results = append(results, t)
		if t.gpu > hopeless && t.rank >= promising-1 {
			abandoned[t.ranking] = t.rank
		}
	}
	return results
}

// timeBriefly times single runs of a plan.
func (s *search) timeBriefly(t *timed, hopeless float64) (err error) {
	// The first run loads the kernels, while the GPU waits for the host. It counts only if another would cost too much.
	s.pauser.Resume()
	t.gpu, t.host, err = s.timeAmidCallers(t.Plan, 1, s.queue.Repeat)
	t.gpu -= t.host
	if err == nil && t.gpu < hopeless+10_000 {
		t.gpu, t.host, err = s.time(t.Plan, 1, s.queue.Repeat)
		// A short one runs again, and then until the host has once kept ahead: its pauses count as the GPU's time.
		const tries = 3
		for try := 0; try < tries && err == nil && t.gpu-t.host < min(hopeless, 2000) && (try == 0 || t.host > float64(headStart(t.Plan, 1))); try++ {
			err = s.timeAgain(t, 1)
		}
	}
	t.replayed = t.gpu
	return err
}

// timeAgain times a plan on the stream again, and keeps its best times.
func (s *search) timeAgain(t *timed, runs int) error {
	gpu, host, err := s.time(t.Plan, runs, s.queue.Repeat)
	if err == nil {
		t.gpu, t.host = min(t.gpu, gpu), min(t.host, host)
	}
	return err
}

// timeFinalists times the plans that are close to the best in several rounds, as calls and in graphs.
func (s *search) timeFinalists(results []*timed) {
	const mostFinalists, rounds = 6, 3
	runs := min(max(int(400/(fastestRun(results)+1)), 1), 16)
	var finalists []*timed
	for _, cost := range []func(*timed) float64{(*timed).eager, (*timed).replay} {
		slices.SortStableFunc(results, func(a, b *timed) int { return cmp.Compare(cost(a), cost(b)) })
		for _, t := range results[:min(len(results), mostFinalists)] {
			if cost(t) < 1.25*cost(results[0])+3 && !slices.Contains(finalists, t) {
				finalists = append(finalists, t)
			}
		}
	}
	for round := 0; round < rounds && (round == 0 || time.Now().Before(s.deadline)); round++ {
		for _, t := range finalists {
			if s.timeAgain(t, runs) != nil {
				continue // the checker finds out whether it can be used
			}
			if replayed, _, err := s.time(t.Plan, runs, s.queue.Replay); err == nil && (round == 0 || replayed < t.replayed) {
				t.replayed = replayed
			}
		}
	}
}

// repeater is a way of queueing timed runs.
type repeater func(o *op.Op, p *queue.Program, workspace uintptr, times int, first *driver.Program, start, end driver.Event) error

// headStart is the most microseconds for which the stream is held up while runs are queued, so that the GPU's time leaves out
// the host's. A thread that has just woken takes 100 to 250 for its first call.
func headStart(p *plan.Plan, runs int) int { return min(300+30*runs*len(p.Code.Steps()), 2000) }

// time runs a plan on the trial's operands, while the device's callers pause. The wait for that is outside the budget.
func (s *search) time(p *plan.Plan, runs int, repeat repeater) (gpu, host float64, err error) {
	if asked := time.Now(); !s.stopped() {
		s.pauser.Pause()
		s.deadline = s.deadline.Add(time.Since(asked))
	}
	return s.timeAmidCallers(p, runs, repeat)
}

func (s *search) timeAmidCallers(p *plan.Plan, runs int, repeat repeater) (gpu, host float64, err error) {
	if s.stopped() {
		return 0, 0, s.fault
	}
	delay, err := s.builder.Kernels.Delay(s.queue.Released(), headStart(p, runs))
	if err != nil {
		return 0, 0, err
	}
	err = s.withWorkspace(p, func(workspace uintptr) error {
		begun := time.Now()
		if err := repeat(&s.call, &p.Program, workspace, runs, driver.NewProgram(delay), s.events[0], s.events[1]); err != nil {
			return err
		}
		host = float64(time.Since(begun).Microseconds())
		if err := s.queue.Drain(&s.call); err != nil {
			return err
		}
		gpu, err = s.device.Context.Elapsed(s.events[0], s.events[1])
		return err
	})
	return gpu / float64(runs), host / float64(runs), err
}
