package conv_test

import (
	"context"
	"fmt"
	"log"

	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/tensor"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func Example() {
	dev := must(cudnn.Open("cpu"))
	defer dev.Close() //nolint:errcheck // the example has ended
	s := must(dev.NewStream())
	stem := must(conv.NewConv2d(s, 3, 64, 7, conv.Stride(2), conv.Padding(3), conv.Name("stem")))

	pixels := tensor.New(s, tensor.Float32, 1, 32, 32, 3)
	fmt.Println(stem.Forward(s, pixels).Err())
	fmt.Println(stem.Forward(s, pixels.Permute(0, 3, 1, 2)).Shape())
	// Output:
	// conv2d "stem": input [1 32 32 3] has 32 channels, weight [64 3 7 7] wants 3: the input looks like N,H,W,C; use x.Permute(0, 3, 1, 2)
	// [1 64 16 16]
}

func ExampleLayer_Train() {
	dev := must(cudnn.Open("cpu"))
	defer dev.Close() //nolint:errcheck // the example has ended
	s := must(dev.NewStream())
	layer := must(conv.NewConv1d(s, 1, 1, 2))

	y, saved := layer.Train(s, tensor.FromSlice(s, []float32{1, 2, 3, 4}, 1, 1, 4))
	dy := tensor.Full(s, tensor.Float32, 1, y.Shape()...)
	if err := layer.BackwardInto(s, saved, dy, nil); err != nil {
		log.Fatal(err)
	}
	fmt.Println(must(tensor.ToSlice[float32](context.Background(), s, layer.Weight.Grad())))
	// Output: [6 9]
}

func ExampleForward() {
	dev := must(cudnn.Open("cpu"))
	defer dev.Close() //nolint:errcheck // the example has ended
	s := must(dev.NewStream())
	x := tensor.FromSlice(s, []float32{1, 4, 9, 16}, 1, 1, 4)
	w := tensor.FromSlice(s, []float32{-1, 1}, 1, 1, 2)

	cfg := conv.Config{Name: "difference", Padding: []int{1}, PaddingEnd: []int{0}}
	y := tensor.New(s, tensor.Float32, must(conv.OutputShape(x.Shape(), w.Shape(), cfg))...)
	if err := conv.Forward(s, y, x, w, cfg); err != nil {
		log.Fatal(err)
	}
	fmt.Println(must(tensor.ToSlice[float32](context.Background(), s, y)))
	// Output: [1 3 5 7]
}

func ExampleOutputShape() {
	cfg := conv.Config{Transposed: true, Stride: []int{2}, Padding: []int{1}, OutputPadding: []int{1}}
	fmt.Println(conv.OutputShape([]int{8, 64, 28, 28}, []int{64, 32, 3, 3}, cfg))
	// Output: [8 32 56 56] <nil>
}
