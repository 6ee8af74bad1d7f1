package main

import (
	"bufio"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
)

const (
	side      = 28
	area      = side * side
	classes   = 10
	maxImages = 1 << 20
)

type dataset struct{ pixels, labels []uint8 }

// readDataset reads the images and labels of "train" or "t10k".
func readDataset(dir, name string) (*dataset, error) {
	imagePath, labelPath := filepath.Join(dir, name+"-images-idx3-ubyte"), filepath.Join(dir, name+"-labels-idx1-ubyte")
	pixels, err := readIDX(imagePath, side, side)
	if err != nil {
		return nil, err
	}
	labels, err := readIDX(labelPath)
	if err != nil {
		return nil, err
	}
	if len(pixels) != len(labels)*area {
		return nil, fmt.Errorf("%q has %d images, but %q has %d labels", imagePath, len(pixels)/area, labelPath, len(labels))
	}
	if i := slices.IndexFunc(labels, func(label uint8) bool { return label >= classes }); i >= 0 {
		return nil, fmt.Errorf("%q: label %d is %d, and the classes are 0 to %d", labelPath, i, labels[i], classes-1)
	}
	return &dataset{pixels, labels}, nil
}

// readIDX reads path, or else path.gz: an IDX file of bytes, whose items have the given shape.
func readIDX(path string, item ...uint32) ([]uint8, error) {
	file, err := os.Open(path)
	if errors.Is(err, os.ErrNotExist) {
		file, err = os.Open(path + ".gz")
	}
	if errors.Is(err, os.ErrNotExist) {
		return nil, fmt.Errorf("there is no %q, with or without .gz: install Debian's dataset-fashion-mnist, or name the files' folder with -data", path)
	}
	if err != nil {
		return nil, err
	}
	defer file.Close() //nolint:errcheck // it was only read
	data, err := decodeIDX(bufio.NewReader(file), item)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = errors.New("the file is cut short: download it again")
	}
	if err != nil {
		return nil, fmt.Errorf("%q: %w", file.Name(), err)
	}
	return data, nil
}

func decodeIDX(file *bufio.Reader, item []uint32) (data []uint8, err error) {
	var r io.Reader = file
	if magic, _ := file.Peek(2); string(magic) == "\x1f\x8b" { // by content, as browsers unpack downloads and keep the name
		if r, err = gzip.NewReader(file); err != nil {
			return nil, err
		}
	}
	header := make([]uint32, 2+len(item))
	if err := binary.Read(r, binary.BigEndian, header); err != nil {
		return nil, err
	}
	size := int(header[1])
	switch magic := uint32(0x801 + len(item)); {
	case header[0] != magic:
		return nil, fmt.Errorf("it starts with %#08x, and an IDX file of this kind with %#08x", header[0], magic)
	case !slices.Equal(header[2:], item):
		return nil, fmt.Errorf("its images are %v, not %v", header[2:], item)
	case size == 0 || size > maxImages:
		return nil, fmt.Errorf("it has %d items, and must have 1 to %d", size, maxImages)
	}
	for _, n := range item {
		size *= int(n)
	}
	switch data, err = io.ReadAll(io.LimitReader(r, int64(size)+1)); { // reaching the end checks gzip's checksum
	case err != nil:
		return nil, err
	case len(data) < size:
		return nil, io.ErrUnexpectedEOF
	case len(data) > size:
		return nil, fmt.Errorf("it is longer than the %d items that its header promises", header[1])
	}
	return data, nil
}

// sampler makes training batches. Each depends only on its step, so a resumed run sees the same ones.
type sampler struct {
	data   *dataset
	epoch  int
	order  []int
	images [batchSize * area]uint8
	labels [batchSize]uint8
}

// batch returns shuffled images, each mirrored or not and moved by up to a pixel. They last until its next call.
func (s *sampler) batch(step int) (images, labels []uint8) {
	random := rand.New(rand.NewPCG(1, uint64(step)))
	clear(s.images[:])
	for i := range batchSize {
		at, n := step*batchSize+i, len(s.data.labels)
		if s.order == nil || s.epoch != at/n {
			s.epoch = at / n
			s.order = rand.New(rand.NewPCG(0, uint64(s.epoch))).Perm(n)
		}
		index := s.order[at%n]
		s.labels[i] = s.data.labels[index]
		from, to := s.data.pixels[index*area:][:area], s.images[i*area:][:area]
		right, down, mirror := random.IntN(3)-1, random.IntN(3)-1, random.IntN(2) == 0
		for y := max(down, 0); y < side+min(down, 0); y++ {
			row := to[y*side:][:side]
			copy(row[max(right, 0):], from[(y-down)*side:][max(-right, 0):side])
			if mirror {
				slices.Reverse(row)
			}
		}
	}
	return s.images[:], s.labels[:]
}
