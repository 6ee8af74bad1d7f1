package onnx

import (
	"archive/zip"
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/cudnn"
	f "github.com/safednn/safednn/internal/testing/onnxfile"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/tensor"
)

const pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 102400\n"

func TestOpenListsAllThatIsUnsupported(t *testing.T) {
	_, err := openData(t.Context(), testdev.Open(t, "cpu"), oneToOne(
		f.Node("a = Einsum x"), f.Node("b = Einsum a"), f.Node("c = Relu b", f.Field(7, "com.example")), f.Node("d = Relu c", f.Attribute("alpha", 1.0)),
		f.Node("e = Pad d", f.Attribute("mode", "mirror")), f.Node("g i = MaxPool e"), f.Node("h = Elu g", f.Attribute("alpha", 1)), f.Node("j = A\x1b[2J h"),
		f.Node("y = Cast j", f.Attribute("to", 3)), f.Input("text", 8)))
	require.ErrorIs(t, err, cudnn.ErrNotSupported)
	for _, phrase := range []string{
		`open "m.onnx"`, `the operator "Einsum" (at "/a" and 1 more)`, `"com.example.Relu"`, `Relu with the attribute "alpha" (at "/d")`, `Pad with mode="mirror"`,
		"MaxPool with more outputs than 1", `Elu with the attribute "alpha"`, `"A\x1b[2J"`, "element type int8", `element type string (at "text")`,
	} {
		assert.ErrorContains(t, err, phrase)
	}
}

func TestAnotherOpsetGetsItsOwnFix(t *testing.T) {
	s := testdev.Open(t, "cpu")
	refusal := func(opset int, kind string) string {
		_, err := openData(t.Context(), s, f.Model(opset, f.Input("x", f.Float32), f.Output("y", f.Float32), f.Node("a = Softmax x"), f.Node("y = "+kind+" a")))
		require.ErrorIs(t, err, cudnn.ErrNotSupported)
		return err.Error()
	}
	assert.Regexp(t, `opset 11.*convert_version\(model, 18\)$`, refusal(11, "Relu"))
	assert.Regexp(t, `opset 99.*convert_version\(model, 18\)$`, refusal(99, "Relu"))
	assert.Regexp(t, `opset 11.*"Einsum".*convert_version.*do them in Go$`, refusal(11, "Einsum"))
	assert.NotContains(t, refusal(18, "Einsum"), "opset")
}

func TestBadFilesAreRefusedInLittleMemory(t *testing.T) {
	s, add := testdev.Open(t, "cpu"), f.Node("y = Add x w")
	ports := []f.Part{f.Input("x", f.Float32), f.Output("y", f.Float32), f.Node("y = Softmax x")}
	for phrase, data := range map[string][]byte{
		"is empty":             {},
		"Git LFS pointer":      []byte(pointer),
		"web page":             []byte("\n<!DOCTYPE html>"),
		"zip archive":          []byte("PK\x03\x04 and so on"),
		"not an ONNX model":    []byte("\x08\x00\x00\x00\x00\x00\x00\x00{}      "),
		"promises":             classifier[:len(classifier)/2],
		"lacks its graph":      classifier[:2],
		"has the wrong type":   slices.Concat(f.Field(1, 10), f.Field(7, 1)),
		"has a cycle":          oneToOne(f.Node("a = Add x y"), f.Node("y = Relu a")),
		"which nothing gives":  oneToOne(add),
		"two values":           oneToOne(f.Node("y = Relu x"), f.Node("y = Abs x")),
		"number of inputs, 1":  oneToOne(f.Node("y = Add x")),
		"lacks the attribute":  oneToOne(f.Node("y = Concat x x")),
		"no outputs":           f.Model(18),
		"but it has 4":         oneToOne(add, f.Floats("w", []float32{1}, 1<<20, 1<<20)),
		"negative size":        oneToOne(add, f.Floats("w", nil, -1, 0)),
		"limit of 2^48":        oneToOne(add, f.Floats("w", nil, 1<<32, 1<<32)),
		"limit of 8":           oneToOne(add, f.Floats("w", []float32{1}, 1, 1, 1, 1, 1, 1, 1, 1, 1)),
		"opset 11":             f.Model(11, ports...),
		"opset 99":             f.Model(99, ports...),
		"over 65536 nodes":     f.Model(18, bytes.Repeat(f.Field(1, ""), maxItems+1)),
		"over 256 MiB":         bytes.Repeat(f.Field(1, 10), maxStructure/fieldCost+1),
		"limit of 16777216":    oneToOne(add, scalar("zero", 0), scalar("end", 1e15), scalar("one", 1), f.Node("w = Range zero end one")),
		"out of memory":        oneToOne(add, f.Ints("huge", 1<<20, 1<<20), f.Node("z = ConstantOfShape huge"), f.Node("w = Exp z")),
		"does not fit float16": oneToOne(f.Node("y = MatMul x w"), f.Floats("w", []float32{1e5}, 1)),
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		m, err := openData(t.Context(), s, data, DType(tensor.Float16))
		runtime.ReadMemStats(&after)
		assert.Nil(t, m)
		assert.ErrorContains(t, err, phrase)
		assert.IsType(t, new(cudnn.Error), err, phrase)
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(64<<20), phrase)
		assert.Zero(t, s.Device().Stats().InUse, phrase)
	}
	for length := range classifier {
		_, err := openData(t.Context(), s, classifier[:length])
		require.ErrorIs(t, err, cudnn.ErrArgument, length)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := openData(ctx, s, classifier)
	assert.ErrorIs(t, err, context.Canceled)
}

