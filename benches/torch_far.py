"""Calls of 32 MiB on links with delay, against torch's own Gloo and the link's rate. See docs/performance.md.

usage: benches/peers/far_hosts 4 20 1gbit python benches/torch_far.py 1000

It prints the best and the worst of the calls from the fourth on, each on its slowest rank. The share of the link is the
time that a rank needs to send its bytes at the link's rate, divided by the time of anyccl's call.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import anyccl  # noqa: F401 (before torch 2.14, importing it registers the backend)
import torch
import torch.distributed as dist
from torch import Tensor
from torch_support import Step, seconds_per_step

BYTES, WARM_UP_CALLS = 32 << 20, 3


def send(tensor: Tensor, group: Any) -> None:
    if dist.get_rank() == 0:
        dist.send(tensor, 1, group=group)
    elif dist.get_rank() == 1:
        dist.recv(tensor, 0, group=group)


def best_and_worst(step: Step, calls: int) -> tuple[float, float]:
    """The calls do not alternate with the other backend's, since TCP starts slowly again on a connection that was idle."""
    times = [seconds_per_step(step, 1) for _ in range(calls)][WARM_UP_CALLS:]
    return min(times), max(times)


def main() -> None:
    parser = argparse.ArgumentParser(description="Times calls of 32 MiB. Run it under benches/peers/far_hosts.")
    parser.add_argument("link_mbit", type=float, help="the rate that far_hosts was given, in Mbit/s")
    parser.add_argument("--calls", type=int, default=10, help="of each operation, with the warm-up (default: 10)")
    options = parser.parse_args()
    if options.link_mbit <= 0 or options.calls <= WARM_UP_CALLS:
        parser.error(f"the rate must be above 0, and --calls above {WARM_UP_CALLS}")

    torch.set_num_threads(1)
    dist.init_process_group("anyccl")
    groups, ranks = (dist.group.WORLD, dist.new_group(backend="gloo")), dist.get_world_size()
    if ranks < 2:
        parser.error("it needs at least two hosts")
    block = torch.zeros(BYTES // 4 // ranks)
    whole = block.repeat(ranks)
    # Each call comes with the bytes that a rank has to send in it.
    cases: dict[str, tuple[Callable[..., object], int]] = {
        "all_reduce": (partial(dist.all_reduce, whole), 2 * (ranks - 1) * block.nbytes),
        "all_gather": (partial(dist.all_gather, list(whole.chunk(ranks)), block), (ranks - 1) * block.nbytes),
        "broadcast": (partial(dist.broadcast, whole, 0), whole.nbytes),
        "send": (partial(send, whole), whole.nbytes),
    }
    for name, (call, sent) in cases.items():
        ours, gloos = (best_and_worst(partial(call, group=group), options.calls) for group in groups)
        shares = [sent * 8 / (options.link_mbit * 1e6) / seconds for seconds in ours]
        if dist.get_rank() == 0:
            print(
                f"{name:10}   anyccl {ours[0]:.3f} to {ours[1]:.3f} s   Gloo {gloos[0]:.3f} to {gloos[1]:.3f} s"
                f"   share of the link {shares[0]:.2f} to {shares[1]:.2f}",
                flush=True,
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
