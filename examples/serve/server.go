package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"runtime"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sync/semaphore"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/examples/imagenet"
)

type limits struct {
	batch, queue  int
	bytes, pixels int64
	read          time.Duration // for a whole request to arrive
}

var defaultLimits = limits{queue: 512, bytes: 16 << 20, pixels: imagenet.MaxPixels, read: 20 * time.Second}

const (
	stopWithin = 25 * time.Second // less than Kubernetes waits by default
	clientGone = 499              // the customary status for a request that nobody waits for
)

type server struct {
	limits
	dev      *cudnn.Device
	log      *slog.Logger
	metrics  *metrics
	batcher  *batcher
	admitted *semaphore.Weighted
	decoders *semaphore.Weighted // more than there are cores would only hold more pixels in memory
}

func newServer(dev *cudnn.Device, weights string, l limits, log *slog.Logger) (*server, error) {
	if dev.String() == "cpu" {
		l.batch = cmp.Or(l.batch, 1) // a batch gains nothing there
	}
	l.batch = cmp.Or(l.batch, 32)
	s := &server{
		limits: l, dev: dev, log: log, metrics: newMetrics(dev),
		admitted: semaphore.NewWeighted(int64(l.queue)), decoders: semaphore.NewWeighted(int64(runtime.GOMAXPROCS(0))),
	}
	log.Info("capturing graphs; with an empty plan cache this tunes every layer", "weights", weights, "batch", l.batch)
	var err error
	s.batcher, err = newBatcher(dev, weights, l.batch, s.metrics)
	return s, err
}

// serve answers requests until ctx ends, and then finishes those that are in progress.
func (s *server) serve(ctx context.Context, listener net.Listener) error {
	mux := http.NewServeMux()
	mux.Handle("POST /classify", promhttp.InstrumentHandlerInFlight(s.metrics.inProgress,
		promhttp.InstrumentHandlerCounter(s.metrics.requests, handler(s.classify))))
	mux.Handle("GET /healthz", handler(s.health))
	mux.Handle("GET /metrics", promhttp.HandlerFor(s.metrics.registry, promhttp.HandlerOpts{}))
	web := &http.Server{
		Handler: mux, ErrorLog: slog.NewLogLogger(s.log.Handler(), slog.LevelWarn),
		ReadTimeout: s.read, WriteTimeout: 5 * time.Minute, IdleTimeout: 2 * time.Minute,
	}

	working, stopWorking := context.WithCancel(context.WithoutCancel(ctx))
	defer stopWorking()
	go s.batcher.run(working)
	failed := make(chan error, 1)
	go func() { failed <- web.Serve(listener) }()
	s.log.Info("listening", "url", "http://"+listener.Addr().String())
	select {
	case err := <-failed:
		return errors.Join(err, web.Close())
	case <-ctx.Done():
	}

	s.log.Info("finishing the requests in progress")
	deadline, cancel := context.WithTimeout(working, stopWithin)
	defer cancel()
	return cmp.Or(web.Shutdown(deadline), web.Close())
}

// handler answers with a status and a value to send as JSON, which may be an error.
type handler func(http.ResponseWriter, *http.Request) (status int, body any)

func (h handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	status, body := h(w, r)
	if err, ok := body.(error); ok {
		body = map[string]string{"error": err.Error()}
	}
	text, err := json.Marshal(body)
	if err != nil { // damaged weights can give NaN, which JSON lacks
		status, text = http.StatusInternalServerError, []byte(`{"error":"the model's output is not a number"}`)
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	fmt.Fprintf(w, "%s\n", text)
}

// errUnusable is all that clients learn of a fault. The report, with its paths and addresses, is in the log.
var errUnusable = errors.New("the device is unusable until the server restarts; its log says why")

// health asks the driver but waits for no stream, so it answers at once however busy the GPU is.
func (s *server) health(http.ResponseWriter, *http.Request) (int, any) {
	if s.dev.Health() != nil {
		return http.StatusServiceUnavailable, errUnusable
	}
	return http.StatusOK, map[string]string{"status": "ok", "device": s.dev.String()}
}

func (s *server) classify(w http.ResponseWriter, r *http.Request) (int, any) {
	if !s.admitted.TryAcquire(1) {
		w.Header().Set("Retry-After", "1")
		return http.StatusTooManyRequests, fmt.Errorf("%d requests are in progress: try again shortly", s.queue)
	}
	defer s.admitted.Release(1)

	file, err := s.body(w, r)
	switch {
	case errors.As(err, new(*http.MaxBytesError)):
		return http.StatusRequestEntityTooLarge, fmt.Errorf("the body is over the limit of %d bytes", s.bytes)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return http.StatusRequestTimeout, fmt.Errorf("the body did not arrive within %v", s.read)
	case err != nil:
		return http.StatusBadRequest, fmt.Errorf("reading the body: %w", err)
	}

	pixels, err := s.decode(r.Context(), file)
	switch {
	case errors.Is(err, context.Canceled):
		return clientGone, err
	case errors.Is(err, imagenet.ErrTooLarge):
		return http.StatusRequestEntityTooLarge, err
	case err != nil && strings.HasPrefix(r.Header.Get("Content-Type"), "multipart/"):
		return http.StatusBadRequest, fmt.Errorf("%w; the body must be the file itself, as with curl --data-binary @FILE", err)
	case err != nil:
		return http.StatusBadRequest, err
	}

	probabilities, err := s.batcher.classify(r.Context(), pixels)
	switch {
	case errors.Is(err, context.Canceled):
		return clientGone, err
	case err != nil && s.dev.Health() != nil:
		return http.StatusServiceUnavailable, errUnusable
	case err != nil:
		s.log.Error("a batch failed", "error", err)
		return http.StatusInternalServerError, errors.New("the model failed; the server's log says why")
	}
	return http.StatusOK, map[string]any{"predictions": imagenet.Top(probabilities, 5)}
}

func (s *server) body(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	if r.ContentLength > s.bytes {
		return nil, &http.MaxBytesError{Limit: s.bytes}
	}
	defer s.metrics.spent("read", time.Now())
	return io.ReadAll(http.MaxBytesReader(w, r.Body, s.bytes))
}

func (s *server) decode(ctx context.Context, file []byte) ([]byte, error) {
	start := time.Now()
	if err := s.decoders.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.decoders.Release(1)
	s.metrics.spent("wait_decode", start)
	defer s.metrics.spent("decode", time.Now())
	return imagenet.Decode(file, s.pixels)
}
