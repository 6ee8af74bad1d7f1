package cudnn_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/tensor"
)

func Example() {
	dev, err := cudnn.Open("cpu") // or "auto", for the GPU if there is one
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close() //nolint:errcheck // the work's errors are read below
	s, err := dev.NewStream()
	if err != nil {
		log.Fatal(err)
	}
	sc := s.Scope()
	defer sc.Close() //nolint:errcheck // likewise

	x := tensor.FromSlice(sc, []float32{1, 2, 4, 8}, 1, 1, 4)
	w := tensor.FromSlice(sc, []float32{-1, 1}, 1, 1, 2)
	y := tensor.New(sc, tensor.Float32, 1, 1, 3)
	if err := conv.Forward(sc, y, x, w, conv.Config{}); err != nil {
		log.Fatal(err)
	}
	fmt.Println(tensor.ToSlice[float32](context.Background(), sc, y))
	// Output: [1 2 4] <nil>
}

func cpuStream() *cudnn.Stream {
	dev, err := cudnn.Open("cpu")
	if err != nil {
		log.Fatal(err)
	}
	s, err := dev.NewStream()
	if err != nil {
		log.Fatal(err)
	}
	return s
}

func ExampleError() {
	s := cpuStream()
	stem, err := conv.NewConv2d(s, 3, 64, 7, conv.Stride(2), conv.Name("stem"))
	if err != nil {
		log.Fatal(err)
	}
	err = stem.Forward(s, tensor.New(s, tensor.Float32, 1, 224, 224, 3)).Err()
	fmt.Println(err)
	if e, ok := errors.AsType[*cudnn.Error](err); ok && errors.Is(err, cudnn.ErrShape) {
		fmt.Println(e.Name, e.Convolution.Stride)
	}
	// Output:
	// conv2d "stem": input [1 224 224 3] has 224 channels, weight [64 3 7 7] wants 3: the input looks like N,H,W,C; use x.Permute(0, 3, 1, 2)
	// stem [2 2]
}

func ExampleStream_Capture() {
	s := cpuStream()
	x := tensor.New(s, tensor.Float32, 2)
	var y *tensor.Tensor
	g, err := s.Capture("truncate", func(sc *cudnn.Scope) error {
		y = tensor.Cast(sc, x, tensor.Int32)
		return y.Err()
	})
	if err != nil {
		log.Fatal(err)
	}
	for _, input := range [][]float32{{1.5, 2.5}, {-3.5, 4.5}} {
		if err := errors.Join(tensor.CopyFrom(s, x, input), g.Launch()); err != nil {
			log.Fatal(err)
		}
		fmt.Println(tensor.ToSlice[int](context.Background(), s, y))
	}
	// Output:
	// [1 2] <nil>
	// [-3 4] <nil>
}

func ExamplePool() {
	pool, err := cpuStream().Device().NewPool(4)
	if err != nil {
		log.Fatal(err)
	}
	ctx, out := context.Background(), make([]float32, 2)
	err = pool.Do(ctx, func(sc *cudnn.Scope) error { // from any number of goroutines
		return tensor.CopyTo(ctx, sc, out, tensor.Full(sc, tensor.Float16, 0.5, 2))
	})
	fmt.Println(out, err, pool.Close())
	// Output: [0.5 0.5] <nil> <nil>
}
