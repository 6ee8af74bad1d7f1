// Fault shows a GPU fault being traced to its cause. The program's own kernel reads through an index that is out of
// range. CUDA reports that later, to an innocent convolution or batch norm, and the report names the kernel.
package main

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/examples/internal/cuda"
	"github.com/safednn/safednn/tensor"
)

//go:embed gather.ptx
var gatherPTX string

const channels, side = 32, 32

func main() {
	if err := run(os.Stdout, "auto"); err != nil {
		log.Fatalf("%+v", err)
	}
}

func run(w io.Writer, device string) error {
	dev, err := cudnn.Open(device)
	if err != nil {
		return err
	}
	if info := dev.Info(); info.Context == 0 {
		fmt.Fprintf(w, "This example faults a GPU on purpose, and the device is %s (%s).\n", info.Name, info.Reason)
		fmt.Fprintln(w, "On a GPU it runs a gather kernel with a bad index, then convolutions and batch norms,")
		fmt.Fprintln(w, "and prints the report, which names the gather and its line.")
		return dev.Close()
	}
	err = cmp.Or(train(dev), dev.Close())
	if e, ok := errors.AsType[*cudnn.Error](err); ok && e.Fault != nil {
		fmt.Fprintln(w, e.Report())
		return nil
	}
	return cmp.Or(err, errors.New("the bad index did not fault"))
}

type model struct {
	gather cuda.Kernel
	table  *tensor.Tensor
	convs  [32]*conv.Layer
	norms  [32]*batchnorm.Layer
}

// train runs three batches, of which the last has one bad index.
func train(dev *cudnn.Device) error {
	s, err := dev.NewStream()
	if err != nil {
		return err
	}
	m := &model{table: tensor.Randn(s, tensor.Float32, 1, 1000)}
	if m.gather, err = cuda.Load(dev.Info().Context, gatherPTX, "gather"); err != nil {
		return err
	}
	for i := range m.convs {
		if m.convs[i], err = conv.NewConv2d(s, channels, channels, 3, conv.Padding(1), conv.Name(fmt.Sprintf("layer%d.conv", i))); err != nil {
			return err
		}
		if m.norms[i], err = batchnorm.New2d(s, channels, batchnorm.ReLU(), batchnorm.Name(fmt.Sprintf("layer%d.bn", i))); err != nil {
			return err
		}
	}
	labels := make([]int64, channels*side*side)
	for i := range labels {
		labels[i] = int64(i % m.table.Len())
	}
	for batch := 0; batch < 3 && err == nil; batch++ {
		if batch == 2 {
			labels[637] = 1 << 40
		}
		err = m.step(s, labels)
	}
	return err
}

func (m *model) step(s *cudnn.Stream, labels []int64) (err error) {
	sc := s.Scope()
	defer func() { err = cmp.Or(err, sc.Close()) }()
	index, x := tensor.FromSlice(sc, labels), tensor.New(sc, tensor.Float32, 1, channels, side, side)

	kernel := tensor.Kernel{Name: "gather_labels", Reads: []*tensor.Tensor{m.table, index}, Writes: []*tensor.Tensor{x}}
	err = tensor.Launch(sc, kernel, func(raw tensor.Raw) error {
		return m.gather.Launch(raw.Stream, x.Len(), x.Address(), m.table.Address(), index.Address(), uintptr(x.Len()))
	})
	if err != nil {
		return err
	}
	for i := range m.convs {
		x = m.norms[i].Forward(sc, m.convs[i].Forward(sc, x))
	}
	_, err = tensor.ToSlice[float32](context.Background(), sc, x)
	return err
}
