package tensor

import (
	"bufio"
	"bytes"
	"context"
	"maps"
	"math"
	"os"
	"slices"
	"unicode/utf8"

	"github.com/google/renameio/v2"
	"github.com/nlpodyssey/safetensors"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
)

var fileTypes = map[DType]safetensors.DType{
	Float32: safetensors.F32, Float16: safetensors.F16, BFloat16: safetensors.BF16, Float64: safetensors.F64,
	Uint8: safetensors.U8, Int32: safetensors.I32, Int64: safetensors.I64,
}

// File is the contents of a safetensors file.
type File struct {
	Tensors  map[string]*Tensor
	Metadata map[string]string
}

// Load reads a safetensors file onto q's device, as channels-first tensors. Booleans become [Uint8].
// If it fails, it leaves nothing allocated.
func Load(q cudnn.Queue, path string) (File, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return File{}, errs.New(errs.ErrArgument, "load: %w", err)
	}
	n, header, err := safetensors.ReadMetadata(data)
	if err != nil {
		return File{}, errs.New(errs.ErrArgument, "load %q: %s (%w)", path, diagnose(data), err)
	}
	f := File{Tensors: map[string]*Tensor{}, Metadata: header.Metadata()}
	infos := header.Tensors()
	for _, name := range slices.Sorted(maps.Keys(infos)) {
		t := loadOne(q, path, name, infos[name], data[8+n:])
		if err := t.Err(); err != nil {
			for _, loaded := range f.Tensors {
				loaded.Free()
			}
			return File{}, err
		}
		f.Tensors[name] = t
	}
	return f, nil
}

func loadOne(q cudnn.Queue, path, name string, info *safetensors.TensorInfo, data []byte) *Tensor {
	if info.DataOffsets[1] > uint64(len(data)) {
		return Failed(q, errs.New(errs.ErrArgument, "load %q: the file is damaged: tensor %q lies past its end", path, name))
	}
	shape := make([]int, len(info.Shape))
	for i, size := range info.Shape {
		shape[i] = int(min(size, math.MaxInt))
	}
	for dtype, stored := range fileTypes {
		if stored == info.DType || dtype == Uint8 && info.DType == safetensors.BOOL {
			if _, e := op.NewDesc(dtype, ChannelsFirst, shape); e != nil {
				return Failed(q, errs.New(e.Kind, "load %q: tensor %q: %s", path, name, e.Message))
			}
			return upload(q, data[info.DataOffsets[0]:info.DataOffsets[1]], dtype, ChannelsFirst, shape)
		}
	}
	return Failed(q, errs.New(errs.ErrDType, "load %q: tensor %q is %v: save it as a float type, uint8, int32 or int64", path, name, info.DType))
}

// diagnose says what a file that does not parse probably is.
func diagnose(data []byte) string {
	starts := func(prefix string) bool { return bytes.HasPrefix(data, []byte(prefix)) }
	switch {
	case len(data) == 0:
		return "the file is empty"
	case len(data) > 8 && data[8] == '{':
		return "the file is cut short or damaged, or has a dtype that is not supported: write or download it again"
	case starts("PK\x03\x04"), starts("\x80"):
		return "this is a zip or pickle file, as torch.save writes: convert it with safetensors.torch.save_file(state_dict, path)"
	case starts("version https://git-lfs"):
		return "this is a Git LFS pointer, not the data: run git lfs pull"
	case starts("\x1f\x8b"):
		return "the file is compressed: gunzip it first"
	case starts("<"):
		return "this is a web page, not the data: download the raw file"
	}
	return "this is not a safetensors file"
}

// Save waits for the tensors and writes them as a safetensors file, each dense and in logical order.
// The file is replaced atomically: a failure, or a crash, leaves the old one whole.
func Save(ctx context.Context, q cudnn.Queue, path string, f File) error {
	views := map[string]stored{}
	for name, t := range f.Tensors {
		if name == "__metadata__" {
			return errs.New(errs.ErrArgument, "save %q: the format reserves the name %q", path, name)
		}
		if !utf8.ValidString(name) {
			return errs.New(errs.ErrArgument, "save %q: the name %q is not UTF-8, which the format needs", path, name)
		}
		data, err := fetch[byte](ctx, q, t, t.DType())
		if err != nil {
			return err
		}
		views[name] = stored{t, data}
	}
	if err := write(path, views, f.Metadata); err != nil {
		return errs.New(errs.ErrArgument, "save %q: %w", path, err)
	}
	return nil
}

func write(path string, views map[string]stored, metadata map[string]string) error {
	file, err := renameio.NewPendingFile(path, renameio.WithPermissions(0o666), renameio.WithExistingPermissions())
	if err != nil {
		return err
	}
	defer file.Cleanup() //nolint:errcheck // it only removes the temporary file of a failed write
	w := bufio.NewWriter(file)
	if err := safetensors.SerializeToWriter(views, metadata, w); err != nil {
		return err
	}
	if err := w.Flush(); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

// stored is a safetensors.View. The library's own refuses a tensor with no axes.
type stored struct {
	tensor *Tensor
	data   []byte
}

func (s stored) DType() safetensors.DType { return fileTypes[s.tensor.DType()] }
func (s stored) Data() []byte             { return s.data }
func (s stored) DataLen() uint64          { return uint64(len(s.data)) }

func (s stored) Shape() []uint64 {
	shape := []uint64{}
	for _, size := range s.tensor.Shape() {
		shape = append(shape, uint64(size))
	}
	return shape
}
