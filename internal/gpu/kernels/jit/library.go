package jit

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/safednn/safednn/internal/atomicfile"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
)

//go:embed *.cu *.cuh
var sources embed.FS

// Library compiles and keeps the kernels of one context.
type Library struct {
	Info driver.Info // the context's, but with the Capability that it imitates, if any
	// Inspect, if set, sees each launch and may refuse it. Tests compare the words with the kernel's struct there.
	Inspect func(Launch, []Word) error

	ctx      driver.Context
	cacheDir string
	loading  singleflight.Group

	mu      sync.Mutex
	modules map[string]*module // by [Launch.Key]; nil once closed
}

type module struct {
	handle driver.Module
	users  int // the launches that have not released it; the library's lock guards it

	mu        sync.Mutex // held while a kernel loads, which must not hold up other modules' callers
	functions map[string]function
}

type function struct {
	handle driver.Function
	shared int // the dynamic shared memory that it may use
}

// New returns a library that compiles each kernel on first use, and keeps its code under cacheDir unless that is "".
func New(ctx driver.Context, cacheDir string) *Library {
	info := ctx.Info()
	info.Capability = cmp.Or(info.Imitates, info.Capability)
	return &Library{ctx: ctx, Info: info, cacheDir: cacheDir, modules: map[string]*module{}}
}

// Close unloads every kernel. No step that the library gave out may run afterwards.
func (l *Library) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	var err error
	for _, m := range l.modules {
		err = errors.Join(err, l.ctx.UnloadModule(m.handle))
	}
	l.modules = nil
	return err
}

// function returns a launch's kernel, compiling its file if no one has yet.
func (l *Library) function(k Launch) (driver.Function, error) {
	key := k.Key()
	m, err := l.use(key, k)
	if err != nil {
		return 0, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	// The limit on shared memory belongs to the function, so it only ever rises.
	f, ok := m.functions[k.Name]
	if !ok || f.shared < k.Shared {
		handle, err := l.ctx.Function(m.handle, k.Name, k.Shared)
		if err != nil {
			return 0, err
		}
		f = function{handle, k.Shared}
		m.functions[k.Name] = f
	}
	return f.handle, nil
}

// use returns a launch's module with one more user.
func (l *Library) use(key string, k Launch) (*module, error) {
	for { // its last user may unload it between the two steps
		l.mu.Lock()
		m, closed := l.modules[key], l.modules == nil
		if m != nil {
			m.users++
		}
		l.mu.Unlock()
		if closed {
			return nil, errClosed()
		}
		if m != nil {
			return m, nil
		}
		if _, err, _ := l.loading.Do(key, func() (any, error) { return nil, l.load(key, k) }); err != nil {
			return nil, err
		}
	}
}

// release undoes one use, and unloads the module after the last.
func (l *Library) release(k Launch) error {
	key := k.Key()
	l.mu.Lock()
	m := l.modules[key]
	unused := m != nil && m.users == 1
	if unused {
		delete(l.modules, key)
	} else if m != nil {
		m.users--
	}
	l.mu.Unlock()
	if unused {
		return l.ctx.UnloadModule(m.handle)
	}
	return nil
}

func (l *Library) load(key string, k Launch) error {
	l.mu.Lock()
	done := l.modules == nil || l.modules[key] != nil
	l.mu.Unlock()
	if done {
		return nil
	}
	code, err := l.code(k)
	if err != nil {
		return err
	}
	handle, err := l.ctx.LoadModule(code)
	if err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.modules == nil {
		return l.ctx.UnloadModule(handle)
	}
	l.modules[key] = &module{handle: handle, functions: map[string]function{}}
	return nil
}

// code returns a file's machine code. An entry on disk is the code's SHA-256 and then the code.
func (l *Library) code(k Launch) ([]byte, error) {
	file, options := k.File, l.Options(k)
	source, headers, err := k.Text()
	if err != nil {
		return nil, err
	}
	if l.cacheDir == "" {
		return l.ctx.Compile(file, source, headers, options)
	}
	digest := sha256.Sum256(fmt.Appendf(nil, "%d %q %q\n%s\n%v", l.ctx.Info().Capability, l.Info.NVRTC, options, source, headers))
	entry := filepath.Join(l.cacheDir, "kernels", fmt.Sprintf("%s-%x.cubin", strings.TrimSuffix(file, ".cu"), digest[:16]))
	if data, err := os.ReadFile(entry); err == nil && len(data) > sha256.Size {
		if sum := sha256.Sum256(data[sha256.Size:]); bytes.HasPrefix(data, sum[:]) {
			_ = os.Chtimes(entry, time.Time{}, time.Now()) // the least recently used are pruned first
			return data[sha256.Size:], nil
		}
	}
	code, err := l.ctx.Compile(file, source, headers, options)
	if err == nil && os.MkdirAll(filepath.Dir(entry), 0o755) == nil {
		sum := sha256.Sum256(code)
		_ = atomicfile.WriteFile(entry, append(sum[:], code...)) // the cache only saves time
	}
	return code, err
}

// Options returns those with which a launch's file is compiled.
func (l *Library) Options(k Launch) []string {
	options := k.Defines.Options()
	if l.Info.Imitates != 0 {
		options = append(options, fmt.Sprintf("-DARCH=%d", 10*l.Info.Imitates))
	}
	if strings.Contains(k.File, "hopper") { // it may use all of hopper.cuh, and runs only on sm_90
		options = append(options, "--gpu-architecture=sm_90a")
	}
	return options
}

// Key is the same for launches from one module.
func (k Launch) Key() string {
	return fmt.Sprintf("%s %q %q", k.File, k.Defines.Options(), k.Generated)
}

// Text returns the source of the launch's file, and by name every header that it may include.
func (k Launch) Text() (source string, headers map[string]string, err error) {
	headers = map[string]string{}
	for _, folder := range []fs.FS{sources, k.Sources} {
		names, _ := fs.Glob(folder, "*.cuh") // the pattern is well formed
		for _, name := range names {
			headers[name], err = read(folder, name)
			if err != nil {
				return "", nil, err
			}
		}
	}
	maps.Copy(headers, k.Generated)
	source, err = read(k.Sources, k.File)
	return source, headers, err
}

func read(folder fs.FS, name string) (string, error) {
	text, err := fs.ReadFile(folder, name)
	if err != nil {
		return "", errs.New(errs.ErrNotSupported, "reading a kernel's source: %w", err)
	}
	return string(text), nil
}

// Defines are the macros of one compilation. A bool becomes 0 or 1, and anything else prints as with %v,
// so an op.DType names its type in common.cuh.
type Defines map[string]any

// Options returns the compiler's options.
func (d Defines) Options() []string {
	options := []string{"--std=c++17"}
	for _, name := range slices.Sorted(maps.Keys(d)) {
		value := d[name]
		if on, ok := value.(bool); ok {
			value = Bit(on)
		}
		options = append(options, fmt.Sprintf("-D%s=%v", name, value))
	}
	return options
}

func errClosed() error { return errs.New(errs.ErrClosed, "the device is closed") }
