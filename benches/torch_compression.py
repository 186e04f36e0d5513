"""A compressed all_reduce of 32 MiB, and a DDP step, against anyccl's plain call and torch's Gloo. See docs/performance.md.

usage: benches/peers/far_hosts 4 1 1gbit python benches/torch_compression.py
"""

from functools import partial
from typing import Any

import anyccl.torch
import torch
import torch.distributed as dist
from torch_support import Step, seconds_per_step

ELEMENTS, WARM_UP_CALLS, CALLS = 8 << 20, 4, 7
COMPRESSIONS: tuple[anyccl.Compression, ...] = ("bf16", "int8")


def report(title: str, steps: dict[str, Step], notes: dict[str, str]) -> None:
    """The steps do not alternate, since TCP starts slowly again on a connection that was idle."""
    seconds = {}
    for name, step in steps.items():
        times = sorted([seconds_per_step(step, 1) for _ in range(WARM_UP_CALLS + CALLS)][WARM_UP_CALLS:])
        seconds[name] = times[CALLS // 2]
    for name, taken in seconds.items():
        leads = f"{seconds['plain'] / taken:.2f}x plain   {seconds['Gloo'] / taken:.2f}x Gloo"
        if dist.get_rank() == 0:
            print(f"{title:10} {name:5} {1e3 * taken:7.1f} ms   {leads}   {notes.get(name, '')}", flush=True)


def all_reduce(gloo: Any) -> None:
    own = torch.randn(ELEMENTS)
    exact, errors = own.clone(), {}
    dist.all_reduce(exact)
    steps: dict[str, Step] = {"Gloo": partial(dist.all_reduce, own, group=gloo), "plain": partial(dist.all_reduce, own)}
    for compress in COMPRESSIONS:
        anyccl.torch.all_reduce(lossy := own.clone(), compress=compress)
        errors[compress] = f"error {100 * (lossy - exact).double().norm() / exact.double().norm():.2f}%"
        steps[compress] = partial(anyccl.torch.all_reduce, own, dist.ReduceOp.AVG, compress=compress)
    report("all_reduce", steps, errors)


def training_step(group: Any, compress: anyccl.Compression | None) -> Step:
    """The model has 8 layers of 1024 x 1024 weights, and the batch is so small that the link decides the time."""
    layers = (torch.nn.Linear(1024, 1024, bias=False) for _ in range(ELEMENTS >> 20))
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*layers), process_group=group, gradient_as_bucket_view=True
    )
    if compress:
        model.register_comm_hook(anyccl.torch.CompressionState(compress), anyccl.torch.compression_hook)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(4, 1024)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("anyccl")
    torch.manual_seed(dist.get_rank())
    gloo = dist.new_group(backend="gloo")
    all_reduce(gloo)
    steps = {"Gloo": training_step(gloo, None), "plain": training_step(None, None)}
    report("DDP step", steps | {str(compress): training_step(None, compress) for compress in COMPRESSIONS}, {})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
