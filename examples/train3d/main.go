// Train3d teaches three thin 3-D convolutions, 1→8→16→1, to take the noise out of one large volume.
//
//	go run ./examples/train3d [-device D] [-size 248x248x140] [-steps N]
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"

	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/optim"
	"github.com/safednn/safednn/tensor"
)

const (
	gpuSize, cpuSize = "248x248x140", "32x32x20"
	noise            = 0.5 // its standard deviation
)

func main() {
	device := flag.String("device", "auto", "cpu, cuda:N or auto")
	size := flag.String("size", "", "the volume, as `DxHxW` (default "+gpuSize+" on a GPU, "+cpuSize+" on the CPU)")
	steps := flag.Int("steps", 60, "the number of steps")
	flag.Parse()
	if flag.NArg() > 0 || *steps < 1 {
		fmt.Fprintln(os.Stderr, "train3d takes only flags, and at least one step")
		flag.Usage()
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	context.AfterFunc(ctx, stop) // a second Ctrl-C ends the program at once
	if err := run(ctx, *device, *size, *steps, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "train3d:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, device, size string, steps int, stdout io.Writer) (err error) {
	dev, err := cudnn.Open(device)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, dev.Close()) }() // frees everything that follows
	if dev.String() == "cpu" {
		size = cmp.Or(size, cpuSize)
	}
	size = cmp.Or(size, gpuSize)
	var d, h, w int
	if _, err := fmt.Sscanf(size+"\n", "%dx%dx%d\n", &d, &h, &w); err != nil || min(d, h, w) < 1 {
		return fmt.Errorf("the size is %q: give three positive numbers, such as %s", size, gpuSize)
	}
	s, err := dev.NewStream()
	if err != nil {
		return err
	}
	first, err1 := conv.NewConv3d(s, 1, 8, 3, conv.Padding(1), conv.ReLU())
	second, err2 := conv.NewConv3d(s, 8, 16, 3, conv.Padding(1), conv.ReLU())
	third, err3 := conv.NewConv3d(s, 16, 1, 3, conv.Padding(1))
	net := nn.NewSequential(first, second, third)
	adam, err := optim.NewAdam(s, net, optim.LearningRate(0.005))
	if err := cmp.Or(err1, err2, err3, err); err != nil {
		return err
	}

	// The clean volume is smooth: a coarse random one, enlarged.
	coarse := tensor.Randn(s, tensor.Float32, 0, 1, 1, d/8+2, h/8+2, w/8+2)
	clean := nn.Upsample(s, coarse, nn.Resize{Size: []int{d, h, w}, Linear: true})
	step := func(sc *cudnn.Scope, seed uint64) ([]float32, error) {
		noisy := nn.Add(sc, clean, nn.Scale(sc, tensor.Randn(sc, tensor.Float32, seed, 1, 1, d, h, w), noise))
		y, saved := net.Train(sc, noisy)
		loss, grad := nn.MSE(sc, y, clean)
		if err := cmp.Or(ctx.Err(), adam.ZeroGrad(sc), net.BackwardInto(sc, saved, grad, nil)); err != nil {
			return nil, err
		}
		if err := adam.Step(sc); err != nil {
			return nil, err
		}
		return tensor.ToSlice[float32](ctx, sc, loss)
	}

	fmt.Fprintf(stdout, "training on %v with a volume of %s; the noisy input has the loss %g\n", dev, size, noise*noise)
	for i := 1; i <= steps; i++ {
		sc := s.Scope()
		loss, err := step(sc, uint64(i))
		if err := cmp.Or(err, sc.Close()); err != nil {
			return err
		}
		if i == 1 || i%10 == 0 || i == steps {
			fmt.Fprintf(stdout, "step %d: loss %.4f\n", i, loss[0])
		}
	}
	fmt.Fprintf(stdout, "peak memory %d MiB\n", dev.Stats().Peak>>20)
	return nil
}
