package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/safednn/safednn/cudnn"
)

// What a worker is told through its environment.
const (
	workerVariable  = "BENCH_WORKER" // makes this program our worker
	deviceVariable  = "BENCH_DEVICE"
	weightsVariable = "BENCH_WEIGHTS" // the file that the startup rows load
	modelsVariable  = "BENCH_MODELS"  // holds each row's Folder
	profileVariable = "BENCH_PROFILE"
)

// job is a row in one variant.
type job struct {
	Row     row    `json:"row"`
	Variant string `json:"variant"`
}

func (j job) String() string       { return j.Row.Name + " " + j.Variant }
func (j job) has(word string) bool { return slices.Contains(strings.Fields(j.Variant), word) }

// result is what a worker reports for a job.
type result struct {
	Error     string               `json:"error,omitempty"`
	Micros    []float64            `json:"micros,omitempty"` // of a step, in each round
	First     int64                `json:"first,omitempty"`  // Unix nanoseconds at which the first step had finished
	Allocated int64                `json:"allocated"`        // peak bytes while timing
	Reserved  int64                `json:"reserved"`
	Samples   map[string][]float32 `json:"samples,omitempty"`
	Rates     rates                `json:"rates,omitempty"`
	Notes     string               `json:"notes,omitempty"` // printed under the result

	GPU     string `json:"gpu"`
	CuDNN   string `json:"cudnn"`
	Torch   string `json:"torch,omitempty"`
	Threads int    `json:"threads,omitempty"` // of the peer, on the CPU
	Folder  string `json:"folder,omitempty"`  // of the peer's cuDNN

	Plan  string       `json:"plan,omitempty"`  // the one that was used last
	Plans []cudnn.Plan `json:"plans,omitempty"` // those that are new

	took time.Duration // with setup and tuning
}

// worker is one side's process, which starts when it is needed. It reads a job from each line of its input, and writes
// the result to descriptor 3.
type worker struct {
	command []string
	env     []string
	scratch string        // an empty folder
	timeout time.Duration // for each job

	cmd     *exec.Cmd // nil while none runs
	kill    context.CancelFunc
	jobs    io.WriteCloser
	results *os.File
}

// run returns a job's result. One that fails, crashes or hangs costs only that, as the next goes to a new process.
// If its row is to run alone, a job has a process to itself.
func (w *worker) run(ctx context.Context, j job) (r result) {
	if j.Row.alone() {
		w.stop()
		defer w.stop()
	}
	started := time.Now()
	if w.cmd == nil {
		if err := w.start(ctx, j); err != nil {
			return result{Error: err.Error()}
		}
	}
	err := cmp.Or(w.results.SetReadDeadline(time.Now().Add(w.timeout)), json.NewEncoder(w.jobs).Encode(j), json.NewDecoder(w.results).Decode(&r))
	switch {
	case os.IsTimeout(err):
		w.kill()
		r = result{Error: fmt.Sprintf("no result within %v (%v)", w.timeout, w.wait())}
	case err != nil:
		r = result{Error: fmt.Sprintf("the process ended; its message is above (%v)", cmp.Or(w.wait(), err))}
	case j.Row.Startup:
		r.Micros = []float64{float64(r.First-started.UnixNano()) / 1e3}
	}
	r.took = time.Since(started)
	return r
}

func (w *worker) start(ctx context.Context, first job) error {
	results, childEnd, err := os.Pipe()
	if err != nil {
		return err
	}
	ctx, kill := context.WithCancel(ctx)
	cmd := exec.CommandContext(ctx, w.command[0], w.command[1:]...)
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = os.Stderr, os.Stderr, []*os.File{childEnd}
	cmd.Env = append(os.Environ(), w.env...)
	if first.Row.alone() { // its caches are empty, but that a cold variant fills them for its warm one
		cache := filepath.Join(w.scratch, strings.NewReplacer(" cold", "", " warm", "", " ", "-").Replace(first.String()))
		cmd.Env = append(cmd.Env, "SAFEDNN_CACHE_DIR="+cache, "CUDA_CACHE_PATH="+cache)
	}
	cancelWithChildren(cmd) // torch.compile has some
	jobs, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err := cmp.Or(err, childEnd.Close()); err != nil {
		kill()
		return errors.Join(err, results.Close())
	}
	w.cmd, w.kill, w.jobs, w.results = cmd, kill, jobs, results
	return nil
}

// wait tells the process that there are no more jobs, and gives it ten seconds to end.
func (w *worker) wait() error {
	cmd := w.cmd
	w.cmd = nil
	defer w.kill()
	defer time.AfterFunc(10*time.Second, w.kill).Stop()
	return cmp.Or(w.jobs.Close(), cmd.Wait(), w.results.Close())
}

func (w *worker) stop() {
	if w.cmd != nil {
		_ = w.wait() // its results are in, and it prints its own error
	}
}
