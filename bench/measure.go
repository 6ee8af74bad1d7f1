package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"math"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/tensor"
)

const samples = 500 // values that are compared, of each output

var cudnnVersion = regexp.MustCompile(`cuDNN (\d+\.\d+\.\d+)`)

// serveJobs is our worker process, the twin of peer.py. The device has its default guards and tuning.
func serveJobs() (err error) {
	type settings struct {
		tuning cudnn.TuningMode
		tf32   bool
	}
	devices, level := map[settings]*cudnn.Device{}, new(slog.LevelVar)
	level.Set(slog.LevelWarn)
	warnings := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level}))
	jobs, results, reported := json.NewDecoder(os.Stdin), json.NewEncoder(os.NewFile(3, "results")), map[string]bool{}
	for jobs.More() {
		var j job
		if err := jobs.Decode(&j); err != nil {
			return err
		}
		if os.Getenv(profileVariable) == "true" && j.Row.Startup { // which shows where the time goes
			level.Set(slog.LevelDebug)
		}
		wanted := settings{cudnn.TuneRecurring, !j.has(exact)}
		if j.has("untuned") || j.has(exact) {
			wanted.tuning = cudnn.HeuristicsOnly
		}
		if devices[wanted] == nil {
			devices[wanted], err = cudnn.Open(os.Getenv(deviceVariable), cudnn.Logger(warnings), cudnn.Tuning(wanted.tuning), cudnn.TF32(wanted.tf32))
			if err != nil {
				return err
			}
		}
		dev := devices[wanted]
		r, err := measure(dev, j)
		if err != nil {
			return err
		}
		if version := cudnnVersion.FindStringSubmatch(dev.Info().Environment); version != nil {
			r.GPU, r.CuDNN = dev.Info().Model, version[1]
		}
		for _, plan := range dev.Plans() {
			r.Plan = plan.Name
			if !reported[fmt.Sprint(plan)] {
				reported[fmt.Sprint(plan)], r.Plans = true, append(r.Plans, plan)
			}
		}
		if err := results.Encode(r); err != nil {
			return err
		}
	}
	for _, dev := range devices {
		err = cmp.Or(err, dev.Close())
	}
	return err
}

func measure(dev *cudnn.Device, j job) (r result, err error) {
	s, err := dev.NewStream()
	if err != nil {
		return r, err
	}
	w := &work{job: j, data: s.Scope(), outputs: map[string]*tensor.Tensor{}}
	defer func() { err = cmp.Or(err, w.close(), s.Close(), dev.Trim()) }()
	began := time.Now()
	step, err := w.build()
	if err != nil {
		return r, err
	}
	loaded := time.Now()
	launch, steps, err := launcher(s, w, step)
	if j.Row.Startup && w.has("graph") {
		r.Notes = fmt.Sprintf("loading took %.1f s, and the capture %.1f s", loaded.Sub(began).Seconds(), time.Since(loaded).Seconds())
	}
	if err != nil {
		return r, err
	}
	// seconds returns the time of each of n launches that are queued back to back.
	seconds := func(n int) float64 {
		start := time.Now()
		for i := 0; i < n && err == nil; i++ {
			err = launch()
		}
		err = cmp.Or(err, s.Wait(context.Background()))
		return time.Since(start).Seconds() / float64(n)
	}

	seconds(1)
	if err != nil {
		return r, err
	}
	r.First = time.Now().UnixNano()
	r.Samples, err = sample(s, w.outputs)
	if err == nil && j.Row.Service != "" {
		err = w.serve(&r)
	}
	if err != nil || j.Row.Window == 0 || j.has(exact) {
		return r, err
	}

	if err := dev.WaitTuned(context.Background()); err != nil {
		return r, err
	}
	seconds(1)
	if err == nil && !w.has("graph") && !j.Row.Backward && !w.has("tape") { // the tuned plans are those that are timed, but a step has moved the weights
		r.Samples, err = sample(s, w.outputs)
	}
	seconds(j.Row.Warmup)
	err = cmp.Or(err, dev.Trim())
	dev.ResetPeaks()
	n, each, share := 1, seconds(1), j.Row.Window/float64(j.Row.Rounds)
	for ; err == nil && each*float64(n) < share/4; each = seconds(n) {
		n *= 4
	}
	n = max(2, int(math.Round(share/each)))
	for range j.Row.Settle {
		seconds(n)
	}
	for range j.Row.Rounds {
		r.Micros = append(r.Micros, 1e6*seconds(n)/float64(steps))
	}
	r.Allocated, r.Reserved = dev.Stats().Peak, dev.Stats().PeakHeld
	if err == nil && w.describe != nil {
		err = w.describe(&r)
	}
	return r, err
}

// launcher returns a function that queues the work, and the number of steps in each call of it.
func launcher(s *cudnn.Stream, w *work, step step) (launch func() error, steps int, err error) {
	if !w.has("graph") {
		return func() error { return step(s) }, 1, nil
	}
	g, err := s.Capture(w.Row.Name, func(sc *cudnn.Scope) (err error) {
		for range w.Row.Repeat {
			err = cmp.Or(err, step(sc))
		}
		return err
	}, cudnn.Markers(w.has("markers")))
	w.closers = append(w.closers, g.Close)
	return g.Launch, w.Row.Repeat, err
}

// sample returns evenly spaced values of each tensor, in logical order.
func sample(q cudnn.Queue, outputs map[string]*tensor.Tensor) (map[string][]float32, error) {
	found := map[string][]float32{}
	for name, t := range outputs {
		sc, n := q.Scope(), min(t.Len(), samples)
		picked := tensor.Contiguous(sc, t, tensor.ChannelsFirst).Strided([]int{n}, []int{max(1, (t.Len()-1)/max(1, n-1))})
		values, err := tensor.ToSlice[float32](context.Background(), sc, picked)
		if err = cmp.Or(err, sc.Close()); err != nil {
			return nil, err
		}
		if slices.ContainsFunc(values, func(v float32) bool { return !(math.Abs(float64(v)) <= math.MaxFloat32) }) {
			return nil, fmt.Errorf("output %q is not finite", name)
		}
		found[name] = values
	}
	return found, nil
}
