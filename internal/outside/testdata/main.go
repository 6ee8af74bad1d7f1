// A program in a module of its own, which prints its device and one convolution.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/tensor"
)

func main() {
	dev, err := cudnn.Open("auto")
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	s, err := dev.NewStream()
	if err != nil {
		log.Fatal(err)
	}
	x := tensor.FromSlice(s, []float32{1, 2, 3, 4, 5, 6, 7, 8, 9}, 1, 1, 3, 3)
	w := tensor.FromSlice(s, []float32{1, 10, 100, 1000}, 1, 1, 2, 2)
	y := tensor.New(s, tensor.Float32, 1, 1, 2, 2)
	if err := conv.Forward(s, y, x, w, conv.Config{}); err != nil {
		log.Fatal(err)
	}
	values, err := tensor.ToSlice[float32](context.Background(), s, y)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(dev, values)
}
