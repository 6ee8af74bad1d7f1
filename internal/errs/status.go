package errs

import "fmt"

// Status is a cuDNN status code. It is an error, so that errors.Is can match it.
type Status int

// CUDAError is a CUDA driver error code. It is an error, so that errors.Is can match it.
type CUDAError int

// Category returns the general status that s refines.
func (s Status) Category() Status { return s / 1000 * 1000 }

func (s Status) Error() string { return fmt.Sprintf("cuDNN status %d", int(s)) }

func (c CUDAError) Error() string { return fmt.Sprintf("CUDA error %d", int(c)) }
