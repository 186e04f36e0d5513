// Package testgpu calls a GPU runtime as a framework would. It is a package because test files cannot use cgo.
package testgpu

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

// All the functions used here take word-sized arguments, and ignore any extra ones.
static int call(const char *library, const char *name, uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d) {
	int (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t) = dlsym(dlopen(library, RTLD_NOW), name);
	return function ? function(a, b, c, d) : -1;
}
*/
import "C"

import (
	"runtime"
	"unsafe"
)

// GPU is a device with a stream, and four float32 in its memory.
type GPU struct {
	Stream, Memory uintptr
	library        string
	isCUDA         bool
	context        uintptr
	staging        unsafe.Pointer
}

func (g *GPU) call(cuda, hip string, words ...uintptr) {
	name := map[bool]string{true: cuda, false: hip}[g.isCUDA]
	library, symbol, w := C.CString(g.library), C.CString(name), append(words, 0, 0, 0)
	defer C.free(unsafe.Pointer(library))
	defer C.free(unsafe.Pointer(symbol))
	if C.call(library, symbol, C.uintptr_t(w[0]), C.uintptr_t(w[1]), C.uintptr_t(w[2]), C.uintptr_t(w[3])) != 0 {
		panic(name + " has failed")
	}
}

func (g *GPU) create(cuda, hip string, argument uintptr) uintptr {
	g.call(cuda, hip, uintptr(g.staging), argument)
	return *(*uintptr)(g.staging)
}

func (g *GPU) enter() func() {
	runtime.LockOSThread()
	g.call("cuCtxSetCurrent", "hipSetDevice", g.context)
	return runtime.UnlockOSThread
}

// Open puts the values on a device.
func Open(library string, isCUDA bool, device int, values [4]float32) *GPU {
	g := &GPU{library: library, isCUDA: isCUDA, context: uintptr(device), staging: C.malloc(16)}
	if isCUDA {
		g.context = g.create("cuDevicePrimaryCtxRetain", "", uintptr(device))
	}
	defer g.enter()()
	g.Stream, g.Memory = g.create("cuStreamCreate", "hipStreamCreateWithFlags", 1), g.create("cuMemAlloc_v2", "hipMalloc", 16)
	*(*[4]float32)(g.staging) = values
	g.call("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync", g.Memory, uintptr(g.staging), 16, g.Stream)
	return g
}

// Read waits for the stream, and returns the values on the device.
func (g *GPU) Read() [4]float32 {
	defer g.enter()()
	g.call("cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync", uintptr(g.staging), g.Memory, 16, g.Stream)
	g.call("cuStreamSynchronize", "hipStreamSynchronize", g.Stream)
	return *(*[4]float32)(g.staging)
}
