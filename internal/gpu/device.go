// Package gpu is the back end on CUDA and cuDNN.
package gpu

import (
	"github.com/safednn/safednn/internal/backend"
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/gpu/kernels"
)

// Open makes a device of a context.
func Open(driver.Context, kernels.Lowerer, backend.Config) (backend.Device, error) {
	return nil, errs.New(errs.ErrNotSupported, "the GPU back end is not built yet")
}
