package dist

import (
	"context"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/backend"
	"github.com/safednn/safednn/internal/cpu"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/link"
	"github.com/safednn/safednn/internal/op"
)

// network stands in for NCCL and the gate's kernels, between goroutines on CPU devices. As on a GPU, a collective waits
// until every rank has reached it or it is aborted, and an aborted one reports nothing itself.
type network struct {
	mu     sync.Mutex
	links  []*fakeLink
	joined sync.WaitGroup
	rounds map[uint64]*round
}

type round struct {
	payloads map[int]link.Payload
	done     chan struct{}
}

type fakeLink struct {
	refusal error // of every collective
	network *network
	device  *fakeDevice
	rank    int
	board   link.Board
	broken  atomic.Pointer[errs.Error] // what Err returns
	aborted chan struct{}
	closed  atomic.Bool
	log     []string // of its collectives
}

// fakeDevice is a CPU device that can fault.
type fakeDevice struct {
	backend.Device
	fault   atomic.Pointer[errs.Error]
	faulted chan struct{}
}

func (d *fakeDevice) Probe() error             { return d.Err() }
func (d *fakeDevice) Faulted() <-chan struct{} { return d.faulted }

func (d *fakeDevice) Err() error {
	if e := d.fault.Load(); e != nil {
		return e
	}
	return nil
}

func (d *fakeDevice) end(e *errs.Error) {
	if e != nil && d.fault.CompareAndSwap(nil, e) {
		close(d.faulted)
	}
}

func replace[T any](t *testing.T, variable *T, value T) {
	old := *variable
	*variable = value
	t.Cleanup(func() { *variable = old })
}

func newNetwork(t *testing.T, ranks int) *network {
	n := &network{links: make([]*fakeLink, ranks), rounds: map[uint64]*round{}}
	n.joined.Add(ranks)
	replace(t, &meet, func(_ string, join func(link.Connector) error) error { return join(n.connect) })
	replace(t, &watchEvery, time.Millisecond)
	replace(t, &disagreementGrace, 0)
	replace(t, &exitGrace, 20*time.Millisecond)
	replace(t, &abortLimit, 10*time.Millisecond)
	replace(t, &thisProcess, func() []int64 { return []int64{machine: 1, pid: int64(os.Getpid())} })
	return n
}

