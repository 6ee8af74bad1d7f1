package thorough

import (
	"context"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/replay"
	"github.com/safednn/safednn/internal/testing/fake"
)

// numberOf returns the first trial whose name has a phrase.
func numberOf(seed uint64, phrase string) int {
	s := newSchedule(seed)
	return 1 + slices.IndexFunc(s.opening, func(t task) bool { return strings.Contains(t.name, phrase) })
}

func mustRun(t *testing.T, cfg Config) *Report {
	r, err := Run(t.Context(), cfg)
	require.NoError(t, err)
	return r
}

func TestAWrongEngineIsFoundAndReplayed(t *testing.T) {
	negates := func(o *op.Op) {
		fake.Execute(o)
		eachOutput(o, func(value []byte) { value[len(value)-1] ^= 0x80 })
	}
	g := fake.New(t, fake.Engine{Index: 1, Micros: 5}, fake.Engine{Index: 2, Micros: 9, Run: negates}) // which loses the tuning
	with := func(checker bool) replay.Opener {                                                         // and with time for every engine, however busy the machine is
		return func(name string, opts ...cudnn.Option) (*cudnn.Device, error) {
			return g.OpenPublic(name, append(opts, cudnn.Checker(checker), cudnn.TuningBudget(time.Hour))...)
		}
	}
	cfg := configOf(g, 1)
	cfg.Open, cfg.Only = with(true), numberOf(1, "conv, captured, tuned")
	r := mustRun(t, cfg)
	assert.True(t, r.OK(), r)
	require.NotEmpty(t, r.Notes, r)
	assert.Contains(t, r.Notes[0].Detail, "rejected by the checker")

	cfg.Open = with(false)
	r = mustRun(t, cfg)
	assert.False(t, r.OK())
	require.Len(t, r.Findings, 1, r)
	assert.Contains(t, r.Findings[0].Detail, "is wrong")
	again := mustRun(t, cfg) // tuning counts the host's real time, so another pass may meet the engine first
	require.Len(t, again.Findings, 1, again)
	assert.Equal(t, r.Findings[0].What, again.Findings[0].What)
	assert.Equal(t, r.Findings[0].Reproduce[0], again.Findings[0].Reproduce[0])
	assert.Regexp(t, `(?s)is wrong.*: engine 2 `, again.Findings[0].Detail)

	c, err := replay.Parse(strings.NewReader(regexp.MustCompile(`echo '(.*)' \|`).FindStringSubmatch(r.String())[1]))
	require.NoError(t, err)
	require.Regexp(t, "^engine 2", c.Plan)
	require.NoError(t, replay.WithStream(cudnn.Open, "cpu", nil, func(host *cudnn.Stream) error {
		return replay.WithStream(cfg.Open, "cuda", []cudnn.Option{cudnn.PreferPlan(c.Plan)}, func(s *cudnn.Stream) error {
			differences, err := compareCase(t.Context(), s, host, c, eager)
			assert.True(t, slices.ContainsFunc(differences, func(d replay.Difference) bool { return !d.OK() }))
			return err
		})
	}))
}

func TestAFaultEndsTheRunWithOneFinding(t *testing.T) {
	g := fake.New(t, fake.Engine{Index: 1})
	g.Intercept(func(call string) error {
		if call == "cudnnBackendExecute" {
			return driver.Failure(call, 0, 700, "")
		}
		return nil
	})
	r := mustRun(t, configOf(g, 1))
	assert.Equal(t, "the GPU faulted", r.Ended)
	require.Len(t, r.Findings, 1, r)
	assert.Contains(t, r.Findings[0].Detail, "ILLEGAL_ADDRESS")
	assert.Contains(t, r.String(), "$ safednn doctor -thorough -device cuda:0 -seed 1 -trial ")
	assert.Empty(t, r.Notes)
}

// stuck returns a run whose trials never get their device, and a channel that closes when the first asks for it.
func stuck(t *testing.T) (Config, <-chan struct{}) {
	cfg, asked := configOf(fake.New(t), 1), make(chan struct{})
	open, first, tell := cfg.Open, true, sync.OnceFunc(func() { close(asked) })
	cfg.Grace, cfg.Open = time.Millisecond, func(name string, opts ...cudnn.Option) (*cudnn.Device, error) {
		if first {
			first = false
			return open(name, opts...)
		}
		tell()
		<-t.Context().Done()
		return nil, t.Context().Err()
	}
	return cfg, asked
}

func TestARunEndsThoughItsTrialsDoNot(t *testing.T) {
	temporary := t.TempDir()
	t.Setenv("TMPDIR", temporary)

	cfg, _ := stuck(t)
	cfg.Time = time.Millisecond
	r := mustRun(t, cfg)
	assert.Equal(t, "its time was up", r.Ended)
	assert.Positive(t, r.Unfinished)
	assert.False(t, r.OK())
	assert.Contains(t, r.Missed[kernels], "gemm kernel")

	cfg, _ = stuck(t)
	cfg.Patience = time.Millisecond
	assert.Contains(t, mustRun(t, cfg).String(), "FAILED: one of the trials that were running\n  no trial finished in 1ms")

	cfg, asked := stuck(t)
	ctx, interrupt := context.WithCancel(t.Context())
	go func() {
		<-asked
		interrupt()
	}()
	r, err := Run(ctx, cfg)
	require.NoError(t, err)
	assert.Equal(t, "it was interrupted", r.Ended)
	assert.Empty(t, r.Findings)

	left, err := os.ReadDir(temporary)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestAFullCardIsNoFinding(t *testing.T) {
	g := fake.New(t, fake.Engine{Index: 1})
	g.Identity.Memory = 4 << 20
	cfg := configOf(g, 1)
	cfg.Only = numberOf(1, "batchnorm, eager, tuned")
	r := mustRun(t, cfg)
	assert.Equal(t, 1, r.Skipped, r)
	assert.Empty(t, r.Findings)
}