func TestNodesMayComeInAnyOrder(t *testing.T) {
	s := testdev.Open(t, "cpu")
	m := mustOpen(t, s, oneToOne(f.Node("y = Neg a"), f.Node("a = Abs x")))
	assert.Equal(t, []float64{-1, -2}, values(t, s, run(t, s, m, tensor.FromSlice(s, []float32{-1, 2}))))
}

func TestExternalData(t *testing.T) {
	s, root := testdev.Open(t, "cpu"), t.TempDir()
	data := f.Raw([]float32{9, 1, 2})
	model := func(location string, offset any) []byte {
		return oneToOne(f.Node("y = Add x w"), f.Initializer("w", f.Float32, []int{2}, f.External(location, offset)))
	}
	write := func(name string, content []byte) string {
		path := filepath.Join(root, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, os.WriteFile(path, content, 0o600))
		return path
	}
	works := func(m *Model, err error) {
		t.Helper()
		require.NoError(t, err)
		assert.Equal(t, []float64{11, 12}, values(t, s, run(t, s, m, tensor.FromSlice(s, []float32{10}))))
		assert.NoError(t, m.Close())
	}
	outside := write("outside.bin", data)
	write("model/sub/w.bin", data)
	write("model/pointer.bin", []byte(pointer))
	for _, location := range []string{"sub/w.bin", "./sub/w.bin", `sub\w.bin`} {
		works(Open(t.Context(), s.Device(), write("model/m.onnx", model(location, 4))))
	}
	works(OpenFS(t.Context(), s.Device(), os.DirFS(root), "model/m.onnx"))

	for _, c := range []struct {
		location string
		offset   any
		phrase   string
	}{
		{"../outside.bin", 4, "outside the model's folder"}, {outside, 4, "outside the model's folder"},
		{"gone.bin", 4, "that file is missing"}, {"sub", 4, "a folder"}, {"sub/w.bin", 8, "needs 16 bytes, and has 12"},
		{"sub/w.bin", -4, "the offset is"}, {"pointer.bin", 4096, "Git LFS pointer"},
	} {
		_, err := Open(t.Context(), s.Device(), write("model/m.onnx", model(c.location, c.offset)))
		assert.ErrorContains(t, err, fmt.Sprintf(`tensor "w" has its data in %q`, c.location))
		assert.ErrorContains(t, err, c.phrase)
	}
	_, err := Open(t.Context(), s.Device(), filepath.Join(root, "gone.onnx"))
	assert.ErrorIs(t, err, fs.ErrNotExist)

	if runtime.GOOS != "windows" { // where making a link needs a privilege
		require.NoError(t, os.Symlink(outside, filepath.Join(root, "model/link.bin")))
		_, err = Open(t.Context(), s.Device(), write("model/m.onnx", model("link.bin", 4)))
		assert.ErrorContains(t, err, `tensor "w" has its data in "link.bin"`)
		assert.ErrorContains(t, err, "outside the model's folder")

		// Hugging Face's cache links both files to another folder.
		require.NoError(t, os.Symlink(write("blobs/1", model("m.data", 4)), filepath.Join(root, "model/linked.onnx")))
		require.NoError(t, os.Symlink(write("blobs/2", data), filepath.Join(root, "model/m.data")))
		works(Open(t.Context(), s.Device(), filepath.Join(root, "model/linked.onnx")))
	}

	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	write("packed/w.bin", data)
	require.NoError(t, w.AddFS(os.DirFS(filepath.Dir(write("packed/m.onnx", model("w.bin", 4))))))
	require.NoError(t, w.Close())
	packed, err := zip.NewReader(bytes.NewReader(archive.Bytes()), int64(archive.Len()))
	require.NoError(t, err)
	works(OpenFS(t.Context(), s.Device(), packed, "m.onnx"))
}

func TestTheManualListsEveryOperator(t *testing.T) {
	page, err := os.ReadFile("../docs/onnx.md")
	require.NoError(t, err)
	for name := range operators {
		assert.Contains(t, strings.Fields(string(page)), name)
	}
}
