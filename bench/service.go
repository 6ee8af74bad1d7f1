package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/tensor"
)

const (
	longestTuning = 30 * time.Second // for which requests go on until their plans are tuned
	slowRequest   = 20 * time.Millisecond
	clients       = 64
)

// serviceRows are requests to ResNet-50, one at a time, in a new process with empty caches.
func serviceRows(shape func(...int) []int) (rows []row) {
	add := func(name, measure string, requests int, ours string) {
		rows = append(rows, row{
			Name: name, group: "service", Kind: "resnet", DType: "float16", Input: shape(1, 3, 224, 224),
			Service: measure, Requests: requests, ours: []string{ours}, peer: []string{"eager last untuned"},
		})
	}
	add("worst-request", "worst", 2000, "eager last")
	add("worst-request-compiled", "worst", 2000, "compiled eager last")
	add("new-size", "sizes", 100, "eager last")
	add("new-size-compiled", "sizes", 100, "compiled eager last")
	add("past-deadline", "deadlines", 100, "compiled eager last")
	add("2000-sizes", "sizes", 2000, "compiled eager last")
	rows[len(rows)-1].group = "soak"
	return rows
}

// firstPlanRows are layers before they are tuned, beside PyTorch without cudnn.benchmark.
func firstPlanRows(shape func(...int) []int) []row {
	rows := append(layerRows(shape), row{
		Name: "depthwise-3d", Kind: "conv", DType: "float16", Input: shape(8, 64, 16, 56, 56),
		Convs: []convolution{{[]int{64, 1, 3, 3, 3}, 1, 1, 1, 64, false}}, Warmup: 2,
	})
	for i := range rows {
		r := &rows[i]
		r.Name, r.group, r.Window = "first-"+r.Name, "first-plans", 0.02
		r.ours, r.oursAside, r.peer = []string{"graph last untuned"}, last, []string{"graph last untuned"}
	}
	r := &rows[len(rows)-1]
	r.ours, r.oursAside, r.peer = []string{"graph first untuned"}, slices.Concat(r.ours, graphs), []string{"graph first untuned", "graph last untuned"}
	return rows
}

// imageSize returns the shape of the i-th image of a series with no repeats, as the peer does.
func imageSize(base []int, i int) []int {
	side := base[2]
	return []int{base[0], base[1], side*3/4 + i*37%(side+3), side*3/4 + i*101%(side+5)}
}

// service times requests, each with its wait.
type service struct {
	*work
	device  *cudnn.Device
	pool    *cudnn.Pool
	forward func(cudnn.Queue, *tensor.Tensor) *tensor.Tensor
	pixels  *tensor.Tensor // for an image of any size
}

func (s *service) image(shape []int) *tensor.Tensor {
	c, h, w := shape[1], shape[2], shape[3]
	return s.pixels.Strided(shape, []int{c * h * w, 1, w * c, c})
}

// request returns the time of one, in microseconds.
func (s *service) request(ctx context.Context, shape []int) (float64, error) {
	x, start := s.image(shape), time.Now()
	err := s.pool.Do(ctx, func(sc *cudnn.Scope) error { return s.forward(sc, x).Err() })
	return float64(time.Since(start).Microseconds()), err
}

// newService returns one for the work's model, which closes with the work.
func (w *work) newService() (*service, error) {
	dev := w.data.Device()
	pool, err := dev.NewPool(map[bool]int{false: 1, true: 8}[w.Row.Service == "deadlines"])
	if err != nil {
		return nil, err
	}
	w.closers = append(w.closers, pool.Close)
	pixels := w.fill("pixels", tensor.Empty(w.data, w.dtype(), tensor.ChannelsFirst, 8*int(count(w.Row.Input))), -1, 1)
	return &service{work: w, device: dev, pool: pool, forward: w.model, pixels: pixels}, cmp.Or(w.err, w.data.Wait(context.Background()))
}

