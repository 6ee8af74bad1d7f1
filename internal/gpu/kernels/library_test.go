package kernels

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// countingCompiler is a context whose machine code is just the options and the text.
type countingCompiler struct {
	noGPU
	before   func() error
	compiles atomic.Int32
	unloads  atomic.Int32

	mu      sync.Mutex
	modules [][]byte
}

func (c *countingCompiler) Compile(_, source string, headers map[string]string, options []string) ([]byte, error) {
	c.compiles.Add(1)
	if c.before != nil {
		if err := c.before(); err != nil {
			return nil, err
		}
	}
	return fmt.Append(nil, options, source, headers), nil
}

func (c *countingCompiler) LoadModule(code []byte) (driver.Module, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.modules = append(c.modules, code)
	return driver.Module(len(c.modules)), nil
}

func (c *countingCompiler) UnloadModule(driver.Module) error {
	c.unloads.Add(1)
	return nil
}

func lowerCopy(l *Library, t op.DType, shape ...int) error {
	k := keyOf(op.Map, op.Identity, 0, operands{op.Out: nchw(t, shape...), op.A: nchw(t, shape...)})
	_, err := l.Lower(&k)
	return err
}

func TestKernelsCompileOnceAndInParallel(t *testing.T) {
	var started sync.WaitGroup
	started.Add(len(floatList))
	ctx := &countingCompiler{before: func() error {
		started.Done()
		started.Wait() // for ever, if one compilation holds up another
		return nil
	}}
	l := New(ctx, "")
	var callers sync.WaitGroup
	for i := range 40 {
		callers.Go(func() { assert.NoError(t, lowerCopy(l, floatList[i%4], 1+i, 7)) })
	}
	callers.Wait()
	assert.EqualValues(t, len(floatList), ctx.compiles.Load())

	require.NoError(t, l.Close())
	assert.EqualValues(t, len(floatList), ctx.unloads.Load())
	assert.ErrorIs(t, lowerCopy(l, op.Float32, 3), errs.ErrClosed)
}

func TestAKernelIsUnloadedWithItsLastUser(t *testing.T) {
	ctx := new(countingCompiler)
	l, k := New(ctx, ""), keyOf(op.Map, op.Identity, 0, operands{op.Out: nchw(op.Float32, 3), op.A: nchw(op.Float32, 3)})
	first, err := l.Lower(&k)
	require.NoError(t, err)
	second, err := l.Lower(&k)
	require.NoError(t, err)
	require.NoError(t, first.Release())
	assert.Zero(t, ctx.unloads.Load())
	require.NoError(t, second.Release())
	assert.EqualValues(t, 1, ctx.unloads.Load())
	require.NoError(t, lowerCopy(l, op.Float32, 3))
	assert.EqualValues(t, 2, ctx.compiles.Load())
}

func TestFailedCompilationIsTriedAgain(t *testing.T) {
	failure := errors.New("no memory")
	ctx := &countingCompiler{before: func() error { return failure }}
	l := New(ctx, t.TempDir())
	require.ErrorIs(t, lowerCopy(l, op.Float32, 3), failure)
	ctx.before = nil
	assert.NoError(t, lowerCopy(l, op.Float32, 3))
}

func TestDiskCache(t *testing.T) {
	dir := t.TempDir()
	var code []byte
	compiles := func(dir string, sm int, nvrtc string) int {
		ctx := &countingCompiler{noGPU: noGPU{info: driver.Info{Capability: sm, NVRTC: nvrtc}}}
		require.NoError(t, lowerCopy(New(ctx, dir), op.Float32, 3))
		if code == nil {
			code = ctx.modules[0]
		}
		require.Equal(t, code, ctx.modules[0])
		return int(ctx.compiles.Load())
	}
	require.Equal(t, 1, compiles(dir, 90, "13.0"))
	assert.Equal(t, 0, compiles(dir, 90, "13.0"))

	entries, err := filepath.Glob(filepath.Join(dir, "kernels", "*"))
	require.NoError(t, err)
	require.Len(t, entries, 1)
	good, err := os.ReadFile(entries[0])
	require.NoError(t, err)
	for _, damaged := range [][]byte{nil, good[:len(good)/2], append([]byte{^good[0]}, good[1:]...)} {
		require.NoError(t, os.WriteFile(entries[0], damaged, 0o600))
		assert.Equal(t, 1, compiles(dir, 90, "13.0"), "a damaged entry")
		assert.Equal(t, 0, compiles(dir, 90, "13.0"), "its replacement")
	}
	assert.Equal(t, 1, compiles(dir, 80, "13.0"), "another GPU")
	assert.Equal(t, 1, compiles(dir, 90, "13.1"), "another NVRTC")
	assert.Equal(t, 1, compiles(filepath.Join(entries[0], "under a file"), 90, "13.0"), "an unwritable folder")
}

