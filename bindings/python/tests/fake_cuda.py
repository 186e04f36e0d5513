"""With no GPU, host tensors claim to be CUDA tensors, and `torch.cuda`'s streams and events are a stand-in GPU's.

Each tensor keeps its values in that GPU's memory, as `on_device`. Most tests call the backend itself, since torch's own
code would work on the host tensor.
"""

import ctypes
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from gpu import DeviceArray, Gpu, library_of
from torch_support import HAS_PYTHON_BACKENDS, backend_of, dist, torch

COUNTS = ["launches", "threads", "splits", "premultiplied", "sends"]


class FakeCudaTensor(torch.Tensor):
    is_cuda = True

    def __new__(cls, gpu, values):
        made = torch.zeros(len(values)).as_subclass(cls)
        made.on_device = DeviceArray(gpu, values)
        made.on_device.tolist()
        return made

    @property
    def device(self):
        return torch.device("cuda", self.on_device.gpu.index)

    def detach(self):
        return self

    def new_empty(self, count, **_):
        return FakeCudaTensor(self.on_device.gpu, [0] * count)

    def cpu(self):
        return torch.tensor(self.on_device.tolist())

    @property
    def data(self):
        return self

    def copy_(self, source):
        self.on_device = DeviceArray(self.on_device.gpu, source.tolist())


class Event:
    def __init__(self, stream):
        self.gpu = stream.gpu
        self.handle = self.gpu.create("cuEventCreate", "hipEventCreateWithFlags", 2)
        self.gpu.call("cuEventRecord", "hipEventRecord", self.handle, stream.cuda_stream)

    def query(self):
        return self.gpu.status("cuEventQuery", "hipEventQuery", self.handle) == 0

    def synchronize(self):
        while not self.query():
            time.sleep(0.001)


class Stream:
    def __init__(self, gpu, handle=None, priority=0):
        self.gpu, self.priority = gpu, priority
        self.cuda_stream = handle or gpu.create("cuStreamCreate", "hipStreamCreateWithFlags", 1)

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.gpu.call("cuStreamWaitEvent", "hipStreamWaitEvent", self.cuda_stream, event.handle, 0)

    def is_idle(self):
        event = self.record_event()
        time.sleep(0.2)
        return event.query()


class FakeCuda:
    """Patches `torch.cuda` and the backend for the whole process, so it must be made in a rank's own."""

    def __init__(self, vendor, index):
        from anyccl._torch import device_transfers, device_work, plan, work

        self.gpu = gpu = Gpu(vendor, index)
        self.main, self.side_streams, self.streams_of_futures = Stream(gpu, gpu.stream), [], []
        self.backend, local = backend_of(), threading.local()
        self.backend._devices, self.threads_with_device = ["cpu", "cuda"], []
        if HAS_PYTHON_BACKENDS:
            dist.group.WORLD._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.CUSTOM, self.backend)

        def current_stream(_device):
            return getattr(local, "stream", self.main)

        def new_stream(_device, priority=0):
            self.side_streams.append(Stream(gpu, priority=priority))
            return self.side_streams[-1]

        @contextmanager
        def on_stream(stream):
            before, local.stream = current_stream(None), stream
            try:
                yield
            finally:
                local.stream = before

        class Future(torch.futures.Future):
            def __init__(_self, devices=()):
                super().__init__()

            def set_result(future, value):
                if isinstance(value, list):
                    self.streams_of_futures.append(current_stream(None))
                super().set_result(value)

        torch.cuda.current_stream, torch.cuda.Stream, torch.cuda.stream = current_stream, new_stream, on_stream
        torch.cuda.is_current_stream_capturing, torch.cuda.set_device = lambda: False, self.threads_with_device.append
        device_work.Future = Future
        torch.version.hip, work.Future, on_host = "6.2" if vendor == "rocm" else None, Future, plan.to_dlpack
        plan.to_dlpack = device_transfers.to_dlpack = lambda t: t.on_device.__dlpack__() if t.is_cuda else on_host(t)

    def tensor(self, *values):
        return FakeCudaTensor(self.gpu, values)

    def count(self, what):
        """How often the stand-in NCCL or RCCL has done `what`, which is one of `COUNTS`."""
        name = "libnccl.so.2" if self.gpu.vendor == "cuda" else "librccl.so.1"
        return ctypes.CDLL(str(Path(library_of(self.gpu.vendor)).with_name(name))).stand_in_count(COUNTS.index(what))

    def batch(self, *transfers):
        """Starts a batch and returns its works. Each transfer is "send" or "recv", a tensor and a peer."""
        return dist.batch_isend_irecv([dist.P2POp(getattr(dist, f"i{name}"), *rest) for name, *rest in transfers])
