package testfault

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const childVariable = "SAFEDNN_TEST_CHILD"

// children bounds the processes that hold a CUDA context at once.
var children = make(chan struct{}, 12)

// Isolate runs the current test again in a new process, with env added, and calls f only there. In this process it
// fails the test unless that run passes, and logs and returns what it printed.
func Isolate(t *testing.T, f func(), env ...string) string {
	t.Helper()
	if os.Getenv(childVariable) == t.Name() {
		f()
		return ""
	}
	self, err := os.Executable()
	require.NoError(t, err)
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	child := exec.CommandContext(t.Context(), self, "-test.run="+pattern, "-test.v", "-test.timeout=60s")
	child.Env = append(append(os.Environ(), env...), childVariable+"="+t.Name())

	children <- struct{}{}
	output, err := child.CombinedOutput()
	<-children
	t.Logf("in a child process:\n%s", output)
	require.NoError(t, err)
	require.True(t, strings.Contains(string(output), "--- PASS: "+t.Name()+" "), "the child did not run the test")
	return string(output)
}
