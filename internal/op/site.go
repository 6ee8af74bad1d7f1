package op

import (
	"fmt"
	"path"
	"reflect"
	"runtime"
	"strings"
)

// Site is where a call came from: a few return addresses, resolved only when a report needs them.
type Site struct{ pcs [12]uintptr }

// Here records the stack of its caller's caller, less skip frames. It does not allocate.
func (s *Site) Here(skip int) {
	clear(s.pcs[runtime.Callers(skip+3, s.pcs[:]):])
}

var module = strings.TrimSuffix(reflect.TypeFor[Site]().PkgPath(), "internal/op")

// String returns the file and line of the innermost caller outside the library.
func (s *Site) String() string {
	if s.pcs[0] == 0 {
		return ""
	}
	pcs := s.pcs
	frames := runtime.CallersFrames(pcs[:])
	for {
		f, more := frames.Next()
		if f.File != "" && !inLibrary(f) {
			return fmt.Sprintf("%s:%d", path.Base(f.File), f.Line)
		}
		if !more {
			return ""
		}
	}
}

func inLibrary(f runtime.Frame) bool {
	rest, ok := strings.CutPrefix(f.Function, module)
	if !ok || strings.HasSuffix(f.File, "_test.go") {
		return strings.HasPrefix(f.Function, "runtime.")
	}
	return !strings.HasPrefix(rest, "examples/") && !strings.HasPrefix(rest, "bench")
}
