// Package cuda stands for the CUDA binding that a program with its own kernels already has, such as gorgonia.org/cu.
// It has only what the examples need. Every call takes the context in which to work.
package cuda

import (
	"fmt"
	"unsafe"
)

// Kernel is a function on the GPU.
type Kernel struct{ context, function uintptr }

// Load compiles PTX and returns one of its entries.
func Load(context uintptr, ptx, entry string) (Kernel, error) {
	k := Kernel{context: context}
	err := check("loading "+entry, load(context, ptx, entry, &k.function))
	return k, err
}

// Launch queues at least n threads. The kernel's one parameter is an array of the arguments.
func (k Kernel) Launch(stream uintptr, n int, args ...uintptr) error {
	const block = 256
	return check("launching a kernel", launch(k.context, k.function, stream, (n+block-1)/block, block, unsafe.Pointer(&args[0])))
}

// Alloc returns device memory, which lasts as long as the context.
func Alloc(context uintptr, bytes int) (address uintptr, err error) {
	err = check("allocating", alloc(context, bytes, &address))
	return address, err
}

// NewStream returns a stream, which lasts as long as the context.
func NewStream(context uintptr) (stream uintptr, err error) {
	err = check("creating a stream", newStream(context, &stream))
	return stream, err
}

func check(what string, code int) error {
	if code != 0 {
		return fmt.Errorf("%s: CUDA error %d", what, code)
	}
	return nil
}
