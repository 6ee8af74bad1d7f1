package imagenet

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"image"
	"image/color"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/disintegration/imaging"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func decodeFile(t *testing.T, path string) (at func(x, y int) []byte) {
	t.Helper()
	file, err := os.ReadFile(path)
	require.NoError(t, err)
	pixels, err := Decode(file, MaxPixels)
	require.NoError(t, err)
	require.Len(t, pixels, Size*Size*3)
	return func(x, y int) []byte { return pixels[3*(y*Size+x):][:3] }
}

func TestDecodeMatchesTimm(t *testing.T) {
	at := decodeFile(t, "testdata/cat.jpg")
	want, err := imaging.Open("testdata/cat-timm.png")
	require.NoError(t, err)
	for y := range Size / 7 {
		for x := range Size / 7 {
			c := color.RGBAModel.Convert(want.At(x, y)).(color.RGBA)
			require.InDeltaSlice(t, []byte{c.R, c.G, c.B}, at(7*x, 7*y), 3, "at %d, %d", x, y) // JPEG decoders round differently
		}
	}
}

func TestDecodeReadsEveryEncoding(t *testing.T) {
	for pattern, quarters := range map[string][4][]byte{
		"colour*": {{200, 30, 30}, {30, 200, 30}, {30, 30, 200}, {255, 255, 255}},
		"grey*":   {{81, 81, 81}, {130, 130, 130}, {49, 49, 49}, {255, 255, 255}},
	} {
		paths, err := filepath.Glob("testdata/" + pattern)
		require.NoError(t, err)
		require.NotEmpty(t, paths)
		for _, path := range paths {
			at := decodeFile(t, path)
			for i, want := range quarters {
				assert.InDeltaSlice(t, want, at(30+i%2*160, 30+i/2*160), 3, "quarter %d of %s", i, path)
			}
		}
	}
}

func TestDecodeTakesAnySizeWithinTheLimit(t *testing.T) {
	for _, size := range []image.Point{{1, 1}, {1, 60000}, {60000, 1}, {225, 224}} {
		var file bytes.Buffer
		require.NoError(t, imaging.Encode(&file, imaging.New(size.X, size.Y, color.Gray{Y: 77}), imaging.PNG))
		pixels, err := Decode(file.Bytes(), int64(size.X*size.Y))
		require.NoError(t, err)
		assert.Equal(t, Size*Size*3, bytes.Count(pixels, []byte{77}), size)
		_, err = Decode(file.Bytes(), int64(size.X*size.Y-1))
		assert.ErrorIs(t, err, ErrTooLarge)
	}
}

func TestTop(t *testing.T) {
	probabilities := make([]float32, 1000)
	probabilities[0], probabilities[285], probabilities[999] = 0.1, 0.6, 0.3
	assert.Equal(t, []Prediction{{285, "Egyptian cat", 0.6}, {999, "toilet tissue", 0.3}, {0, "tench", 0.1}}, Top(probabilities, 3))
	assert.Equal(t, []Prediction{{1, "", 0.75}, {0, "", 0.25}}, Top([]float32{0.25, 0.75}, 5))
}

func TestDownloadLeavesOnlyAWholeFile(t *testing.T) {
	content := strings.Repeat("weights", 100)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/whole":
			fmt.Fprint(w, content)
		case "/short":
			w.Header().Set("Content-Length", fmt.Sprint(len(content)))
			fmt.Fprint(w, content[:9])
		case "/other":
			fmt.Fprint(w, "<html>")
		default:
			http.NotFound(w, r)
		}
	}))
	defer server.Close()
	folder, checksum := t.TempDir(), fmt.Sprintf("%x", sha256.Sum256([]byte(content)))
	path := filepath.Join(folder, "model")
	for page, message := range map[string]string{"/short": "unexpected EOF", "/other": "SHA-256", "/missing": "404"} {
		require.ErrorContains(t, download(t.Context(), server.URL+page, checksum, path), message)
		left, err := os.ReadDir(folder)
		require.NoError(t, err)
		require.Empty(t, left)
	}
	require.NoError(t, download(t.Context(), server.URL+"/whole", checksum, path))
	got, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, content, string(got))
}
