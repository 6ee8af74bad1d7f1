package main

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
)

// line is a row of the JSON file.
type line struct {
	Name  string  `json:"name"`
	Ours  float64 `json:"ours_us"`
	Peer  float64 `json:"peer_us"`
	Floor float64 `json:"floor_us"`

	// The least peak of a network's eager variants, and that of our lean one.
	OursMiB float64 `json:"ours_mib,omitempty"`
	LeanMiB float64 `json:"lean_mib,omitempty"`
	PeerMiB float64 `json:"peer_mib,omitempty"`
}

// report holds both sides' results, by job.
type report struct {
	out        io.Writer
	ours, peer map[string]result
	card       result // of the job that measures the rates
	lines      []line
	summaries  []string
	failed     []string  // rows
	models     int       // rows of that group that have run
	ratios     []float64 // of those that are sound
	alone      bool      // PyTorch does not run, so a row may lack its results
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

func mebibytes(bytes int64) float64 { return float64(bytes) / (1 << 20) }

// begin prints what the peer has measured of the device.
func (p *report) begin(card result) {
	p.card = card
	if card.GPU == "" {
		fmt.Fprintf(p.out, "CPU, PyTorch %s, threads %d: %.0f GB/s, %.0f GFLOP/s in float32\n",
			card.Torch, card.Threads, card.Rates["bytes"]/1e9, card.Rates["float32"]/1e9)
		return
	}
	fmt.Fprintf(p.out, "%s, PyTorch %s, cuDNN %s: %.0f GB/s, %.0f TFLOP/s in float16, %.0f in TF32\n",
		card.GPU, card.Torch, card.CuDNN, card.Rates["bytes"]/1e9, card.Rates["float16"]/1e12, card.Rates["float32"]/1e12)
}

// variant prints one result.
func (p *report) variant(side string, j job, r result) {
	figures, took := "", "saved"
	if r.Micros != nil {
		figures = fmt.Sprintf("%10.1f us (%.1f to %.1f)", median(r.Micros), slices.Min(r.Micros), slices.Max(r.Micros))
	}
	if r.Reserved > 0 {
		figures += fmt.Sprintf(", %.0f/%.0f MiB", mebibytes(r.Allocated), mebibytes(r.Reserved))
	} else if r.Allocated > 0 {
		figures += fmt.Sprintf(", %.0f MiB", mebibytes(r.Allocated))
	}
	if r.took > 0 || r.Error != "" {
		took = fmt.Sprintf("%.1f s", r.took.Seconds())
	}
	verdict, _ := p.check(j, r)
	fmt.Fprintf(p.out, "  %s %-56v %s  %s [%s]\n", side, j, figures, verdict, took)
	if r.Notes != "" {
		fmt.Fprintf(p.out, "      %s\n", strings.ReplaceAll(r.Notes, "\n", "\n      "))
	}
}

// best returns the fastest, or the smallest, of the variants whose results are right.
func (p *report) best(r row, variants []string, results map[string]result) (name string, best result) {
	cost := func(of result) float64 {
		if r.memory {
			return float64(of.Allocated)
		}
		return median(of.Micros)
	}
	for _, variant := range variants {
		got, ran := results[job{r, variant}.String()]
		if _, ok := p.check(job{r, variant}, got); ran && ok && (name == "" || cost(got) < cost(best)) {
			name, best = variant, got
		}
	}
	return name, best
}

// leastPeak compares only eager variants, in MiB: a graph's temporaries do not count as allocated, on either side.
func (p *report) leastPeak(r row, variants []string, results map[string]result) float64 {
	r.memory = true
	_, least := p.best(r, without(variants, "graph"), results)
	return mebibytes(least.Allocated)
}

// row concludes a row once all its variants have run.
func (p *report) row(r row) {
	ourName, ours := p.best(r, r.ours, p.ours)
	peerName, peer := p.best(r, r.peer, p.peer)
	var notes []string
	sound := p.alone || ourName != "" && peerName != ""
	for _, variant := range slices.Concat(r.ours, r.oursAside) {
		got, ran := p.ours[job{r, variant}.String()]
		verdict, ok := p.check(job{r, variant}, got)
		switch {
		case ran && !ok:
			sound, notes = false, append(notes, variant+" "+verdict)
		case ran && got.Micros == nil:
			notes = append(notes, variant+" "+verdict)
		case ran && variant != ourName && r.memory:
			notes = append(notes, fmt.Sprintf("%s %.0f, %.0f", variant, mebibytes(got.Allocated), mebibytes(got.Reserved)))
		case ran && variant != ourName:
			notes = append(notes, fmt.Sprintf("%s %.1f", variant, median(got.Micros)))
		}
	}
	for _, variant := range r.peer {
		if name, _ := p.best(r, []string{variant}, p.peer); name == "" && !p.alone {
			notes = append(notes, "without the peer's "+variant)
		}
	}
	if (r.group == "layers" || r.group == "first-plans") && ours.Plan != "" {
		notes = append(notes, ours.Plan)
	}
	notes = append(notes, p.againstTuned(r, ours)...)

	if r.group == "models" {
		p.models++
	}

	text := "no result"
	switch {
	case ourName != "" && peerName == "" && p.alone:
		text = fmt.Sprintf("ours %.1f us, %.0f MiB allocated (%s)", median(ours.Micros), mebibytes(ours.Allocated), ourName)
	case ourName == "" || peerName == "":
	case r.memory:
		text = fmt.Sprintf("ours %.0f MiB allocated, %.0f reserved; peer %.0f, %.0f (%s)",
			mebibytes(ours.Allocated), mebibytes(ours.Reserved), mebibytes(peer.Allocated), mebibytes(peer.Reserved), peerName)
	default:
		l := line{Name: r.Name, Ours: median(ours.Micros), Peer: median(peer.Micros), Floor: p.card.Rates.floor(r)}
		spread := func(of result) float64 {
			return 50 * (slices.Max(of.Micros) - slices.Min(of.Micros)) / median(of.Micros)
		}
		text = fmt.Sprintf("%5.2fx  ours %.1f us ±%.0f%% (%s)  peer %.1f ±%.0f%% (%s)",
			l.Peer/l.Ours, l.Ours, spread(ours), ourName, l.Peer, spread(peer), peerName)
		if !r.alone() && l.Floor > 0 {
			text += fmt.Sprintf("  floor %.1f", l.Floor)
		}
		if r.Network != "" && !r.alone() {
			l.OursMiB, l.PeerMiB = p.leastPeak(r, r.ours, p.ours), p.leastPeak(r, r.peer, p.peer)
			l.LeanMiB = p.leastPeak(r, []string{lean}, p.ours)
		}
		if l.OursMiB > 0 && l.PeerMiB > 0 {
			text += fmt.Sprintf("  peak %.1f MiB, peer %.1f", l.OursMiB, l.PeerMiB)
		}
		if l.LeanMiB > 0 {
			text += fmt.Sprintf(", lean %.1f", l.LeanMiB)
		}
		if r.group == "models" && sound {
			p.ratios = append(p.ratios, l.Peer/l.Ours)
		}
		if !r.alone() && r.group != "first-plans" && sound {
			p.lines = append(p.lines, l)
		}
	}
	if !sound {
		p.failed = append(p.failed, r.Name)
	}
	summary := strings.Join(append([]string{fmt.Sprintf("%-30s %s", r.Name, text)}, notes...), "; ")
	p.summaries = append(p.summaries, summary)
	fmt.Fprintln(p.out, summary)
}

// againstTuned compares an untuned result with the row's tuned one, where it has both.
func (p *report) againstTuned(r row, ours result) []string {
	tunedName, tuned := p.best(r, without(r.oursAside, "untuned", exact), p.ours)
	if r.group != "first-plans" || tunedName == "" || ours.Micros == nil {
		return nil
	}
	return []string{fmt.Sprintf("%.1f times its tuned plan", median(ours.Micros)/median(tuned.Micros))}
}

// conclude prints all the rows again, together.
func (p *report) conclude() error {
	if p.summaries != nil {
		fmt.Fprintf(p.out, "\n%s\n", strings.Join(p.summaries, "\n"))
	}
	if p.ratios != nil {
		logs := 0.0
		for _, ratio := range p.ratios {
			logs += math.Log(ratio)
		}
		fmt.Fprintf(p.out, "%-30s %5.2fx  over %d of the %d rows of the group models that ran\n", "geometric mean", math.Exp(logs/float64(len(p.ratios))), len(p.ratios), p.models)
	}
	if p.failed != nil {
		return fmt.Errorf("no sound result for %s", strings.Join(p.failed, ", "))
	}
	return nil
}
