package optim_test

import (
	"cmp"
	"context"
	"fmt"
	"log"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/optim"
	"github.com/safednn/safednn/tensor"
)

// This fits the line y = 2x + 1.
func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	dev, err := cudnn.Open("cpu")
	check(err)
	defer func() { check(dev.Close()) }()
	s, err := dev.NewStream()
	check(err)
	line, err := nn.NewLinear(s, 1, 1)
	check(err)
	sgd, err := optim.NewSGD(s, line, optim.LearningRate(0.1), optim.Momentum(0.5))
	check(err)

	x, target := tensor.FromSlice(s, []float32{-1, 0, 1, 2}, 4, 1), tensor.FromSlice(s, []float32{-1, 1, 3, 5}, 4, 1)
	for range 100 {
		sc := s.Scope()
		y, saved := line.Train(sc, x)
		_, grad := nn.MSE(sc, y, target)
		check(cmp.Or(sgd.ZeroGrad(sc), line.Backward(sc, saved, grad).Err()))
		check(cmp.Or(sgd.Step(sc), sc.Close()))
	}

	y, err := tensor.ToSlice[float32](context.Background(), s, line.Forward(s, tensor.FromSlice(s, []float32{10}, 1, 1)))
	check(err)
	fmt.Printf("%.2f\n", y)
	// Output: [21.00]
}
