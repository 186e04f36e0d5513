"""Arrays in the memory of the stand-in GPU runtimes, exported as a framework would export them."""

import ctypes
import os
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

LIBRARIES = {"cuda": "libcuda.so.1", "rocm": "libamdhip64.so"}
DEVICE_TYPES = {"cuda": 2, "rocm": 10}


def library_of(vendor):
    path = Path(os.environ.get("ANYCCL_CUDA_LIBRARY", ""), LIBRARIES[vendor])
    if not path.is_file():
        pytest.skip(f"ANYCCL_CUDA_LIBRARY does not lead to the stand-in {path.name}")
    return str(path)


class Gpu:
    def __init__(self, vendor, index):
        self.vendor, self.index, self.library = vendor, index, ctypes.CDLL(library_of(vendor))
        self.context = None
        self.call("cuInit", "hipInit", 0)
        self.context = self.create("cuDevicePrimaryCtxRetain", None, index) if vendor == "cuda" else index
        self.stream = self.create("cuStreamCreate", "hipStreamCreateWithFlags", 1)

    def status(self, cuda, hip, *arguments):
        """Calls the vendor's function and returns its status. The device stays current on this thread."""
        if self.context is not None:
            self.library["cuCtxSetCurrent" if self.vendor == "cuda" else "hipSetDevice"](c_size_t(self.context))
        words = [c_size_t(argument) if isinstance(argument, int) else argument for argument in arguments]
        return self.library[cuda if self.vendor == "cuda" else hip](*words)

    def call(self, cuda, hip, *arguments):
        assert self.status(cuda, hip, *arguments) == 0

    def create(self, cuda, hip, argument):
        made = c_void_p()
        self.call(cuda, hip, byref(made), argument)
        return made.value


class DeviceArray:
    def __init__(self, gpu, values):
        self.gpu, self.host, self.streams_asked_for = gpu, np.array(values, np.float32), []
        self.address = gpu.create("cuMemAlloc_v2", "hipMalloc", self.host.nbytes)
        copy = self.address, self.host.ctypes.data, self.host.nbytes, gpu.stream
        gpu.call("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync", *copy)

    def tolist(self):
        copy = self.host.ctypes.data, self.address, self.host.nbytes, self.gpu.stream
        self.gpu.call("cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync", *copy)
        self.gpu.call("cuStreamSynchronize", "hipStreamSynchronize", self.gpu.stream)
        return self.host.tolist()

    def __dlpack_device__(self):
        return DEVICE_TYPES[self.gpu.vendor], self.gpu.index

    def __dlpack__(self, stream="unordered"):
        """Returns NumPy's capsule, with the device's address and type put in."""
        self.streams_asked_for.append(stream)
        capsule = self.host.__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        c_void_p.from_address(tensor).value = self.address
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        return capsule
