"""Training gives the same losses as on Gloo."""

import pytest
from torch_support import dist, in_group, needs_torch, same, torch

# These are imported here, so that the forked ranks need not import them.
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook  # isort: skip
from torch.distributed.device_mesh import init_device_mesh  # isort: skip
from torch.distributed.fsdp import fully_shard  # isort: skip
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module  # isort: skip

nn = torch.nn


def ddp(model):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001, find_unused_parameters=True)


def ddp_with_powersgd(model):
    model = nn.parallel.DistributedDataParallel(model)
    model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    return model


def compiled_ddp(model):
    return torch.compile(nn.parallel.DistributedDataParallel(model), backend="aot_eager")


def ddp_with(hook):
    def parallelise(model):
        model = nn.parallel.DistributedDataParallel(model)
        if callable(hook):
            model.register_comm_hook(None, hook)
        else:
            model._register_builtin_comm_hook(hook)
        return model

    parallelise.__name__ = getattr(hook, "__name__", None) or hook.name
    return parallelise


HOOKS = (
    dist.BuiltinCommHookType.ALLREDUCE,
    dist.BuiltinCommHookType.FP16_COMPRESS,
    default_hooks.allreduce_hook,
    default_hooks.fp16_compress_hook,
)


def fsdp2(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for part in model[1], model[3], model:
        fully_shard(part, mesh=mesh)
    return model


def tensor_parallel(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    return parallelize_module(model, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})


def both_on_a_mesh(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    return fsdp2(tensor_parallel(model, mesh["tensor"]), mesh["data"])


@pytest.mark.parametrize(
    ("parallelise", "ranks", "ranks_to_a_batch"),
    [
        (ddp, 3, 1),
        (ddp_with_powersgd, 2, 1),
        (compiled_ddp, 2, 1),
        *((ddp_with(hook), 2, 1) for hook in HOOKS),
        # The Gloo of 2.7 sums where FSDP2 asks for the average.
        pytest.param(fsdp2, 3, 1, marks=needs_torch(2, 8)),
        (tensor_parallel, 2, 2),
        pytest.param(both_on_a_mesh, 4, 2, marks=needs_torch(2, 8)),
    ],
)
def test_the_losses_are_those_on_gloo(parallelise, ranks, ranks_to_a_batch):
    def train(rank):
        torch.manual_seed(0)
        layers = nn.Embedding(10, 8, sparse=parallelise is ddp), nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4)
        model = parallelise(nn.Sequential(*layers))
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.3, foreach=False), []
        words = torch.randint(10, [64], generator=torch.Generator().manual_seed(rank // ranks_to_a_batch))
        loader = torch.utils.data.DataLoader(words, batch_size=8, num_workers=1, multiprocessing_context="fork")
        for batch in (batch for _ in range(2) for batch in loader):
            loss = nn.functional.cross_entropy(model(batch), batch % 4)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    ours, gloos = (torch.tensor(in_group(ranks, train, backend)) for backend in ("anyccl", "gloo"))
    torch.testing.assert_close(ours, gloos, rtol=1e-4, atol=1e-6)
    assert ours[:, -1].mean() < ours[:, 0].mean() / 2


@pytest.mark.parametrize("is_size_fixed", [False, True])
def test_ddp_with_uneven_inputs(is_size_fixed):
    def train(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
        gradients = []
        with model.join(divide_by_initial_world_size=is_size_fixed):
            for _ in range(rank + 1):
                model.zero_grad()
                model(torch.tensor([4.0 * rank + 2])).backward()
                gradients.append(model.module.weight.grad.item())
        return gradients

    assert in_group(2, train) == [[4], [4, 3 if is_size_fixed else 6]]


@needs_torch(2, 8)
def test_fsdp2_with_a_divide_factor():
    def train(rank):
        model = fully_shard(nn.Linear(1, 2, bias=False), mesh=init_device_mesh("cpu", (2,)))
        model.set_gradient_divide_factor(8)
        model(torch.tensor([4.0 * rank + 2])).sum().backward()
        same(model.weight.grad.full_tensor(), [[1], [1]])

    in_group(2, train)
