package cudnn

import (
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/errs"
)

// Graph is a sequence of operations that was recorded once and is replayed with one call, as a CUDA graph.
// It holds every tensor, workspace and plan that it uses until it is closed.
type Graph struct{ core *core.Graph }

// CaptureOption configures [Stream.Capture].
type CaptureOption struct{ apply func(*captureConfig) }

type captureConfig struct{ markers bool }

// Markers makes a fault in a replay name the operation, and not only the graph. Each operation takes a little longer.
func Markers(on bool) CaptureOption {
	return CaptureOption{func(c *captureConfig) { c.markers = on }}
}

// Capture records what f queues on the scope that it is given. Nothing runs until Launch, and no warm-up is needed:
// shapes are tuned as they are met, on other data.
//
// A replay reads and writes the same tensors each time. Make the inputs before the capture and fill them before each
// launch; results that f leaves in the scope last until the graph is closed. Waits, and copies to or from Go memory,
// cannot be captured. The stream itself, and all others, stay usable meanwhile: a call that f makes on s, and not on
// the scope, runs at once and is no part of the graph.
func (s *Stream) Capture(name string, f func(*Scope) error, opts ...CaptureOption) (*Graph, error) {
	if f == nil {
		return nil, errs.New(errs.ErrArgument, "capture %q: the function is nil", name)
	}
	var cfg captureConfig
	for _, o := range opts {
		if o.apply != nil {
			o.apply(&cfg)
		}
	}
	g, err := core.Capture(s, name, cfg.markers, func(sc *core.Scope) error { return f(&Scope{core.HandleOf(sc)}) })
	if err != nil {
		return nil, err
	}
	return &Graph{g}, nil
}

// Launch queues one replay on the stream that captured the graph.
func (g *Graph) Launch() error {
	if g == nil || g.core == nil {
		return errs.New(errs.ErrArgument, "the graph is nil: check the error from Stream.Capture")
	}
	return g.core.Launch()
}

// Close waits for the stream, then frees what the graph holds.
func (g *Graph) Close() error {
	if g == nil || g.core == nil {
		return nil
	}
	return g.core.Close()
}