func TestImitationIsPartOfTheDiskCachesKey(t *testing.T) {
	dir := t.TempDir()
	for _, compiles := range []int{1, 0} {
		for _, info := range []driver.Info{{Capability: 90}, {Capability: 75}, {Capability: 90, Imitates: 75}, {Capability: 86, Imitates: 75}} {
			ctx := &countingCompiler{noGPU: noGPU{info: info}}
			require.NoError(t, lowerCopy(New(ctx, dir), op.Float32, 3))
			assert.EqualValues(t, compiles, ctx.compiles.Load(), "%+v", info)
			assert.Equal(t, info.Imitates != 0, strings.Contains(string(ctx.modules[0]), "-DARCH=750"), "%+v", info)
		}
	}
}

func TestMarkAndDelay(t *testing.T) {
	t.Parallel()
	for _, l := range offline {
		_, err := l.Mark(8, 1)
		require.NoError(t, err)
		_, err = l.Delay(8, 1)
		require.NoError(t, err)
	}
	if offline != nil {
		return
	}
	s := newTestStream(t)
	host, address := s.pin(4)
	clear(host)
	mark, err := gpu.Mark(address, 0xfedc_ba98)
	require.NoError(t, err)
	delay, err := gpu.Delay(address, 20_000)
	require.NoError(t, err)
	start := time.Now()
	s.queue([]uint64{0}, delay, mark)
	s.wait()
	assert.Greater(t, time.Since(start), 19*time.Millisecond)
	assert.Equal(t, uint32(0xfedc_ba98), binary.NativeEndian.Uint32(host))

	released, err := gpu.Delay(address, 5_000_000)
	require.NoError(t, err)
	start = time.Now()
	s.queue([]uint64{0}, released)
	s.wait()
	assert.Less(t, time.Since(start), 4*time.Second)
}

func TestEveryKernelAwaitsThePreviousOne(t *testing.T) {
	// Walk's constructor waits, after its arithmetic.
	start := regexp.MustCompile(`^[^\n]*\{\n(  (admit_next|constexpr|set_up_barriers).*\n)*  (await_previous\(\);|Walk<\w+> walk\(p\);)`)
	for _, k := range everyKernel() {
		require.Regexp(t, start, k.text, k.file)
	}
}

// A module is known by its file's name alone.
func TestNoTwoFamiliesShareAFileName(t *testing.T) {
	files, err := fs.Glob(everySource, "*/*.cu")
	require.NoError(t, err)
	require.NotEmpty(t, files)
	seen := map[string]string{}
	for _, file := range files {
		assert.Empty(t, seen[path.Base(file)], file)
		seen[path.Base(file)] = file
	}
}

func TestGeneratedTextIsPartOfBothCachesKeys(t *testing.T) {
	dir, folder := t.TempDir(), fstest.MapFS{"chain.cu": {Data: []byte(`#include "chain.cuh"`)}}
	compile := func(texts ...string) *countingCompiler {
		ctx := &countingCompiler{}
		l := New(ctx, dir)
		for _, text := range texts {
			b := l.NewBuilder("chain")
			b.Launch(jit.Launch{Sources: folder, File: "chain.cu", Generated: map[string]string{"chain.cuh": text}}.Cover(1), nil)
			_, err := b.Finish()
			require.NoError(t, err)
		}
		return ctx
	}
	first := compile("a + b", "a * b", "a + b")
	require.Len(t, first.modules, 2)
	assert.Contains(t, string(first.modules[0]), "a + b")
	assert.Contains(t, string(first.modules[1]), "a * b")
	second := compile("a * b", "a - b")
	assert.EqualValues(t, 1, second.compiles.Load())
	assert.Equal(t, first.modules[1], second.modules[0])
}
