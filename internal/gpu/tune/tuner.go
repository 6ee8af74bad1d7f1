package tune

import (
	"runtime"
	"slices"

	"github.com/safednn/safednn/internal/op"
)

// mostUnderway is the most shapes whose candidates are being built, or wait to be timed.
const mostUnderway = 8

// tuneAll is the tuner. There is one at most, as searches time the same GPU. It times one shape while the next are built.
func (p *Planner) tuneAll() {
	all := runtime.GOMAXPROCS(0)
	cores, spareCores := make(chan struct{}, all), make(chan struct{}, (all+1)/2) // the rest are the callers'
	built := make(chan *search, mostUnderway)
	for underway := 0; ; {
		jobs, awaited := p.nextJobs(underway)
		underway += len(jobs)
		if underway == 0 {
			return
		}
		for _, j := range jobs {
			s := (&session{Planner: p, workbench: p.timing, job: j, cores: spareCores}).newSearch(&j.call, &j.call.Key, j.conditions)
			if awaited {
				s.cores = cores
			}
			go func() {
				if p.config.Prefer == "" {
					s.buildFirst()
				}
				built <- s
			}()
		}
		select {
		case s := <-built:
			p.conclude(s)
			underway--
		case <-p.arrivals:
		}
	}
}

// conclude times a search's candidates, and finishes its job.
func (p *Planner) conclude(s *search) {
	e, err := s.run()
	p.pauser.Resume()
	s.end()
	if err == nil && e.tuned {
		p.tuned.Add(1)
		if p.usesDisk(s.job) && !s.scratchExhausted && s.spoiled == nil && !s.provisional {
			p.store(&s.call.Key, e)
		}
	}
	p.finish(s.job, e, err)
}

// store saves a tuned entry, and now and then keeps the cache on disk within its limit.
func (p *Planner) store(k *op.Key, e *entry) {
	const pruneEvery = 64
	p.disk.Save(k, e.eager, e.replay)
	if p.stored.Add(1)%pruneEvery == 0 {
		p.disk.Prune()
	}
}

// nextJobs takes the jobs that somebody waits for, as far as there is room. If nothing else is underway it takes the oldest
// other, and with none the tuner ends.
func (p *Planner) nextJobs(underway int) (jobs []*job, awaited bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	// Shapes can recur faster than they are tuned. One that has left the cache no longer needs it.
	p.jobs = slices.DeleteFunc(p.jobs, func(j *job) bool {
		cached, _ := p.cache.Peek(j.hash)
		return j.forTuner && j.waiters == 0 && (cached == nil || cached != j.replaces)
	})
	for _, j := range p.jobs {
		if j.forTuner && j.waiters > 0 && underway+len(jobs) < mostUnderway {
			jobs, j.forTuner = append(jobs, j), false
		}
	}
	if underway+len(jobs) > 0 {
		return jobs, true
	}
	if i := slices.IndexFunc(p.jobs, func(j *job) bool { return j.forTuner }); i >= 0 {
		jobs, p.jobs[i].forTuner = []*job{p.jobs[i]}, false
	}
	p.tunerRuns = jobs != nil
	return jobs, false
}
