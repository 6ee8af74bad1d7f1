package compile

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/floor"
	"github.com/safednn/safednn/internal/graph"
	"github.com/safednn/safednn/tensor"
)

// Profile is [Func.Explain] with each node's time and floor, for which the device should be otherwise idle.
//
// Each node is repeated alone, on random data, in memory of its own and on a stream of its own. No tensor of the caller's
// changes: a node that writes to one gets a stand-in. A tensor.Launch and an optimizer's nodes are not run, and have no time.
func (f *Func) Profile(ctx context.Context, q cudnn.Queue, inputs ...*tensor.Tensor) (_ *Report, err error) {
	sc, err := f.check(q, inputs)
	if err != nil {
		return nil, err
	}
	if ctx == nil {
		return nil, refusal(q, f.name, errs.New(errs.ErrArgument, "the context is nil: pass context.Background()"))
	}
	if sc.Device().Config.CheckNumerics {
		return nil, refusal(q, f.name, errs.New(errs.ErrArgument, "a profile would time the scans of cudnn.CheckNumerics, and its random data may fail them: open the device without"))
	}
	v, err := f.variantFor(sc, inputs)
	if err != nil {
		return nil, err
	}
	s, err := f.device.NewStream()
	if err != nil {
		return nil, err
	}
	defer func() { err = cmp.Or(err, s.Close()) }()
	r := v.report()
	if err := f.timeNodes(ctx, s, v, r); err != nil {
		return nil, err
	}
	if err := r.measureFloors(ctx, s); err != nil {
		return nil, err
	}
	return r, nil
}

func (f *Func) timeNodes(ctx context.Context, s *cudnn.Stream, v *variant, r *Report) error {
	memory := tensor.Empty(s, tensor.Uint8, tensor.ChannelsFirst, v.block.Bytes)
	if err := memory.Err(); err != nil {
		return err
	}
	defer memory.Free()
	for position, n := range v.Graph.Nodes {
		if n.Kernel != nil || len(n.Op.List) > 0 { // they hold the addresses of the caller's tensors themselves
			continue
		}
		name := fmt.Sprintf("%s node %d: %s", f.name, position, strings.Join(r.Nodes[position].Calls, " + "))
		seconds, err := f.timeNode(ctx, s, v, memory, position, name)
		if err != nil {
			return err
		}
		r.Nodes[position].Time = duration(seconds)
		r.Time += r.Nodes[position].Time
	}
	return nil
}

func (f *Func) timeNode(ctx context.Context, s *cudnn.Stream, v *variant, memory *tensor.Tensor, position int, name string) (_ float64, err error) {
	n, scratch := v.Graph.Nodes[position], s.Scope()
	defer func() { err = cmp.Or(err, scratch.Close()) }()
	standIns, err := standInsFor(scratch, n)
	if err := cmp.Or(err, v.fillOperands(s, memory, n)); err != nil {
		return 0, err
	}
	if f.config.ranges {
		defer driver.Range(name)()
	}
	return floor.Time(ctx, s, f.name, func(sc *cudnn.Scope) error {
		return v.RunNode(scopeOf(sc), v.block, raw(memory), standIns, position)
	})
}

// standInsFor returns zeroed memory for each value from outside that a node writes to.
func standInsFor(q cudnn.Queue, n *graph.Node) (map[*graph.Value]*core.Tensor, error) {
	standIns := map[*graph.Value]*core.Tensor{}
	for _, u := range n.Uses {
		if u.Access.Writes() && u.Value.Role == graph.Outside {
			t := tensor.New(q, tensor.Uint8, u.Value.Bytes)
			if err := t.Err(); err != nil {
				return nil, err
			}
			standIns[u.Value] = raw(t)
		}
	}
	return standIns, nil
}

// fillOperands gives a node random floats to read, as a GPU multiplies zeros faster. Integers are 0, which is a valid index.
func (v *variant) fillOperands(q cudnn.Queue, memory *tensor.Tensor, n *graph.Node) (err error) {
	for i, u := range n.Uses {
		switch t := (*tensor.Tensor)(v.block.Tensor(raw(memory), u.Value)); {
		case t == nil || !u.Access.Reads():
		case t.DType().IsFloat():
			err = cmp.Or(err, tensor.FillUniform(q, t, -1, 1, uint64(i)))
		default:
			err = cmp.Or(err, tensor.Fill(q, t, 0))
		}
	}
	return err
}

// measureFloors measures the device, and gives a floor to each node that has a time.
func (r *Report) measureFloors(ctx context.Context, s *cudnn.Stream) (err error) {
	r.Bandwidth, err = floor.Bandwidth(ctx, s)
	if err != nil {
		return err
	}
	r.Rates = map[tensor.DType]float64{}
	for i := range r.Nodes {
		n := &r.Nodes[i]
		if n.Time == 0 {
			continue
		}
		if n.FLOPs > 0 && r.Rates[n.DType] == 0 {
			r.Rates[n.DType], err = floor.Rate(ctx, s, n.DType)
			if err != nil {
				return err
			}
		}
		n.Floor = duration(floor.Seconds(float64(n.Bytes), r.Bandwidth, n.FLOPs, r.Rates[n.DType]))
		r.Floor += n.Floor
	}
	return nil
}

func duration(seconds float64) time.Duration { return time.Duration(seconds * float64(time.Second)) }