func (n *network) connect(ctx context.Context, device backend.Device, rank, ranks int) (link.Link, error) {
	l := &fakeLink{network: n, rank: rank, board: make(link.Board, link.BoardWords(ranks)), aborted: make(chan struct{})}
	l.device, _ = device.(*fakeDevice)
	n.links[rank] = l
	n.joined.Done()
	all := make(chan struct{})
	go func() { n.joined.Wait(); close(all) }()
	select {
	case <-all:
		return l, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (l *fakeLink) Board() link.Board { return l.board }
func (l *fakeLink) Close() error      { l.closed.Store(true); return nil }

func (l *fakeLink) Err() error {
	if e := l.broken.Load(); e != nil {
		return e
	}
	return nil
}

// Abort never finishes, like NCCL's while a graph exists.
func (l *fakeLink) Abort(e *errs.Error) <-chan struct{} {
	l.device.end(e)
	close(l.aborted)
	return make(chan struct{})
}

func (l *fakeLink) receive(rank int, note link.Note) {
	for i, word := range slices.Backward(note[:]) {
		l.board.Place(rank)[i].Store(word)
	}
}

func (l *fakeLink) Run(_ uintptr, note *link.Note, p link.Payload) error {
	own := *note
	own[link.Number] = l.board[link.Started].Load() + 1
	l.log = append(l.log, own.String())
	l.receive(l.rank, own)
	l.board[link.Started].Store(own[link.Number])
	if l.refusal != nil { // it has been announced, and so looks as if it waited for the others
		return l.refusal
	}
	defer l.board[link.Finished].Store(own[link.Number])
	select {
	case <-l.arrive(own, p):
	case <-l.aborted:
	}
	return nil
}

// arrive swaps notes with the ranks that are there. The last to arrive moves the data, if all agree.
func (l *fakeLink) arrive(own link.Note, p link.Payload) <-chan struct{} {
	n := l.network
	n.mu.Lock()
	defer n.mu.Unlock()
	r := n.rounds[own[link.Number]]
	if r == nil {
		r = &round{payloads: map[int]link.Payload{}, done: make(chan struct{})}
		n.rounds[own[link.Number]] = r
	}
	agreed := true
	for rank := range r.payloads {
		other := n.links[rank]
		other.receive(l.rank, own)
		l.receive(rank, other.board.Note(rank))
		agreed = agreed && other.board.Note(rank)[link.Signature] == own[link.Signature] && other.device.Err() == nil
	}
	r.payloads[l.rank] = p
	switch {
	case len(r.payloads) < len(n.links):
	case agreed:
		move(r.payloads)
		close(r.done)
	default:
		for _, other := range n.links {
			other.board[link.Refused].Store(1)
		}
	}
	return r.done
}

func move(payloads map[int]link.Payload) {
	first := payloads[0]
	if first.Count == 0 {
		return
	}
	inputs := make([][]byte, len(payloads))
	for rank, p := range payloads {
		inputs[rank] = slices.Clone(cpu.Bytes(p.In, p.Bytes()))
	}
	result := inputs[first.Root]
	switch first.Kind {
	case link.AllGather:
		result = slices.Concat(inputs...)
	case link.AllReduce:
		map[op.DType]func([][]byte, driver.Reduction){op.Float32: reduce[float32], op.Float64: reduce[float64], op.Int64: reduce[int64]}[first.DType](inputs, first.How)
	}
	for _, p := range payloads {
		if p.Kind != link.AllGather {
			p.Out = p.In
		}
		copy(cpu.Bytes(p.Out, len(result)), result)
	}
}

// reduce leaves its result in the first input.
func reduce[T float32 | float64 | int64](inputs [][]byte, how driver.Reduction) {
	values := func(b []byte) []T { return unsafe.Slice((*T)(unsafe.Pointer(&b[0])), len(b)/int(unsafe.Sizeof(T(0)))) }
	result := values(inputs[0])
	for i := range result {
		for _, input := range inputs[1:] {
			switch v := values(input)[i]; how {
			case driver.ReduceMax:
				result[i] = max(result[i], v)
			case driver.ReduceMin:
				result[i] = min(result[i], v)
			default:
				result[i] += v
			}
		}
		if how == driver.ReduceMean {
			result[i] /= T(len(inputs))
		}
	}
}

// member is what a test has of one rank.
type member struct {
	*Group
	s    *cudnn.Stream
	link *fakeLink
}

func openFake(t *testing.T, seed int) *cudnn.Stream {
	dev, err := cudnn.Open("cpu", cudnn.Seed(uint64(seed)))
	require.NoError(t, err)
	t.Cleanup(func() { _ = dev.Close() }) // it returns the job's failure, which the test has looked at
	s, err := dev.NewStream()
	require.NoError(t, err)
	inner := scopeOf(s).Device()
	inner.Backend = &fakeDevice{Device: inner.Backend, faulted: make(chan struct{})}
	return s
}

// fakeJob joins some ranks, whose devices have different seeds.
func fakeJob(t *testing.T, ranks int) []member {
	n, members, devices := newNetwork(t, ranks), make([]member, ranks), make([]*cudnn.Device, ranks)
	for i := range members {
		members[i].s = openFake(t, i)
		devices[i] = members[i].s.Device()
	}
	groups, err := JoinLocal(t.Context(), devices...)
	require.NoError(t, err)
	for i, g := range groups {
		members[i].Group, members[i].link = g, n.links[i]
		require.NoError(t, g.SetTimeout(30*time.Second))
		t.Cleanup(func() { _ = g.Close() })
	}
	return members
}

// each runs f on every rank at once, and returns their errors.
func each(members []member, f func(member) error) []error {
	results := make([]error, len(members))
	var ranks sync.WaitGroup
	for i, m := range members {
		ranks.Go(func() { results[i] = f(m) })
	}
	ranks.Wait()
	return results
}

func all(t *testing.T, members []member, f func(member) error) {
	t.Helper()
	for rank, err := range each(members, f) {
		require.NoError(t, err, "rank %d", rank)
	}
}
