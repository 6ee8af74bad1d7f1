package driver

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/errs"
)

// These tests compare our declarations with NVIDIA's, in the conda prefix that SAFEDNN_TEST_CUDA names.

const nvidiaHeaders = `
#define __CUDA_API_VERSION_INTERNAL // declares each version of a symbol under its own name
#include <cuda.h>
#include <cudnn.h>
#include <nvrtc.h>
`

// includes returns the folders of cuDNN's and of CUDA's headers.
func includes(t *testing.T) (cudnn, cuda string) {
	prefix := os.Getenv("SAFEDNN_TEST_CUDA")
	if prefix == "" {
		t.Skip("needs SAFEDNN_TEST_CUDA")
	}
	targets, _ := filepath.Glob(filepath.Join(prefix, "targets", "*", "include"))
	require.Len(t, targets, 1)
	return filepath.Join(prefix, "include"), targets[0]
}

// runC compiles and runs a main function, and returns what it or the compiler printed.
func runC(t *testing.T, headers, body string) (string, error) {
	cudnn, cuda := includes(t)
	program := filepath.Join(t.TempDir(), "check")
	cc := exec.CommandContext(t.Context(), "cc", "-w", "-I.", "-I"+cudnn, "-I"+cuda, "-o", program, "-xc", "-")
	cc.Stdin = strings.NewReader(headers + "\n#include <stddef.h>\n#include <stdio.h>\nint main(void) {\n" + body + "\n}")
	out, err := cc.CombinedOutput()
	if err == nil {
		out, err = exec.CommandContext(t.Context(), program).CombinedOutput()
	}
	return string(out), err
}

func matches(t *testing.T, file, pattern string) [][]string {
	text, err := os.ReadFile(file)
	require.NoError(t, err)
	found := regexp.MustCompile(pattern).FindAllStringSubmatch(string(text), -1)
	require.NotEmpty(t, found)
	return found
}

func TestSignaturesMatchTheHeaders(t *testing.T) {
	const check = `#include "api.h"
#define X(result, symbol, params, args) \
  _Static_assert(__builtin_types_compatible_p(__typeof__(symbol), result params), "signature of " #symbol);
`
	out, err := runC(t, nvidiaHeaders+check, "GUARDED_API(X) CUDNN_PLAIN_API(X) NVRTC_API(X)")
	require.NoError(t, err, out)

	out, _ = runC(t, nvidiaHeaders+check, "X(CUresult, cuMemGetInfo, (size_t *a, size_t *b), (a, b))")
	assert.Contains(t, out, "signature of cuMemGetInfo", "the first version of this symbol has 32-bit sizes")
}

func TestTypesMatchTheHeaders(t *testing.T) {
	expressions := []string{
		"sizeof(CUmemPoolProps)", "_Alignof(CUmemPoolProps)", "sizeof(CUDA_KERNEL_NODE_PARAMS_v2)",
		"sizeof(CUlaunchAttribute)", "_Alignof(CUlaunchAttribute)", "sizeof(CUlaunchConfig)", "sizeof(CUtensorMap)",
		"__builtin_types_compatible_p(CUlogsCallback, void (*)(void *, CUlogLevel, char *, size_t))",
	}
	for name, fields := range map[string][]string{
		"CUmemPoolProps":             {"allocType", "handleTypes", "location.type", "location.id"},
		"CUDA_KERNEL_NODE_PARAMS_v2": {"func", "kern", "ctx"},
		"CUlaunchAttribute":          {"id", "value.programmaticStreamSerializationAllowed"},
		"CUlaunchConfig":             {"gridDimX", "gridDimZ", "blockDimX", "blockDimZ", "sharedMemBytes", "hStream", "attrs", "numAttrs"},
	} {
		for _, field := range fields {
			expressions = append(expressions, "offsetof("+name+", "+field+")", "sizeof(("+name+" *)0)->"+field)
		}
	}
	for _, list := range matches(t, "types.h", `typedef (?:int|uintptr_t) ([^;]+);`) {
		for name := range strings.SplitSeq(list[1], ",") {
			// The cast compiles only for a scalar, which travels in a register.
			expressions = append(expressions, "sizeof(("+strings.TrimSpace(name)+")0)")
		}
	}
	for _, constant := range matches(t, "types.h", `(\w+) = \d+,`) {
		expressions = append(expressions, constant[1])
	}
	var body strings.Builder
	for _, e := range expressions {
		fmt.Fprintf(&body, "printf(\"%s = %%ld\\n\", (long)(%[1]s));\n", e)
	}
	want, err := runC(t, nvidiaHeaders, body.String())
	require.NoError(t, err, want)
	got, err := runC(t, `#include "types.h"`, body.String())
	require.NoError(t, err, got)
	assert.Equal(t, want, got)
}

