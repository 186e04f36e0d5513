// Buffers and layouts, and the C memory that holds their descriptions during a call.

package anyccl

// #include <anyccl.h>
// #include <stdlib.h>
import "C"

import (
	"runtime"
	"unsafe"
)

// Float16 holds the bits of an IEEE half-precision number.
type Float16 uint16

// BFloat16 holds the bits of a bfloat16 number.
type BFloat16 uint16

// Float8E4M3 holds the bits of an 8-bit float with 3 bits of mantissa and no infinity.
type Float8E4M3 uint8

// Float8E5M2 holds the bits of an 8-bit float with 2 bits of mantissa.
type Float8E5M2 uint8

// Element is a type that buffers can hold.
type Element interface {
	int8 | uint8 | int16 | uint16 | int32 | uint32 | int64 | uint64 | Float16 | BFloat16 | float32 | float64 |
		Float8E4M3 | Float8E5M2
}

// Buffer is a run of elements in memory. Pass the zero Buffer for one that this rank does not need.
//
// A call's input and output are apart, or in place: the same, or the smaller is the rank's own block of the larger.
type Buffer struct {
	host unsafe.Pointer
	// These are integers, since the garbage collector takes a small pointer, such as a special stream's handle, for
	// corruption.
	device, stream uintptr
	count          int
	dtype          C.anyccl_dtype
	memory         C.anyccl_memory
}

// Host describes a slice.
func Host[T Element](elements []T) Buffer {
	return Buffer{host: unsafe.Pointer(unsafe.SliceData(elements)), count: len(elements), dtype: dtypeOf[T]()}
}

// CUDA describes count elements of CUDA memory, used on a cudaStream_t. Zero is the default stream. The per-thread
// default stream makes sense only under runtime.LockOSThread.
func CUDA[T Element](address uintptr, count int, stream uintptr) Buffer {
	return Buffer{device: address, stream: stream, count: count, dtype: dtypeOf[T](), memory: C.ANYCCL_CUDA}
}

// ROCm is as CUDA, with a hipStream_t.
func ROCm[T Element](address uintptr, count int, stream uintptr) Buffer {
	return Buffer{device: address, stream: stream, count: count, dtype: dtypeOf[T](), memory: C.ANYCCL_ROCM}
}

func dtypeOf[T Element]() C.anyccl_dtype {
	switch any(*new(T)).(type) {
	case int8:
		return C.ANYCCL_I8
	case uint8:
		return C.ANYCCL_U8
	case int16:
		return C.ANYCCL_I16
	case uint16:
		return C.ANYCCL_U16
	case int32:
		return C.ANYCCL_I32
	case uint32:
		return C.ANYCCL_U32
	case int64:
		return C.ANYCCL_I64
	case uint64:
		return C.ANYCCL_U64
	case Float8E4M3:
		return C.ANYCCL_F8E4M3
	case Float8E5M2:
		return C.ANYCCL_F8E5M2
	case Float16:
		return C.ANYCCL_F16
	case BFloat16:
		return C.ANYCCL_BF16
	case float32:
		return C.ANYCCL_F32
	case float64:
		return C.ANYCCL_F64
	default:
		panic("anyccl: an Element has no case in dtypeOf")
	}
}

// Layout divides a buffer into one block for each rank, in elements. Where only the root needs a layout, other ranks
// may pass the zero Layout.
type Layout struct {
	// Counts has the length of each block.
	Counts []int
	// Offsets has the start of each block. If it is nil, the blocks lie back to back and fill the buffer.
	Offsets []int
}

// arena holds the arguments of one call in C memory, and pins the slices that they point to.
type arena struct {
	pins   runtime.Pinner
	blocks []unsafe.Pointer
}

func allocate[T any](a *arena, count int) []T {
	size := C.size_t(max(count, 1)) * C.size_t(unsafe.Sizeof(*new(T)))
	// Go's own version of malloc never returns nil.
	block := C.malloc(size)
	clear(unsafe.Slice((*byte)(block), size))
	a.blocks = append(a.blocks, block)
	return unsafe.Slice((*T)(block), count)
}

func (a *arena) release() {
	for _, block := range a.blocks {
		C.free(block)
	}
	a.pins.Unpin()
}

func (a *arena) buffer(b Buffer) *C.anyccl_buffer {
	if b == (Buffer{}) {
		return nil
	}
	address := b.device
	if b.host != nil && b.count > 0 {
		a.pins.Pin(b.host)
		address = uintptr(b.host)
	}
	made := &allocate[C.anyccl_buffer](a, 1)[0]
	made.size, made.count, made.dtype, made.memory = C.sizeof_anyccl_buffer, C.size_t(b.count), b.dtype, b.memory
	*(*uintptr)(unsafe.Pointer(&made.data)), *(*uintptr)(unsafe.Pointer(&made.stream)) = address, b.stream
	return made
}

// sizes copies numbers to C memory. A negative number becomes one that is too large, which the library refuses.
func (a *arena) sizes(numbers []int) *C.size_t {
	made := allocate[C.size_t](a, len(numbers))
	for index, number := range numbers {
		made[index] = C.size_t(number)
	}
	return unsafe.SliceData(made)
}

func (a *arena) layout(l Layout) *C.anyccl_layout {
	made := &allocate[C.anyccl_layout](a, 1)[0]
	made.size, made.counts, made.ranks = C.sizeof_anyccl_layout, a.sizes(l.Counts), C.size_t(len(l.Counts))
	if l.Offsets != nil {
		made.offsets = a.sizes(l.Offsets)
		// C has one length for both arrays. If theirs differ, a length of zero makes the library refuse the call.
		if len(l.Offsets) != len(l.Counts) {
			made.ranks = 0
		}
	}
	return made
}

func (a *arena) text(text string) *C.char {
	made := C.CString(text)
	a.blocks = append(a.blocks, unsafe.Pointer(made))
	return made
}
