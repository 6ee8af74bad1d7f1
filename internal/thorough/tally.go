package thorough

import (
	"errors"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/catalog"
	"github.com/safednn/safednn/internal/replay"
)

// The headings of what a run covers, beside those of [enginesOf].
const (
	ways      = "ways"
	dtypes    = "dtypes"
	layouts   = "layouts"
	operators = "operators"
	allPasses = "passes"
	planning  = "plans"
	kernels   = "our convolution kernels"
)

const (
	forward        = "convolution forward"
	dataGradient   = "convolution data gradient"
	weightGradient = "convolution weight gradient"
)

func isConvolution(p cudnn.Plan) bool { return strings.HasPrefix(p.Operation, "convolution") }

func enginesOf(p cudnn.Plan) string { return "cuDNN's " + replay.Pass(p) }

var familyName = regexp.MustCompile(`^engine \d+|^[\w ]+ kernel`)

// family returns the name of a plan without its knobs, tiles and copies, or "" for one in pieces.
func family(plan string) string { return familyName.FindString(plan) }

// goalsOn lists what the opening of a schedule reaches on a device.
func goalsOn(device string) map[string][]string {
	all := map[string][]string{
		ways: {string(eager), string(captured), string(compiled)}, dtypes: floatTypes, layouts: bothLayouts,
		operators: append([]string{catalog.InferenceProgram.Name, catalog.TrainingProgram.Name, catalog.MobileProgram.Name, catalog.FeedForwardProgram.Name}, essentials...),
	}
	if device == "cpu" { // it has no plans
		return all
	}
	all[allPasses] = []string{forward, dataGradient, weightGradient, "batch norm forward", "batch norm backward"}
	all[planning], all[kernels] = []string{"first", "tuned"}, []string{"direct kernel"}
	for _, l := range layers {
		all[kernels] = append(all[kernels], l.kernels...)
	}
	all[kernels] = slices.DeleteFunc(all[kernels], needsHopper) // another card has missed nothing
	return all
}

// tally is the report so far. Trials add to it as they go, so one that never ends has still had its say.
type tally struct {
	mu      sync.Mutex
	soFar   Report
	covered map[string]map[string]int
	faulted bool
}

func (t *tally) update(f func(*Report)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f(&t.soFar)
}

func (t *tally) agree()         { t.update(func(r *Report) { r.Agreed++ }) }
func (t *tally) find(f Finding) { t.update(func(r *Report) { r.Findings = append(r.Findings, f) }) }

func (t *tally) findings() (n int) {
	t.update(func(r *Report) { n = len(r.Findings) })
	return n
}

// findFault adds the first report of a fault, with the case of each suspect. Every later call only repeats it.
func (t *tally) findFault(f Finding, err error) {
	if e, ok := errors.AsType[*cudnn.Error](err); ok && e.Fault != nil {
		for _, suspect := range e.Fault.Suspects {
			if suspect.Case != "" {
				f.Reproduce = append(f.Reproduce, replay.Command(suspect.Case, e.Fault.Device))
			}
		}
	}
	t.update(func(r *Report) {
		if !t.faulted {
			r.Findings = append(r.Findings, f)
		}
		t.faulted = true
	})
}

func (t *tally) note(f Finding) {
	const mostNotes = 10
	t.update(func(r *Report) {
		if len(r.Notes) < mostNotes {
			r.Notes = append(r.Notes, f)
		} else {
			r.MoreNotes++
		}
	})
}

// skip counts a trial that could not run, and notes the first.
func (t *tally) skip(f Finding) {
	t.update(func(r *Report) {
		if r.Skipped == 0 {
			r.Notes = append(r.Notes, f)
		}
		r.Skipped++
	})
}

func (t *tally) cover(heading, item string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.covered == nil {
		t.covered = map[string]map[string]int{}
	}
	if t.covered[heading] == nil {
		t.covered[heading] = map[string]int{}
	}
	t.covered[heading][item]++
}

func (t *tally) covers(heading, item string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.covered[heading][item] > 0
}

// coverPlans counts plans whose results agreed.
func (t *tally) coverPlans(plans []cudnn.Plan, w way) {
	for _, p := range plans {
		t.cover(allPasses, replay.Pass(p))
		if !isConvolution(p) {
			continue
		}
		t.cover(planning, map[bool]string{false: "first", true: "tuned"}[p.Tuned])
		switch f := family(p.Name); {
		case f == "" || p.Tuned && w != eager: // a graph may have run another plan than the one that is named
		case replay.IsEngine(f):
			t.cover(enginesOf(p), f)
		default:
			t.cover(kernels, f)
		}
	}
}

// report returns a copy, which trials that are still running do not change.
func (t *tally) report(goals map[string][]string) *Report {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.soFar
	r.Findings, r.Notes = append([]Finding{}, r.Findings...), append([]Finding{}, r.Notes...)
	r.Covered, r.Missed = map[string]map[string]int{}, map[string][]string{}
	for heading, items := range t.covered {
		r.Covered[heading] = maps.Clone(items)
	}
	for heading, items := range goals {
		for _, item := range items {
			if t.covered[heading][item] == 0 {
				r.Missed[heading] = append(r.Missed[heading], item)
			}
		}
	}
	return &r
}
