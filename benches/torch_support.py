"""Timing for the PyTorch benchmarks."""

import time
from collections.abc import Callable, Mapping
from statistics import median

import torch
import torch.distributed as dist

Step = Callable[[], object]


def seconds_per_step(step: Step, count: int) -> float:
    """On the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    taken = torch.tensor((time.perf_counter() - start) / count, dtype=torch.double)
    dist.all_reduce(taken, dist.ReduceOp.MAX)
    return taken.item()


def take_turns(steps: Mapping[str, tuple[Step, int]], batches: int) -> dict[str, float]:
    """Each step's median time over batches of its count. They alternate, so that a noisy moment hits all alike."""
    times = [{name: seconds_per_step(*step) for name, step in steps.items()} for _ in range(batches)]
    return {name: median(batch[name] for batch in times) for name in steps}
