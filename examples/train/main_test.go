package main

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/binary"
	"image/png"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func idx(data []byte, shape ...uint32) []byte {
	file := binary.BigEndian.AppendUint32(nil, uint32(0x800+len(shape)))
	for _, size := range shape {
		file = binary.BigEndian.AppendUint32(file, size)
	}
	return append(file, data...)
}

func gzipped(t *testing.T, data []byte) []byte {
	var file bytes.Buffer
	w := gzip.NewWriter(&file)
	_, err := w.Write(data)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return file.Bytes()
}

// twoImages writes a data set of one dark and one light image, partly gzipped, and returns its folder.
func twoImages(t *testing.T) string {
	dir := t.TempDir()
	images, labels := idx(append(make([]byte, area), bytes.Repeat([]byte{200}, area)...), 2, side, side), idx([]byte{3, 7}, 2)
	for name, data := range map[string][]byte{
		"train-images-idx3-ubyte.gz": gzipped(t, images), "train-labels-idx1-ubyte": labels,
		"t10k-images-idx3-ubyte.gz": images, "t10k-labels-idx1-ubyte": gzipped(t, labels),
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
	}
	return dir
}

// interrupter is a terminal at which Ctrl-C is pressed as soon as the progress bar moves.
type interrupter context.CancelFunc

func (i interrupter) Write(p []byte) (int, error) {
	i()
	return len(p), nil
}

func TestAnInterruptedRunResumesToTheSameWeights(t *testing.T) {
	whole := options{device: "cpu", data: twoImages(t), out: t.TempDir(), steps: 2}
	broken := whole
	broken.out = t.TempDir()
	var out strings.Builder
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	require.NoError(t, run(ctx, broken, &out, interrupter(cancel)))
	require.NoError(t, run(t.Context(), broken, &out, io.Discard))
	assert.Regexp(t, `(?s)stopped after step 1:.*resuming after step 1\n.*test accuracy .* after 2 steps`, out.String())
	assert.NoFileExists(t, filepath.Join(broken.out, "checkpoint.safetensors"))
	require.NoError(t, run(t.Context(), whole, io.Discard, io.Discard))

	read := func(dir, name string) []byte {
		data, err := os.ReadFile(filepath.Join(dir, name))
		require.NoError(t, err)
		return data
	}
	for _, name := range []string{"weights.safetensors", "loss.png"} {
		assert.True(t, bytes.Equal(read(whole.out, name), read(broken.out, name)), name)
	}
	_, err := png.Decode(bytes.NewReader(read(whole.out, "loss.png")))
	assert.NoError(t, err)
}

func TestBadDataIsExplained(t *testing.T) {
	_, err := readDataset(t.TempDir(), "train")
	assert.ErrorContains(t, err, "dataset-fashion-mnist")

	const images, labels = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
	packed := gzipped(t, idx([]byte{1, 2}, 2))
	damaged := bytes.Clone(packed)
	damaged[len(damaged)-5] ^= 1
	for _, c := range []struct {
		file   string
		data   []byte
		phrase string
	}{
		{labels, nil, "cut short"},
		{labels, idx([]byte{1}, 2), "cut short"},
		{labels, packed[:len(packed)-3], "cut short"},
		{labels, damaged, "checksum"},
		{labels, []byte("<html>Not found</html>"), "IDX"},
		{labels, idx([]byte{1, 2, 3}, 2), "longer than"},
		{labels, idx([]byte{1, 2, 3}, 3), "3 labels"},
		{labels, idx([]byte{1, 10}, 2), "label 1 is 10"},
		{images, idx(nil, 0, side, side), "0 items"},
		{images, idx(nil, 1<<31, side, side), "2147483648 items"},
		{images, idx(make([]byte, 2*32*32), 2, 32, 32), "[32 32]"},
	} {
		dir := twoImages(t)
		require.NoError(t, os.WriteFile(filepath.Join(dir, c.file), c.data, 0o600))
		_, err := readDataset(dir, "train")
		assert.ErrorContains(t, err, c.phrase)
		assert.ErrorContains(t, err, c.file)
	}
}