// serve measures a service's row, after its first request.
func (w *work) serve(r *result) error {
	s, err := w.newService()
	if err != nil {
		return err
	}
	if os.Getenv(profileVariable) == "true" {
		file, err := os.Create(w.Row.Name + ".pprof")
		if err != nil {
			return err
		}
		defer file.Close() //nolint:errcheck // the timing stands without it
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	run := map[string]func(*result) error{"worst": s.worst, "sizes": s.sizes, "deadlines": s.deadlines}[w.Row.Service]
	return run(r)
}

func (s *service) allTuned() bool {
	return !slices.ContainsFunc(s.device.Plans(), func(p cudnn.Plan) bool {
		return !p.Tuned && strings.Contains(p.Operation, "convolution") && strings.Contains(p.Operation, "[1 ")
	})
}

// idleTwin returns the same service on a device of its own, which has tuned its plans with no requests and no cache.
func (s *service) idleTwin() (*service, error) {
	dev, err := cudnn.Open(s.device.String(), cudnn.CacheDir(""))
	if err != nil {
		return nil, err
	}
	s.closers = append(s.closers, dev.Close)
	stream, err := dev.NewStream()
	if err != nil {
		return nil, err
	}
	w := &work{job: s.job, data: stream.Scope(), outputs: map[string]*tensor.Tensor{}}
	s.closers = append(s.closers, w.close)
	step, err := w.build()
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(step(stream), dev.WaitTuned(context.Background())); err != nil {
		return nil, err
	}
	return w.newService()
}

// besideIdleTuning compares the requests with an idle twin's. They take turns, as a host's speed drifts by more than they differ.
func (s *service) besideIdleTuning() (string, error) {
	twin, err := s.idleTwin()
	if err != nil {
		return "", err
	}
	var times [2][]float64
	for i := range 2 * s.Row.Requests {
		micros, err := []*service{s, twin}[i%2].request(context.Background(), s.Row.Input)
		if err != nil {
			return "", err
		}
		times[i%2] = append(times[i%2], micros)
	}
	busy, idle := median(times[0]), median(times[1])
	return fmt.Sprintf("the median is then %.0f us, %.3f times an idle tuning's %.0f", busy, busy/idle, idle), nil
}

// worst repeats one shape until it is tuned, and then for the row's requests.
func (s *service) worst(r *result) error {
	var times []float64
	var settled time.Duration
	start, stalls := time.Now(), new(stallLog)
	for left := s.Row.Requests; left > 0; {
		watch := time.AfterFunc(slowRequest, stalls.note)
		micros, err := s.request(context.Background(), s.Row.Input)
		watch.Stop()
		if err != nil {
			return err
		}
		times = append(times, micros)
		switch {
		case settled > 0:
			left--
		case len(times)%50 == 1 && (s.allTuned() || time.Since(start) > longestTuning):
			settled = time.Since(start)
		}
	}
	tuned, err := s.besideIdleTuning()
	if err != nil {
		return err
	}
	sorted, slow := slices.Sorted(slices.Values(times)), []string{}
	for i, t := range times {
		if t >= sorted[max(len(sorted)-8, 0)] {
			slow = append(slow, fmt.Sprintf("#%d %.1f", i+2, t/1e3))
		}
	}
	over, _ := slices.BinarySearch(sorted, 25e3)
	r.Micros = sorted[len(sorted)-1:]
	r.Notes = fmt.Sprintf("%d requests, %d over 25 ms; median %.0f us, 99%% %.0f; %d plans tuned by %.1f s, and %s\nworst, in ms: %s%s",
		len(times), len(sorted)-over, median(times), sorted[len(sorted)*99/100], s.device.Stats().PlansTuned, settled.Seconds(),
		tuned, strings.Join(slow, ", "), stalls)
	return nil
}

// sizes gives each request an image of a new size.
func (s *service) sizes(r *result) error {
	var held []string
	stalls := new(stallLog)
	for i := range s.Row.Requests {
		watch := time.AfterFunc(5*slowRequest, stalls.note)
		micros, err := s.request(context.Background(), imageSize(s.Row.Input, i))
		watch.Stop()
		if err != nil {
			return err
		}
		r.Micros = append(r.Micros, micros)
		if (i+1)%max(s.Row.Requests/5, 1) == 0 {
			var heap runtime.MemStats
			runtime.ReadMemStats(&heap)
			held = append(held, fmt.Sprintf("%.0f+%.0f (%s)", mebibytes(s.device.Stats().Held), mebibytes(int64(heap.HeapAlloc)), resident()))
		}
	}
	stats := s.device.Stats()
	r.Notes = fmt.Sprintf("%d plans built, %d tuned, %d evicted; MiB on the device, in Go's heap (and resident) after each fifth: %s%s",
		stats.PlansBuilt, stats.PlansTuned, stats.PlansEvicted, strings.Join(held, ", "), stalls)
	return nil
}

// resident returns the process's memory in MiB, which unlike Go's heap includes cuDNN's plans and the loaded kernels.
func resident() string {
	var size, pages int64
	statm, _ := os.ReadFile("/proc/self/statm")
	if _, err := fmt.Sscan(string(statm), &size, &pages); err != nil {
		return "unknown"
	}
	return fmt.Sprintf("%.0f", mebibytes(pages*int64(os.Getpagesize())))
}

// deadlines has many clients send changing shapes with deadlines of 0.5 to 64 ms. The figure is the latest return.
func (s *service) deadlines(r *result) error {
	var all sync.WaitGroup
	late, failures, stalls := make([][]float64, clients), make([]error, clients), new(stallLog)
	for client := range clients {
		all.Go(func() {
			for i := 0; i < s.Row.Requests && failures[client] == nil; i++ {
				limit := 500 * time.Microsecond << ((client + i) % 8)
				ctx, cancel := context.WithTimeout(context.Background(), limit)
				watch := time.AfterFunc(limit+slowRequest, stalls.note)
				micros, err := s.request(ctx, imageSize(s.Row.Input, (client*7+i)%200))
				watch.Stop()
				cancel()
				if errors.Is(err, context.DeadlineExceeded) {
					late[client] = append(late[client], micros-float64(limit.Microseconds()))
				} else {
					failures[client] = err
				}
			}
		})
	}
	all.Wait()
	overruns := append(slices.Concat(late...), 0)
	r.Micros = []float64{slices.Max(overruns)}
	r.Notes = fmt.Sprintf("%d of %d requests passed their deadline, by a median of %.0f us%s", len(overruns)-1, clients*s.Row.Requests, median(overruns), stalls)
	return errors.Join(failures...)
}

// stallLog counts the driver calls that were running during slow requests.
type stallLog struct {
	mu    sync.Mutex
	calls map[string]int
}

var ownFrame = regexp.MustCompile(`(?m)^github.com/safednn/safednn/(?:\w+/)*(\S+)\(`)

func (l *stallLog) note() {
	if os.Getenv(profileVariable) != "true" || !l.mu.TryLock() { // it stops the world
		return
	}
	defer l.mu.Unlock()
	stacks, calls := make([]byte, 1<<20), map[string]int{}
	for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
		var names []string
		for _, frame := range ownFrame.FindAllStringSubmatch(stack, 7) {
			names = append(names, frame[1])
		}
		if len(names) > 0 && strings.Contains(stack, "_Cfunc_") {
			calls[strings.Join(names, " < ")] = 1
		}
	}
	for call, n := range l.calls {
		calls[call] += n
	}
	l.calls = calls
}

func (l *stallLog) String() (text string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	calls := slices.SortedFunc(maps.Keys(l.calls), func(a, b string) int { return cmp.Compare(l.calls[b], l.calls[a]) })
	for _, call := range calls[:min(len(calls), 12)] {
		text += fmt.Sprintf("\nin %d slow requests: %s", l.calls[call], call)
	}
	return text
}
