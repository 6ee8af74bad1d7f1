package testfault

import (
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/tensor"
)

func ordinal(t testing.TB, dev *cudnn.Device) (n int32) {
	require.NoError(t, call(dev.Info().Context, "cuCtxGetDevice", uintptr(unsafe.Pointer(&n))))
	return n
}

// NewContext returns another context on dev's GPU. Like the streams and memory below, it ends with the test,
// which fails if somebody else has destroyed it.
func NewContext(t testing.TB, dev *cudnn.Device) (context uintptr) {
	t.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	require.NoError(t, call(0, "cuCtxCreate_v2", uintptr(unsafe.Pointer(&context)), 0, uintptr(ordinal(t, dev))))
	require.NoError(t, call(0, "cuCtxPopCurrent_v2", uintptr(unsafe.Pointer(&context))))
	t.Cleanup(func() { assert.NoError(t, call(0, "cuCtxDestroy_v2", context)) })
	return context
}

// NewStream returns a stream of a context.
func NewStream(t testing.TB, context uintptr) (stream uintptr) {
	t.Helper()
	const nonBlocking = 1
	require.NoError(t, call(context, "cuStreamCreate", uintptr(unsafe.Pointer(&stream)), nonBlocking))
	t.Cleanup(func() { assert.NoError(t, call(context, "cuStreamDestroy_v2", stream)) })
	return stream
}

// Alloc returns device memory of a context.
func Alloc(t testing.TB, context uintptr, bytes int) (address uintptr) {
	t.Helper()
	require.NoError(t, call(context, "cuMemAlloc_v2", uintptr(unsafe.Pointer(&address)), uintptr(bytes)))
	t.Cleanup(func() { assert.NoError(t, call(context, "cuMemFree_v2", address)) })
	return address
}

// Read copies n values from device memory, waiting for no stream but the default one.
func Read(t testing.TB, context, address uintptr, n int) []float32 {
	t.Helper()
	values := make([]float32, n)
	require.NoError(t, call(context, "cuMemcpyDtoH_v2", uintptr(unsafe.Pointer(&values[0])), address, uintptr(4*n)))
	return values
}

// Wrapped returns a float32 tensor of at most 2 MiB over mapped memory, and a function that unmaps it
// inside [Isolate].
func Wrapped(t testing.TB, q cudnn.Queue, shape ...int) (x *tensor.Tensor, unmap func()) {
	t.Helper()
	const bytes, pinned, onDevice, readWrite = 2 << 20, 1, 1, 3
	context, gpu := q.Device().Info().Context, ordinal(t, q.Device())
	properties := [8]int32{pinned, 0, onDevice, gpu} // CUmemAllocationProp
	access := [3]int32{onDevice, gpu, readWrite}     // CUmemAccessDesc
	var address, memory uintptr
	require.NoError(t, call(context, "cuMemAddressReserve", uintptr(unsafe.Pointer(&address)), bytes, 0, 0, 0))
	require.NoError(t, call(context, "cuMemCreate", uintptr(unsafe.Pointer(&memory)), bytes, uintptr(unsafe.Pointer(&properties)), 0))
	require.NoError(t, call(context, "cuMemMap", address, bytes, 0, memory, 0))
	require.NoError(t, call(context, "cuMemSetAccess", address, bytes, uintptr(unsafe.Pointer(&access)), 1))
	return tensor.Wrap(q, address, tensor.Float32, tensor.ChannelsFirst, shape...), func() {
		require.NoError(t, IllegalAddress.permitted())
		require.NoError(t, call(context, "cuMemUnmap", address, bytes))
		require.NoError(t, call(context, "cuMemRelease", memory))
	}
}

// Owned is [Wrapped] for the library's own memory, which unmap frees behind its back. The tensor lies in the middle
// of a large block, as the driver's pool unmaps only chunks that are wholly free.
func Owned(t testing.TB, q cudnn.Queue, shape ...int) (x *tensor.Tensor, unmap func()) {
	t.Helper()
	const half, poolAttribute = 16 << 20, 17
	block, n := tensor.Empty(q, tensor.Float32, tensor.ChannelsFirst, 2*half), 1
	for _, size := range shape {
		n *= size
	}
	return block.Slice(0, half, half+n).Reshape(shape...), func() {
		require.NoError(t, IllegalAddress.permitted())
		var pool uintptr
		context := q.Device().Info().Context
		err := call(context, "cuPointerGetAttribute", uintptr(unsafe.Pointer(&pool)), poolAttribute, block.Address())
		if pool == 0 { // the GPU has no pools, or imitates that
			require.NoError(t, call(context, "cuMemFree_v2", block.Address()))
			return
		}
		require.NoError(t, err)
		require.NoError(t, call(context, "cuMemFreeAsync", block.Address(), 0))
		require.NoError(t, call(context, "cuCtxSynchronize"))
		require.NoError(t, call(context, "cuMemPoolTrimTo", pool, 0))
	}
}
