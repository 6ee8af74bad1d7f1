//go:build linux

package driver

// #include "bridge.h"
import "C"

import (
	"cmp"
	"fmt"
	"strings"
	"unsafe"

	"github.com/safednn/safednn/internal/errs"
)

// LoadNVRTC makes a library the compiler behind every [Target], unless the process has one.
func LoadNVRTC(path string) (NVRTC, error) {
	path, err := nvrtcTable.bind(path, func(l unsafe.Pointer) *C.char { return C.bind_nvrtc(l) })
	if err != nil {
		return NVRTC{}, err
	}
	var count C.int
	version, err := nvrtcVersion()
	if err := cmp.Or(err, checkNVRTC("nvrtcGetNumSupportedArchs", C.go_nvrtcGetNumSupportedArchs(&count))); err != nil {
		return NVRTC{}, err
	}
	archs := make([]C.int, count)
	err = checkNVRTC("nvrtcGetSupportedArchs", C.go_nvrtcGetSupportedArchs(unsafe.SliceData(archs)))
	nvrtc := NVRTC{Path: path, Version: version}
	for _, arch := range archs {
		nvrtc.Capabilities = append(nvrtc.Capabilities, int(arch))
	}
	return nvrtc, err
}

func nvrtcVersion() (int, error) {
	var major, minor C.int
	err := checkNVRTC("nvrtcVersion", C.go_nvrtcVersion(&major, &minor))
	return int(major*1000 + minor*10), err
}

func checkNVRTC(call string, result C.nvrtcResult) error {
	kind := errs.ErrNotSupported
	switch result {
	case 0:
		return nil
	case C.NVRTC_ERROR_OUT_OF_MEMORY:
		kind = errs.ErrOutOfMemory
	case C.NVRTC_ERROR_BUILTIN_OPERATION_FAILURE:
		kind = errs.ErrInstallation
	}
	e := errs.New(kind, "%s returned %s", call, C.GoString(C.go_nvrtcGetErrorString(result)))
	e.Call = call
	return e
}

// cStrings is an array of strings in C memory.
type cStrings []*C.char

func (c *cStrings) add(s string) { *c = append(*c, C.CString(s)) }

func (c *cStrings) free() {
	for _, s := range *c {
		C.free(unsafe.Pointer(s))
	}
}

// Compile returns a cubin, and may run in many goroutines at once. It names the architecture unless an option does.
// A failure's Explanation is NVRTC's log.
func (t Target) Compile(name, source string, headers map[string]string, options []string) ([]byte, error) {
	var names, texts, flags cStrings
	defer names.free()
	defer texts.free()
	defer flags.free()
	for header, text := range headers {
		names.add(header)
		texts.add(text)
	}
	targeted := false
	for _, option := range options {
		flags.add(option)
		targeted = targeted || strings.HasPrefix(option, "-arch") || strings.HasPrefix(option, "--gpu-architecture")
	}
	if !targeted {
		flags.add(fmt.Sprintf("--gpu-architecture=sm_%d", t))
	}
	// NVRTC parses one program at a time in a process. This leaves textures and the like out of the header that each begins with.
	const firstWithMinimal = 12040
	if version, _ := nvrtcVersion(); version >= firstWithMinimal {
		flags.add("--minimal")
	}

	var program C.nvrtcProgram
	if err := checkNVRTC("nvrtcCreateProgram", C.go_nvrtcCreateProgram(&program, terminated(source), terminated(name),
		C.int(len(names)), unsafe.SliceData(texts), unsafe.SliceData(names))); err != nil {
		return nil, err
	}
	defer func() { C.go_nvrtcDestroyProgram(&program) }()

	if err := checkNVRTC("nvrtcCompileProgram", C.go_nvrtcCompileProgram(program, C.int(len(flags)), &flags[0])); err != nil {
		errs.As(err).Explanation = compileLog(program)
		return nil, err
	}
	var size C.size_t
	if err := checkNVRTC("nvrtcGetCUBINSize", C.go_nvrtcGetCUBINSize(program, &size)); err != nil {
		return nil, err
	}
	code := make([]byte, size)
	if err := checkNVRTC("nvrtcGetCUBIN", C.go_nvrtcGetCUBIN(program, (*C.char)(first(code)))); err != nil {
		return nil, err
	}
	return code, nil
}

func compileLog(program C.nvrtcProgram) string {
	var size C.size_t
	C.go_nvrtcGetProgramLogSize(program, &size)
	log := make([]C.char, size+1)
	C.go_nvrtcGetProgramLog(program, &log[0])
	return strings.TrimSpace(C.GoString(&log[0]))
}
