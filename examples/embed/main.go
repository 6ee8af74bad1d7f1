// Embed is a toy framework on top of safednn, and a program that uses it. The framework has its own allocator, stream
// and kernel, and calls the function forms for both passes. An error names the user's line, not the framework's.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"

	"github.com/safednn/safednn/cudnn"
)

func main() {
	if err := run(context.Background(), os.Stdout, "auto"); err != nil {
		log.Fatalf("%+v", err)
	}
}

func run(ctx context.Context, w io.Writer, device string) (err error) {
	dev, err := cudnn.Open(device, cudnn.WorkspaceLimit(16<<20), cudnn.Tuning(cudnn.HeuristicsOnly))
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, dev.Close()) }()
	s, err := NewSession(dev)
	if err != nil {
		return err
	}

	// The network learns to return its input.
	r := rand.New(rand.NewPCG(1, 2))
	images := s.Data(noise(r, 4*3*8*8, 1), 4, 3, 8, 8)
	first, second := s.Parameter(noise(r, 16*3*3*3, 0.05), 16, 3, 3, 3), s.Parameter(noise(r, 3*16, 0.05), 3, 16, 1, 1)
	network := func() *Var { return s.Conv("decode", s.NormReLU("norm", s.Conv("encode", images, first)), second) }
	for step := range 61 {
		loss, err := s.Step(ctx, 0.2, network, images)
		if err != nil {
			return err
		}
		if step%20 == 0 {
			fmt.Fprintf(w, "%s  step %2d  loss %.3f\n", dev, step, loss)
		}
	}

	_, err = s.Step(ctx, 0.2, func() *Var { return s.Conv("mistake", images, second) }, images)
	e, ok := errors.AsType[*cudnn.Error](err)
	if !ok || !errors.Is(e, cudnn.ErrShape) {
		return cmp.Or(err, errors.New("the mistake was not refused"))
	}
	fmt.Fprintf(w, "%s: %v\n", e.Site, e)
	return nil
}

func noise(r *rand.Rand, n int, deviation float64) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(r.NormFloat64() * deviation)
	}
	return values
}
