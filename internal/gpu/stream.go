package gpu

import (
	"github.com/safednn/safednn/internal/backend"
	"github.com/safednn/safednn/internal/gpu/kernels"
	"github.com/safednn/safednn/internal/gpu/queue"
	"github.com/safednn/safednn/internal/op"
)

type stream struct {
	*queue.Queue
	device *device
}

func (s *stream) Run(o *op.Op, w backend.Workspace) error { return s.device.planner.Run(s.Queue, o, w) }

func (s *stream) Capture(name string, markers bool) (backend.Graph, error) {
	var marks kernels.Lowerer
	if markers {
		marks = s.device.kernels
	}
	return &graph{Graph: s.NewGraph(name, marks), stream: s}, nil
}

// graph keeps the plans that it has captured from being freed.
type graph struct {
	*queue.Graph
	stream   *stream
	releases []func()
}

func (g *graph) Run(o *op.Op, w backend.Workspace) error {
	release, err := g.stream.device.planner.Record(g.Graph, g.stream.Queue, o, w)
	if err == nil {
		g.releases = append(g.releases, release)
	}
	return err
}

func (g *graph) Close() error {
	err := g.Graph.Close()
	for _, release := range g.releases {
		release()
	}
	return err
}
