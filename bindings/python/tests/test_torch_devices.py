"""The way of a CUDA tensor. This torch has no CUDA, so a host tensor poses as one, and its twin is on a stand-in GPU."""

import os
from types import SimpleNamespace

import anyccl
import pytest
from gpu import DeviceArray, Gpu, library_of
from torch_support import dist, in_group, torch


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
        from anyccl._torch import collectives

        if backend == "shm":
            os.environ["ANYCCL_NCCL_LIBRARY"] = "/nowhere"
        gpu, awaited = Gpu(vendor, 1 - rank), []
        stream = SimpleNamespace(cuda_stream=gpu.stream, record_event=lambda: "done", wait_event=awaited.append)
        torch.cuda.current_stream = {torch.device("cuda", gpu.index): stream}.__getitem__
        torch.version.hip = "6.2" if vendor == "rocm" else None
        collectives.to_dlpack = lambda tensor: tensor.twin.__dlpack__()

        own, both = Poser(gpu, [rank + 1, 10]), Poser(gpu, [0] * 4)
        dist.all_gather_into_tensor(both, own)
        dist.all_reduce(both, async_op=True).wait()
        dist.barrier()
        assert both.twin.tolist() == [2, 20, 4, 20] and awaited == ["done"]
        assert dist.group.WORLD._links.device.backend == backend
        with pytest.raises(anyccl.InvalidArgument, match="cuda:5"):
            dist.all_reduce(Poser(Gpu(vendor, 5), [1]))

    in_group(2, body)
