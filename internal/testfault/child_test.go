package testfault

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestChildrenThatTrapRunAlone(t *testing.T) {
	const variable = "SAFEDNN_TEST_RUNNING"
	folder := t.TempDir()
	for i, kind := range []Kind{Assert, IllegalAddress, Trap, Misaligned, IllegalAddress, Assert} {
		t.Run(fmt.Sprint(kind, i), func(t *testing.T) {
			t.Parallel()
			kind.Isolate(t, func() {
				mine := filepath.Join(os.Getenv(variable), fmt.Sprint(i))
				require.NoError(t, os.WriteFile(mine, nil, 0o600))
				time.Sleep(50 * time.Millisecond)
				running, err := os.ReadDir(filepath.Dir(mine))
				require.NoError(t, err)
				require.True(t, kind == IllegalAddress || len(running) == 1, "%v", running)
				require.NoError(t, os.Remove(mine))
			}, variable+"="+folder)
		})
	}
}
