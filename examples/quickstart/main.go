// Quickstart runs Conv2d, BatchNorm and Conv3d on the best device there is, then makes a mistake and shows the error.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/safednn/safednn/batchnorm"
	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

func main() {
	if err := run(context.Background(), os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "quickstart:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, out io.Writer) (err error) {
	dev, err := cudnn.Open("auto")
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, dev.Close()) }()
	fmt.Fprintf(out, "device %v: %s\n\n", dev, dev.Info().Reason)
	s, err := dev.NewStream()
	if err != nil {
		return err
	}

	stem, err := conv.NewConv2d(s, 3, 64, 7, conv.Stride(2), conv.Padding(3), conv.Name("stem"))
	if err != nil {
		return err
	}
	norm, err := batchnorm.New2d(s, 64)
	if err != nil {
		return err
	}
	cube, err := conv.NewConv3d(s, 1, 8, 3, conv.Padding(1))
	if err != nil {
		return err
	}

	sc := s.Scope() // Close frees every tensor that is made through it
	defer func() { err = cmp.Or(err, sc.Close()) }()
	show := func(title string, x, y *tensor.Tensor) error {
		var mean [1]float32
		// A failed layer's result carries its error down the chain, so this one check covers them all.
		if err := tensor.CopyTo(ctx, sc, mean[:], nn.Mean(sc, y)); err != nil {
			return err
		}
		fmt.Fprintf(out, "%-23s  %v -> %v, mean %.3f\n", title, x.Shape(), y.Shape(), mean[0])
		return nil
	}

	image := tensor.Randn(sc, tensor.Float32, 1, 1, 3, 224, 224) // the seed, then N, C, H, W
	if err := show("Conv2d, BatchNorm, ReLU", image, nn.ReLU(sc, norm.Forward(sc, stem.Forward(sc, image)))); err != nil {
		return err
	}
	volume := tensor.Randn(sc, tensor.Float32, 2, 1, 1, 32, 32, 32)
	if err := show("Conv3d", volume, cube.Forward(sc, volume)); err != nil {
		return err
	}

	fmt.Fprintln(out, "\nNow a mistake, on purpose: the channels come last, as an image decoder gives them.")
	pixels := tensor.Randn(sc, tensor.Float32, 3, 1, 224, 224, 3)
	err = nn.ReLU(sc, norm.Forward(sc, stem.Forward(sc, pixels))).Err()
	mistake, ok := errors.AsType[*cudnn.Error](err)
	if !ok || !errors.Is(err, cudnn.ErrShape) {
		return cmp.Or(err, errors.New("the mistake was not noticed"))
	}
	fmt.Fprintf(out, "\n%s\n\n", mistake.Report())
	return show("With that fix", pixels, stem.Forward(sc, pixels.Permute(0, 3, 1, 2)))
}
