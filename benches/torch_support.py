"""Timing for the PyTorch benchmarks."""

import time
from collections.abc import Callable, Mapping
from statistics import median

import torch
import torch.distributed as dist

Step = Callable[[], object]


def seconds_per_step(step: Step, count: int) -> float:
    """Runs the step `count` times, and returns its mean time on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    taken = torch.tensor((time.perf_counter() - start) / count, dtype=torch.double)
    dist.all_reduce(taken, dist.ReduceOp.MAX)
    return taken.item()


def time_alternately(steps: Mapping[str, tuple[Step, int]], batches: int) -> dict[str, float]:
    """Returns each step's median time over batches of its count. The batches alternate, so noise hits all steps alike."""
    times = [{name: seconds_per_step(*step) for name, step in steps.items()} for _ in range(batches)]
    return {name: median(batch[name] for batch in times) for name in steps}
