package dist

import (
	"cmp"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/internal/testing/testjob"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// checkCollectives is one rank's part. Odd ranks have another layout.
func checkCollectives(ctx context.Context, t assert.TestingT, s *cudnn.Stream, g *Group, dtypes ...tensor.DType) {
	size := float64(g.Size())
	base := []float64{0, 1, 2, 3, 4, 5, 6, 7}
	plus := func(factor, offset float64) (values []float64) {
		for _, v := range base {
			values = append(values, factor*v+offset)
		}
		return values
	}
	expect := func(want []float64, got *tensor.Tensor, queued error) {
		values, err := tensor.ToSlice[float64](ctx, s, got)
		assert.NoError(t, cmp.Or(queued, err))
		assert.Equal(t, want, values, "%v", got.DType())
	}
	for _, dtype := range dtypes {
		own := func() *tensor.Tensor {
			t := tensor.Cast(s, tensor.FromSlice(s, plus(1, float64(g.Rank())), 1, 2, 2, 2), dtype)
			return tensor.Contiguous(s, t, []tensor.Layout{tensor.ChannelsFirst, tensor.ChannelsLast}[g.Rank()%2])
		}
		for how, want := range [][]float64{Sum: plus(size, size*(size-1)/2), Mean: plus(1, (size-1)/2), Max: plus(1, size-1), Min: base} {
			if x := own(); Reduction(how) != Mean || dtype.IsFloat() {
				expect(want, x, g.AllReduce(s, x, Reduction(how)))
			}
		}
		x := own()
		expect(plus(1, size-1), x, g.Broadcast(s, x, g.Size()-1))
		var want []float64
		for rank := range g.Size() {
			want = append(want, plus(1, float64(rank))...)
		}
		x = g.AllGather(s, own())
		assert.Equal(t, []int{g.Size(), 1, 2, 2, 2}, x.Shape())
		expect(want, x, nil)
	}
	assert.NoError(t, cmp.Or(g.AllReduce(s, tensor.New(s, tensor.Float32, 0), Sum), g.Barrier(s), s.Wait(ctx)))
}

func TestCollectives(t *testing.T) {
	for _, ranks := range []int{1, 3} {
		all(t, fakeJob(t, ranks), func(m member) error {
			checkCollectives(t.Context(), t, m.s, m.Group, tensor.Float32, tensor.Int64)
			return m.Close()
		})
	}
}

func TestOneRankNeedsNoNCCLAndSeveralNeedGPUs(t *testing.T) {
	s := testdev.Open(t, "cpu")
	g, err := Join(t.Context(), s.Device(), Job{Size: 1})
	require.NoError(t, err)
	checkCollectives(t.Context(), t, s, g, tensor.Float16)

	_, err = Join(t.Context(), s.Device(), Job{Rank: 1, Size: 2, Address: "127.0.0.1:1"})
	assert.ErrorIs(t, err, cudnn.ErrPlacement)
	assert.ErrorContains(t, err, "rank 1 is on the cpu device: open a GPU, or run one rank")
	assert.Empty(t, driver.Resident("libnccl.so.2"))
	assert.Empty(t, os.Getenv("NCCL_COMM_ID"))
}

func TestMistakesAreRefusedAndTheJobGoesOn(t *testing.T) {
	members := fakeJob(t, 2)
	g, s, ctx := members[0].Group, members[0].s, t.Context()
	x, integers := tensor.New(s, tensor.Float32, 2), tensor.New(s, tensor.Int64, 2)
	second := func(_ any, err error) error { return err }
	var noGroup *Group
	var noReplica *Replica
	for kind, mistakes := range map[error][]error{
		cudnn.ErrDType:     {g.AllReduce(s, integers, Mean), g.AllReduce(s, tensor.New(s, tensor.Bool, 1), Max)},
		cudnn.ErrPlacement: {g.Barrier(members[1].s), g.Broadcast(s, tensor.New(members[1].s, tensor.Float32), 0)},
		cudnn.ErrArgument: {
			g.AllReduce(s, x, 9), g.AllReduce(s, nil, Sum), g.AllReduce(nil, x, Sum), g.Broadcast(s, x, 2), g.Broadcast(s, x, -1),
			g.AllGather(s, nil).Err(), g.AllGather(nil, x).Err(), g.SetTimeout(0), noGroup.Barrier(s), noGroup.AllGather(s, x).Err(),
			second(Replicate(ctx, s, nil, x)), second(Replicate(ctx, s, g, nil)), second(Replicate(ctx, s, g, nn.ReLULayer())),
			noReplica.Backward(s, nil), noReplica.Check(ctx, s), noReplica.Save(ctx, s, nil, "", nil), second(noReplica.Load(ctx, s, nil, "")),
			second(Join(ctx, nil, Job{Size: 1})), second(Join(ctx, s.Device(), Job{})), second(Join(ctx, s.Device(), Job{Size: 2})), second(JoinLocal(ctx)),
		},
	} {
		for i, err := range mistakes {
			assert.ErrorIs(t, err, kind, i)
		}
	}
	assert.NoError(t, cmp.Or(noGroup.Close(), noReplica.Close()))
	all(t, members, func(m member) error { return cmp.Or(m.Barrier(m.s), m.Close(), m.Close()) })
	assert.True(t, members[0].link.closed.Load())
	assert.ErrorIs(t, g.Barrier(s), cudnn.ErrClosed)
}

// assertEnded checks that a rank's job has failed for good, and lets go.
func assertEnded(t *testing.T, m member, err, kind error, pattern string) {
	t.Helper()
	require.ErrorIs(t, err, kind)
	assert.Regexp(t, pattern, err.Error())
	path := filepath.Join(t.TempDir(), "weights")
	assert.ErrorIs(t, tensor.Save(t.Context(), m.s, path, tensor.File{}), kind)
	assert.NoFileExists(t, path)
	assert.ErrorIs(t, m.Close(), kind)
	assert.False(t, m.link.closed.Load())
	select {
	case <-m.link.aborted:
	default:
		t.Error("the communicator was not aborted")
	}
}

func sum(ctx context.Context, m member) error {
	return cmp.Or(m.AllReduce(m.s, tensor.New(m.s, tensor.Float32, 3, 4), Sum), m.s.Wait(ctx))
}

func TestCollectivesThatDifferNameBothRanksAndLines(t *testing.T) {
	const usual, line = `all_reduce \(sum\) of float32 \[3 4\] at group_test.go:\d+`, ` at group_test.go:\d+`
	for odd, queue := range map[string]func(member) error{
		`all_reduce \(sum\) of float32 \[4 3\]`:    func(m member) error { return m.AllReduce(m.s, tensor.New(m.s, tensor.Float32, 4, 3), Sum) },
		`all_reduce \(sum\) of int32 \[3 4\]`:      func(m member) error { return m.AllReduce(m.s, tensor.New(m.s, tensor.Int32, 3, 4), Sum) },
		`all_reduce \(max\) of float32 \[3 4\]`:    func(m member) error { return m.AllReduce(m.s, tensor.New(m.s, tensor.Float32, 3, 4), Max) },
		`broadcast from rank 1 of float32 \[3 4\]`: func(m member) error { return m.Broadcast(m.s, tensor.New(m.s, tensor.Float32, 3, 4), 1) },
		`barrier`: func(m member) error {
			graph, err := m.s.Capture("step", func(sc *cudnn.Scope) error { return m.Barrier(sc) })
			return cmp.Or(err, graph.Launch())
		},
	} {
		members := fakeJob(t, 3)
		failures := each(members, func(m member) error {
			if m.Rank() == 2 {
				return cmp.Or(queue(m), m.s.Wait(t.Context()))
			}
			return sum(t.Context(), m)
		})
		assertEnded(t, members[1], failures[1], ErrMismatch, "collective 2: rank 1 has "+usual+", but rank 2 has "+odd+line)
		assertEnded(t, members[2], failures[2], ErrMismatch, "rank 2 has "+odd+line+", but rank 0 has "+usual)
	}
}

func TestARankThatCannotQueueBlamesNoOther(t *testing.T) {
	m := fakeJob(t, 2)[0]
	m.link.refusal = errs.New(errs.ErrNotSupported, "unhandled cuda error")
	err := cmp.Or(m.Barrier(m.s), m.s.Wait(t.Context()))
	require.ErrorIs(t, err, ErrRankLost)
	assert.Regexp(t, `rank 0 failed on its own GPU: barrier.*could not be queued: unhandled cuda error. Check that it has memory`, err.Error())
	assert.NotContains(t, err.Error(), "rank 1")
}

func TestALostRankEndsTheOthersWaits(t *testing.T) {
	const collective = `all_reduce \(sum\) of float32 \[3 4\] at group_test.go:\d+, collective 2 of rank \d, `
	// standIn makes a child the process of rank 2, and sends it a signal.
	standIn := func(t *testing.T, members []member, signal syscall.Signal) {
		if runtime.GOOS != "linux" {
			t.Skip("processes are watched under /proc")
		}
		child := exec.CommandContext(t.Context(), "sleep", "60")
		require.NoError(t, child.Start())
		t.Cleanup(func() { _, _, _ = child.Process.Signal(testjob.Continue), child.Process.Kill(), child.Wait() })
		require.NoError(t, child.Process.Signal(signal))
		processes := [][]int64{thisProcess(), thisProcess(), {machine: 1, pid: int64(child.Process.Pid)}}
		for _, m := range members {
			m.watcher.processes.Store(&processes)
		}
	}
	for name, c := range map[string]struct {
		lose    func(*testing.T, []member)
		timeout time.Duration
		pattern string
	}{
		"stalled": {func(*testing.T, []member) {}, 300 * time.Millisecond, `has not finished in 300ms, the group's timeout: rank 2 has not reached it`},
		"stopped": {func(t *testing.T, m []member) { standIn(t, m, testjob.Stop) }, 300 * time.Millisecond, `.*: rank 2 \(process \d+\) is stopped`},
		"killed":  {func(t *testing.T, m []member) { standIn(t, m, syscall.SIGKILL) }, time.Hour, `cannot finish: rank 2 \(process \d+\) has ended`},
		"disconnected": {func(_ *testing.T, members []member) {
			for _, m := range members {
				m.link.broken.Store(errs.New(errs.ErrNotSupported, "connection closed by remote peer"))
			}
		}, time.Hour, `failed: .*rank.* 2 has not reached it.*connection closed by remote peer`},
		"faulted": {func(t *testing.T, members []member) {
			members[2].link.device.end(errs.New(errs.ErrFault, "GPU fault"))
			assertEnded(t, members[2], sum(t.Context(), members[2]), cudnn.ErrFault, "GPU fault")
		}, 300 * time.Millisecond, `.*rank 2 has not reached it`},
	} {
		t.Run(name, func(t *testing.T) {
			members := fakeJob(t, 3)
			c.lose(t, members)
			for rank, err := range each(members[:2], func(m member) error { return cmp.Or(m.SetTimeout(c.timeout), sum(t.Context(), m)) }) {
				assertEnded(t, members[rank], err, ErrRankLost, collective+c.pattern)
				assert.Contains(t, errs.As(err).Site, "group_test.go:")
			}
		})
	}
}

func TestARankThatNeverJoins(t *testing.T) {
	n := newNetwork(t, 2)
	defer n.joined.Done()
	s := openFake(t, 0)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := Join(ctx, s.Device(), Job{Size: 2, Address: "127.0.0.1:1"})
	assert.ErrorIs(t, err, ErrRankLost)
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assert.ErrorContains(t, err, `join: rank 0 of 2 did not meet rank 1 at "127.0.0.1:1"`)
	assert.Equal(t, 1, scopeOf(s).Device().Streams())
	assert.NoError(t, s.Device().Close())
}

func TestShardsCoverTheBatch(t *testing.T) {
	for size := 1; size < 6; size++ {
		for batch := 1; batch < 12; batch++ {
			end, weights := 0, 0.0
			for rank := range size {
				s := (&Group{rank: rank, size: size}).Shard(batch)
				assert.Equal(t, end, s.Start)
				assert.InDelta(t, float64(batch)/float64(size), s.End-s.Start, 0.99)
				end, weights = s.End, weights+s.Weight
			}
			assert.Equal(t, batch, end)
			assert.InDelta(t, size, weights, 1e-12)
		}
	}
}

func TestLaunchersVariables(t *testing.T) {
	const pods, slurm = "WORLD_SIZE=4 RANK=3 MASTER_ADDR=head MASTER_PORT=1234", "SLURM_STEP_NUM_TASKS=16 SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_JOB_ID=4321 SLURM_STEP_ID=2"
	for variables, want := range map[string]any{
		"":                               Job{Size: 1},
		"SLURM_NTASKS=8 SLURM_PROCID=0":  Job{Size: 1},
		"WORLD_SIZE=1":                   Job{Size: 1},
		pods:                             Job{3, 4, 0, "head:1234"},
		pods + " NCCL_COMM_ID=other:9":   Job{3, 4, 0, "other:9"},
		pods + " MASTER_ADDR=::1":        Job{3, 4, 0, "[::1]:1234"},
		pods + " " + slurm:               Job{3, 4, 0, "head:1234"},
		slurm + " MASTER_ADDR=head":      Job{9, 16, 1, "head:23212"},
		pods + " RANK=4":                 "there is no rank 4 in a job of 4",
		pods + " RANK=":                  `RANK is ""`,
		pods + " WORLD_SIZE=four":        `WORLD_SIZE is "four"`,
		pods + " MASTER_ADDR=":           "set MASTER_ADDR",
		pods + " MASTER_PORT=70000":      "up to 65535",
		pods + " WORLD_SIZE=99999999999": "must have 1 to 65536",

		pods + " LOCAL_RANK=1 TORCHELASTIC_RUN_ID=none":     Job{3, 4, 1, "head:1235"},
		slurm + " SLURM_STEP_NODELIST=r2gpu[03-06,09],big1": Job{9, 16, 1, "r2gpu03:23212"},
	} {
		t.Run("", func(t *testing.T) {
			cleared := "WORLD_SIZE= LOCAL_RANK= MASTER_ADDR= MASTER_PORT= NCCL_COMM_ID= TORCHELASTIC_RUN_ID= SLURM_STEP_NUM_TASKS="
			for _, setting := range slices.Concat(strings.Fields(cleared), strings.Fields(variables)) {
				name, value, _ := strings.Cut(setting, "=")
				t.Setenv(name, value)
			}
			job, err := FromEnv()
			if phrase, refused := want.(string); refused {
				assert.ErrorContains(t, err, phrase)
				return
			}
			require.NoError(t, err, variables)
			assert.Equal(t, want, job, variables)
		})
	}
}
