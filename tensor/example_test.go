package tensor_test

import (
	"context"
	"fmt"
	"log"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/tensor"
)

// open returns a stream on the CPU. Programs open "auto", and close the device.
func open() *cudnn.Stream {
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

func Example() {
	s := open()
	x := tensor.FromSlice(s, []float32{1, 2, 3, 4, 5, 6}, 2, 3)
	fmt.Println(tensor.Cast(s, x.Slice(1, 1, 3), tensor.Float16))
	// Output:
	// float16 [2 2] on cpu
	// [[2 3]
	//  [5 6]]
}

// Pixels in N,H,W,C order become a channels-last input without a copy.
func ExampleTensor_Permute() {
	pixels := make([]uint8, 224*224*3)
	x := tensor.FromSlice(open(), pixels, 1, 224, 224, 3).Permute(0, 3, 1, 2)
	fmt.Println(x.Shape(), x.Layout())
	// Output: [1 3 224 224] channels_last
}

// A chain needs one check, which gives its first error.
func ExampleToSlice() {
	s := open()
	x := tensor.New(s, tensor.Float32, 2, 3).Reshape(4, -1)
	_, err := tensor.ToSlice[float32](context.Background(), s, tensor.Clone(s, x.Permute(1, 0)))
	fmt.Println(err)
	// Output: reshape: [2 3] has 6 elements, which do not fill the shape [4 -1]
}

func ExampleKeep() {
	sc := open().Scope()
	x := tensor.Full(sc, tensor.Float32, 0.5, 2)
	y := tensor.Keep(sc, tensor.Clone(sc, x))
	if err := sc.Close(); err != nil {
		log.Fatal(err)
	}
	fmt.Println(x.Err())
	fmt.Println(y)
	// Output:
	// the tensor [2] was freed when its scope closed: call tensor.Keep on it first
	// float32 [2] on cpu
	// [0.5 0.5]
}
