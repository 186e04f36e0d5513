"""all_reduce from PyTorch, against DeepSpeed's shared-memory operator and a backend that does nothing.

usage: OMP_NUM_THREADS=1 anyccl run -n 2 --pin -- python benches/torch_vs_deepspeed.py

It needs torch 2.16 or later and `pip install deepspeed ninja`. The first run compiles DeepSpeed's operator with g++.
"""

import os
import sys
from datetime import timedelta
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend
from torch_support import seconds_per_step, time_alternately

BATCHES = 15
SIZES = {"1 KiB": 1 << 10, "16 KiB": 16 << 10, "256 KiB": 256 << 10, "4 MiB": 4 << 20, "64 MiB": 64 << 20}


class Done(dist.Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


class Idle(Backend):
    """Does nothing, and so shows the time that torch itself takes to reach a backend in Python, and to wait for its work."""

    def __init__(self, options: Any, _backend_options: object) -> None:
        super().__init__(options.group_rank, options.group_size)

    def getBackendName(self) -> str:
        return "idle"

    def allreduce(self, _tensors: object, _options: object) -> dist.Work:
        return Done()


def load_deepspeed() -> Any:
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=str(dist.get_world_size()))
    builder = import_module("deepspeed.ops.op_builder.cpu").ShareMemCommBuilder()
    builder.load(verbose=False).initialize(dist.get_world_size(), dist.get_rank())
    dist.barrier()
    # DeepSpeed would leave its segments behind.
    for segment in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{os.environ['MASTER_PORT']}_{dist.get_rank()}"):
        segment.unlink()
    return torch.ops.deepspeed.inference_all_reduce_


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    dist.init_process_group("anyccl")
    ways = {"DeepSpeed": load_deepspeed(), "operator": torch.ops.anyccl.all_reduce_, "dist": dist.all_reduce}
    ratios = []
    dtypes = [torch.float32, torch.bfloat16]
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        report(f"NOT RUN: {dtypes.pop()}, for which DeepSpeed needs AVX-512")
    for dtype in dtypes:
        for label, size in SIZES.items():
            tensor, calls = torch.empty(size // dtype.itemsize, dtype=dtype), min(1000, max(2, (64 << 20) // size))
            steps = {name: (partial(way, tensor), calls) for name, way in ways.items()}
            for name, (step, _) in steps.items():
                tensor.fill_(dist.get_rank())
                step()
                if (tensor != sum(range(dist.get_world_size()))).any():
                    sys.exit(f"{name} gave a wrong sum")
                tensor.zero_()
                seconds_per_step(step, 4 * calls)
            times = time_alternately(steps, BATCHES)
            ratios.append(times["DeepSpeed"] / times["operator"])
            figures = "  ".join(f"{name} {seconds * 1e6:8.1f} us" for name, seconds in times.items())
            report(f"{dtype!s:15}{label:>8}  {figures}  {ratios[-1]:5.2f}x")
    report(
        f"the operator is {geometric_mean(ratios):.2f}x DeepSpeed as the geometric mean, and {min(ratios):.2f}x at worst"
    )

    dist.Backend.register_backend("idle", Idle, extended_api=True, devices=["cpu"])
    groups = {name: dist.new_group(backend=name) for name in ("anyccl", "idle")}
    tensor = torch.zeros(SIZES["1 KiB"] // 4)
    steps = {name: (partial(dist.all_reduce, tensor, group=group), 1000) for name, group in groups.items()}
    ours, idle = (seconds * 1e6 for seconds in time_alternately(steps, 5 * BATCHES).values())
    report(f"dist.all_reduce of 1 KiB takes {ours:.1f} us, which is {ours - idle:.1f} us more than on an idle backend")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
