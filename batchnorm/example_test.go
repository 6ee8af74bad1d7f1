package batchnorm_test

import (
	"context"
	"fmt"
	"log"

	"github.com/safednn/safednn/batchnorm"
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
	bn := must(batchnorm.New1d(s, 1))
	x := tensor.FromSlice(s, []float32{8, 12}, 2, 1)

	y, _ := bn.Train(s, x)
	for _, t := range []*tensor.Tensor{y, bn.RunningMean.Value(), bn.RunningVar.Value(), bn.Forward(s, x)} {
		fmt.Printf("%.2f\n", must(tensor.ToSlice[float32](context.Background(), s, t)))
	}
	// Output:
	// [-1.00 1.00]
	// [1.00]
	// [1.70]
	// [5.37 8.44]
}

func ExampleFold() {
	dev := must(cudnn.Open("cpu"))
	defer dev.Close() //nolint:errcheck // the example has ended
	s := must(dev.NewStream())
	c := must(conv.NewConv2d(s, 3, 8, 3, conv.Bias(false)))
	bn := must(batchnorm.New2d(s, 8, batchnorm.ReLU()))

	fused := must(batchnorm.Fold(s, c, bn, conv.DType(tensor.Float16), conv.Layout(tensor.ChannelsLast)))
	fmt.Println(fused.Weight.Value().DType(), fused.Bias.Value().Shape(), fused.Config().ReLU)
	// Output: float16 [8] true
}
