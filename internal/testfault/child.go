package testfault

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const childVariable = "SAFEDNN_TEST_CHILD"

// children bounds the processes that hold a CUDA context at once.
var children = make(chan struct{}, 12)

// Isolate runs the current test again in a new process, with env added, and calls f only there. In this process it
// fails the test unless that run passes, and logs and returns what it printed.
func Isolate(t *testing.T, f func(), env ...string) string {
	t.Helper()
	return IllegalAddress.Isolate(t, f, env...)
}

// Isolate is like the function, for an f that plants this kind. One that traps waits until no other such child runs on
// the machine: traps in several processes at once stall a GPU for many seconds, and can take it offline.
func (k Kind) Isolate(t *testing.T, f func(), env ...string) string {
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

	turn, err := os.OpenFile(filepath.Join(os.TempDir(), "safednn-faults.lock"), os.O_CREATE|os.O_RDONLY, 0o644)
	require.NoError(t, err)
	defer turn.Close() //nolint:errcheck // it is only locked
	how := unix.LOCK_SH
	if k != IllegalAddress {
		how = unix.LOCK_EX
	}
	require.NoError(t, unix.Flock(int(turn.Fd()), how))
	children <- struct{}{}
	output, err := child.CombinedOutput()
	<-children
	t.Logf("in a child process:\n%s", output)
	require.NoError(t, err)
	require.True(t, strings.Contains(string(output), "--- PASS: "+t.Name()+" "), "the child did not run the test")
	return string(output)
}
