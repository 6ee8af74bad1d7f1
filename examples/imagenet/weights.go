package imagenet

import (
	"context"
	"crypto/sha256"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
	"github.com/schollz/progressbar/v3"
)

// checksums has the SHA-256 of each of timm's files.
var checksums = map[string]string{
	"resnet18": "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
	"resnet50": "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
}

// Weights says where a program's weights come from.
type Weights struct{ Model, File string }

// Flags defines -model and -weights.
func (w *Weights) Flags(flags *flag.FlagSet) {
	flags.StringVar(&w.Model, "model", "resnet18", "resnet18 or resnet50: timm's weights, which are downloaded once")
	flags.StringVar(&w.File, "weights", "", "a safetensors `file` with any ResNet, instead of -model")
}

// Path returns the file that was named, or else the model's in the user's cache, which it downloads the first time.
func (w *Weights) Path(ctx context.Context) (string, error) {
	if w.File != "" {
		return w.File, nil
	}
	if checksums[w.Model] == "" {
		return "", fmt.Errorf("there is no model %q: use resnet18 or resnet50, or give a file with -weights", w.Model)
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("%w: give a file with -weights", err)
	}
	path := filepath.Join(cache, "safednn", "weights", w.Model+".a1_in1k.safetensors")
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	url := "https://huggingface.co/timm/" + w.Model + ".a1_in1k/resolve/main/model.safetensors"
	if err := download(ctx, url, checksums[w.Model], path); err != nil {
		return "", fmt.Errorf("downloading %s: %w; try again, or give a file with -weights", url, err)
	}
	return path, nil
}

// download makes the file appear only when it is whole and right.
func download(ctx context.Context, url, checksum, path string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close() //nolint:errcheck // it is only read
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("the server answered %q", response.Status)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithPermissions(0o666))
	if err != nil {
		return err
	}
	defer file.Cleanup() //nolint:errcheck // it only removes what a failed download leaves
	hash, bar := sha256.New(), progressbar.DefaultBytes(response.ContentLength, filepath.Base(path))
	if _, err := io.Copy(io.MultiWriter(file, hash, bar), response.Body); err != nil {
		return err
	}
	if got := fmt.Sprintf("%x", hash.Sum(nil)); got != checksum {
		return fmt.Errorf("its SHA-256 is %s, not %s", got, checksum)
	}
	return file.CloseAtomicallyReplace()
}
