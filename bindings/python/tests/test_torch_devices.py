"""The way of a CUDA tensor. With no GPU, a host tensor poses as one, and its twin is on a stand-in GPU.

Torch's dispatcher would not be taken in, so the test calls the backend itself.
"""

import os
from types import SimpleNamespace

import anyccl
import pytest
from gpu import DeviceArray, Gpu, library_of
from torch_support import backend_of, dist, in_group, torch


class Poser(torch.Tensor):
    is_cuda = True

    def __new__(cls, gpu, values):
        made = torch.zeros(len(values)).as_subclass(cls)
        made.twin = DeviceArray(gpu, values)
        return made

    @property
    def device(self):
        return torch.device("cuda", self.twin.gpu.index)


@pytest.mark.parametrize(("vendor", "backend"), [("cuda", "nccl"), ("rocm", "rccl"), ("cuda", "shm")])
def test_a_collective_goes_to_the_current_stream(vendor, backend):
    library_of(vendor)

    def body(rank):
        from anyccl._torch import plan

        if backend == "shm":
            os.environ["ANYCCL_NCCL_LIBRARY"] = "/nowhere"
        gpu, awaited = Gpu(vendor, 1 - rank), []
        stream = SimpleNamespace(cuda_stream=gpu.stream, record_event=lambda: "done", wait_event=awaited.append)
        torch.cuda.current_stream = {torch.device("cuda", gpu.index): stream}.__getitem__
        torch.version.hip = "6.2" if vendor == "rocm" else None
        plan.to_dlpack = lambda tensor: tensor.twin.__dlpack__()

        ours, own, both = backend_of(), Poser(gpu, [rank + 1, 10]), Poser(gpu, [0] * 4)
        ours._devices = ["cpu", "cuda"]
        ours.all_gather_single(both, own)
        ours.allreduce([both]).wait()
        dist.barrier()
        assert both.twin.tolist() == [2, 20, 4, 20] and awaited == ["done"]
        assert ours._links.device.handle.backend == backend
        with pytest.raises(anyccl.InvalidArgument, match="cuda:5"):
            ours.allreduce([Poser(Gpu(vendor, 5), [1])])

    in_group(2, body)
