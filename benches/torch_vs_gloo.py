"""anyccl against torch's own Gloo, in alternating batches of one run. See docs/performance.md.

usage: anyccl run -n 2 -- python benches/torch_vs_gloo.py
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import anyccl  # noqa: F401 (before torch 2.14, importing it registers the backend)
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch_support import Step, seconds_per_step, time_alternately

BATCHES, BATCH_SECONDS = 11, 0.15
WIDTH, HEAD, LAYERS, CONTEXT, WORDS = 256, 32, 4, 128, 1000


class Block(nn.Module):
    """A transformer block that decodes one token against a cache of keys and values.

    With a group, it holds one rank's shard of the weights, and sums the partial results with all_reduce.
    """

    def __init__(self, group: Any) -> None:
        super().__init__()
        own, self.group = WIDTH // (group.size() if group else 1), group
        self.query, self.key, self.value = (nn.Linear(WIDTH, own, bias=False) for _ in range(3))
        self.out = nn.Linear(own, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * own, bias=False), nn.Linear(4 * own, WIDTH, bias=False)
        self.cache = torch.randn(2, WIDTH // HEAD // dist.get_world_size(), CONTEXT, HEAD)

    def total(self, share: Tensor) -> Tensor:
        if self.group:
            dist.all_reduce(share, group=self.group)
        return share

    def forward(self, state: Tensor) -> Tensor:
        normal, (keys, values) = nn.functional.rms_norm(state, [WIDTH]), self.cache
        keys[:, -1], values[:, -1] = self.key(normal).view(-1, HEAD), self.value(normal).view(-1, HEAD)
        mixed = nn.functional.scaled_dot_product_attention(self.query(normal).view(-1, 1, HEAD), keys, values)
        state = state + self.total(self.out(mixed.view(1, -1)))
        return state + self.total(self.down(nn.functional.gelu(self.up(nn.functional.rms_norm(state, [WIDTH])))))


def all_reduce(size: int, group: Any) -> Step:
    return partial(dist.all_reduce, torch.zeros(size // 4), group=group)


def decode(with_dtensor: bool, group: Any) -> Step:
    blocks = [Block(None if with_dtensor else group) for _ in range(LAYERS)]
    if with_dtensor:
        mesh, plan = DeviceMesh.from_group(group, "cpu"), {"out": RowwiseParallel(), "down": RowwiseParallel()}
        for block in blocks:
            parallelize_module(
                block, mesh, {name: ColwiseParallel() for name in ("query", "key", "value", "up")} | plan
            )
    model, word = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS)), torch.tensor([0])
    return torch.no_grad()(lambda: word.copy_(model(word).argmax()))


def train(is_sharded: bool, group: Any) -> Step:
    layers = [nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(LAYERS)]
    model: nn.Module = nn.Sequential(*layers)
    if is_sharded:
        for part in *layers, model:
            fully_shard(part, mesh=DeviceMesh.from_group(group, "cpu"))
    else:
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(64, 1024)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def fill_a_batch(step: Step) -> tuple[Step, int]:
    return step, 1 + int(BATCH_SECONDS / min(seconds_per_step(step, 3) for _ in range(3)))


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    groups = {backend: dist.new_group(backend=backend) for backend in ("anyccl", "gloo")}
    cases: dict[str, Callable[[Any], Step]] = {
        "all_reduce, 1 KiB": partial(all_reduce, 1 << 10),
        "all_reduce, 1 MiB": partial(all_reduce, 1 << 20),
        "all_reduce, 64 MiB": partial(all_reduce, 64 << 20),
        "Decoding a token, with dist.all_reduce": partial(decode, False),
        "Decoding a token, with parallelize_module": partial(decode, True),
        "A DDP step": partial(train, False),
        "An FSDP2 step": partial(train, True),
    }
    for name, make in cases.items():
        steps = {backend: fill_a_batch(make(group)) for backend, group in groups.items()}
        ours, gloos = time_alternately(steps, BATCHES).values()
        if dist.get_rank() == 0:
            print(f"{name:42} anyccl {ours * 1e3:8.4f} ms   Gloo {gloos * 1e3:8.4f} ms   {gloos / ours:6.2f}x")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
