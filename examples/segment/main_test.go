package main

import (
	"bytes"
	"context"
	"image/png"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/internal/testing/testdev"
)

// A network that finds both shapes but cannot tell them apart scores 0.67 at most. With fewer steps the norms'
// running statistics still lag, and the score is left to chance.
func TestItTellsDiscsFromSquares(t *testing.T) {
	var out strings.Builder
	path := filepath.Join(t.TempDir(), "masks.png")
	require.NoError(t, run(t.Context(), testdev.Name(), cpuSteps, path, &out))
	t.Log(out.String())
	found := regexp.MustCompile(`Dice score .*: (\S+)`).FindStringSubmatch(out.String())
	require.NotNil(t, found)
	score, err := strconv.ParseFloat(found[1], 64)
	require.NoError(t, err)
	assert.Greater(t, score, 0.8)
	file, err := os.ReadFile(path)
	require.NoError(t, err)
	_, err = png.Decode(bytes.NewReader(file))
	assert.NoError(t, err)
}

func TestItStopsWhenItIsInterrupted(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, run(ctx, "cpu", 1000, filepath.Join(t.TempDir(), "masks.png"), io.Discard), context.Canceled)
}