func TestConstantsMatchTheHeaders(t *testing.T) {
	includes(t)
	var body strings.Builder
	constants := matches(t, "constants.go", `= (\d+) +// (CUDNN_\w+)`)
	require.Len(t, constants, len(matches(t, "constants.go", ` = `)), "every constant has its C name")
	for _, c := range constants {
		fmt.Fprintf(&body, "_Static_assert(%s == %s, %[1]q);\n", c[2], c[1])
	}
	// The Go name of a code is its C name in camel case, and every name that it prints has its value.
	for _, file := range []string{"status.go", "cuda.go"} {
		for _, c := range matches(t, "../errs/"+file, `(?:Status|CUDA)(\w+) +(Status|CUDAError) = (\d+)`) {
			var number int
			_, err := fmt.Sscan(c[3], &number)
			require.NoError(t, err)
			printed := errs.Status(number).Error()
			if c[2] == "CUDAError" {
				printed = errs.CUDAError(number).Error()
			}
			name := strings.SplitN(strings.Fields(printed)[0], "_", 3)[2]
			assert.Equal(t, strings.ReplaceAll(name, "_", ""), strings.ToUpper(c[1]))
		}
	}
	names := regexp.MustCompile(`CUD\w+_\w+`)
	for code := range 6000 {
		for _, name := range names.FindAllString(errs.Status(code).Error()+" "+errs.CUDAError(code).Error(), -1) {
			if !strings.Contains(errs.Status(code).Error(), name+" (status") {
				fmt.Fprintf(&body, "_Static_assert(%s == %d, %[1]q);\n", name, code)
			}
		}
	}
	out, err := runC(t, nvidiaHeaders, body.String())
	assert.NoError(t, err, out)
}

func TestEveryCodeInTheHeadersHasItsName(t *testing.T) {
	cudnn, cuda := includes(t)
	var known strings.Builder
	for code := range 6000 {
		fmt.Fprintln(&known, errs.Status(code).Error(), errs.CUDAError(code).Error())
	}
	names := regexp.MustCompile(`\w+`).FindAllString(known.String(), -1)
	for _, m := range append(matches(t, filepath.Join(cudnn, "cudnn_graph.h"), `(?m)^ +(CUDNN_STATUS_\w+)`),
		matches(t, filepath.Join(cuda, "cuda.h"), `(?m)^ +(CUDA_ERROR_\w+) +=`)...) {
		assert.True(t, slices.Contains(names, m[1]), m[1])
	}
}

func TestTheInterpreterAgreesWithProgram(t *testing.T) {
	out, err := runC(t, `#include "bridge.h"`, `printf("%d %d %d %d %d %d", STEP_KERNEL, STEP_ENGINE, STEP_COPY, STEP_SET, STEP_GRAPH, MAX_ARGS);`)
	require.NoError(t, err, out)
	assert.Equal(t, fmt.Sprint(StepKernel, StepEngine, StepCopy, StepSet, StepGraph, MaxArgs), out)
}
