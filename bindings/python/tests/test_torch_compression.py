"""Compressed collectives under torch, their use in DDP and FSDP2, and reductions of 8-bit floats."""

import inspect
import os
import runpy
import textwrap

import pytest
from support import EXAMPLES, in_processes, on_threads
from torch_support import dist, in_group, join, needs_torch, same, torch

# These are imported here, so that the forked ranks need not import them.
import anyccl.torch  # isort: skip
from torch.distributed.device_mesh import init_device_mesh  # isort: skip
from torch.distributed.fsdp import fully_shard  # isort: skip

nn = torch.nn


def on_hosts(ranks, body):
    """As `in_group`, with each rank counting as a host of its own."""

    def rank_main(rank, folder):
        os.environ["ANYCCL_HOST_ID"] = str(rank)
        join(rank, ranks, folder)
        result = body(rank)
        dist.destroy_process_group()
        return result

    return in_processes(ranks, rank_main)


def normal(rank, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(rank))


def error(got, exact):
    return ((got - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("async_op", [False, True])
def test_every_collective(async_op):
    def body(rank):
        def call(function, *arguments, is_member=True, **options):
            work = function(*arguments, async_op=async_op, compress="int8", **options)
            assert work.wait() if async_op and is_member else work is None

        own, everyones = normal(rank, 90, 100), [normal(each, 90, 100) for each in range(3)]
        total, residual = sum(everyones), torch.zeros(9000)
        call(anyccl.torch.all_reduce, strided := own.clone().T, dist.ReduceOp.AVG, residual=residual)
        call(anyccl.torch.reduce_scatter_tensor, part := torch.empty(30, 100), own)
        call(anyccl.torch.all_gather_into_tensor, gathered := torch.empty(270, 100), own)
        errors = [error(strided.T, total / 3), error(part, total.chunk(3)[rank]), error(gathered, torch.cat(everyones))]
        call(anyccl.torch.reduce, reduced := own.clone(), 2, group=dist.new_group([1, 2]), is_member=rank > 0)
        errors += [error(reduced, everyones[1] + everyones[2])] * (rank == 2)
        assert all(0.003 < each < 0.01 for each in errors) and residual.any(), errors

    on_hosts(3, body)


def test_refusals():
    def body(rank):
        with pytest.raises(anyccl.InvalidArgument, match=r'compress is "int4"; expected one of bf16, int8'):
            anyccl.torch.all_reduce(torch.ones(2), compress="int4")
        with pytest.raises(anyccl.InvalidArgument, match="i64 cannot be compressed"):
            anyccl.torch.all_reduce(torch.tensor([1]), compress="int8")
        with pytest.raises(anyccl.InvalidArgument, match="the residual is strided"):
            anyccl.torch.all_reduce(torch.ones(2), compress="int8", residual=torch.zeros(4)[::2])
        with pytest.raises(anyccl.InvalidArgument, match="the residual overlaps"):
            anyccl.torch.all_reduce(both := torch.ones(2), compress="int8", residual=both)
        with pytest.raises(anyccl.InvalidArgument, match="expected one of bf16, int8"):
            anyccl.torch.CompressionState("fp8")
        with pytest.raises(anyccl.InvalidArgument, match="fully_shard first"):
            anyccl.torch.compress_gradients(nn.Linear(1, 1))
        dist.barrier()

    def on_gloo(rank):
        with pytest.raises(anyccl.Unsupported, match="is gloo, which cannot compress"):
            anyccl.torch.all_reduce(torch.ones(2), compress="int8")

    in_group(2, body)
    in_group(1, on_gloo, "gloo")


def ddp(model, compress, **options):
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.05)
    if compress:
        model.register_comm_hook(anyccl.torch.CompressionState(compress, **options), anyccl.torch.compression_hook)
    return model


def fsdp2(model, compress, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for part in *getattr(model, "blocks", []), model:
        fully_shard(part, mesh=mesh)
    if compress:
        anyccl.torch.compress_gradients(model, compress, **options)
    return model


def hsdp(model, compress, **options):
    """All the gradients go through the all-reduce between replicas."""
    return fsdp2(model, compress, init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards")), **options)


PARALLELISMS = [ddp, pytest.param(fsdp2, marks=needs_torch(2, 9))]


@pytest.mark.parametrize("parallelise", [*PARALLELISMS, pytest.param(hsdp, marks=needs_torch(2, 16))])
def test_error_feedback_cancels_the_error_and_an_infinity_arrives(parallelise):
    class Weighted(nn.Module):
        """The gradient of each parameter is the input that goes with it."""

        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.zeros(20_480) for _ in range(3))

        def forward(self, inputs):
            return sum(weight @ input for weight, input in zip(self.weights, inputs, strict=True))

    def mean_gradients(model, inputs, steps):
        total = 0
        for _ in range(steps):
            model.zero_grad()
            model(inputs).backward()
            gradients = [weight.grad for weight in model.parameters()]
            total += torch.stack([each.full_tensor() if hasattr(each, "full_tensor") else each for each in gradients])
        return total / steps

    def body(rank):
        # The parameters' gradients differ so much that a residual which went to the wrong one would show.
        scales = torch.tensor([[1e3], [1.0], [1e-3]])
        inputs, exact = normal(rank, 3, 20_480) * scales, (normal(0, 3, 20_480) + normal(1, 3, 20_480)) / 2
        with_feedback, without = (parallelise(Weighted(), "int8", error_feedback=each) for each in (True, False))
        errors = [error(mean_gradients(model, inputs, 30) / scales, exact) for model in (with_feedback, without)]
        assert errors[0] < errors[1] / 5 and errors[1] > 0.003, errors

        overflowed = inputs.clone()
        overflowed[1, 7], overflowed[2, 19_999] = (torch.inf, 0) if rank else (0, torch.nan)
        got = mean_gradients(with_feedback, overflowed, 1)
        assert (~got.isfinite()).nonzero().tolist() == [[1, 7], [2, 19_999]] and got[1, 7] == torch.inf
        assert mean_gradients(with_feedback, inputs, 1).isfinite().all()

        # A loss scaler skips such a step, so the error of its finite values must not reach the next one.
        huge = inputs * 1e6
        huge[2, 0] = torch.inf if rank else 0
        mean_gradients(with_feedback, huge, 1)
        assert error(mean_gradients(with_feedback, inputs, 1) / scales, exact) < 0.02

    on_hosts(2, body)


def test_the_hook_leaves_sparse_gradients_whole():
    def body(rank):
        model = ddp(nn.Embedding(3, 1, sparse=True), "int8")
        model(torch.tensor([rank])).sum().backward()
        same(model.module.weight.grad.to_dense(), [[0.5], [0.5], [0]])

    on_hosts(2, body)


class LanguageModel(nn.Module):
    """A transformer that predicts the next byte."""

    CONTEXT, WIDTH = 32, 48

    def __init__(self):
        super().__init__()
        self.bytes, self.places = nn.Embedding(128, self.WIDTH), nn.Embedding(self.CONTEXT, self.WIDTH)
        layer = {"dim_feedforward": 4 * self.WIDTH, "dropout": 0, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(self.WIDTH, 2, **layer) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(self.WIDTH), nn.Linear(self.WIDTH, 128))

    def forward(self, text):
        mask = nn.Transformer.generate_square_subsequent_mask(self.CONTEXT)
        state = self.bytes(text[:, :-1]) + self.places(torch.arange(self.CONTEXT))
        for block in self.blocks:
            state = block(state, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(state).flatten(0, 1), text[:, 1:].flatten())


@pytest.mark.parametrize("parallelise", PARALLELISMS)
def test_a_language_model_reaches_its_uncompressed_loss(parallelise):
    text = torch.tensor(list(inspect.getsource(textwrap).encode("ascii", "ignore")))
    windows = text.unfold(0, LanguageModel.CONTEXT + 1, 1)

    def train(rank, compress):
        torch.manual_seed(0)
        model = parallelise(LanguageModel(), compress)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 300)
        for batch in torch.randint(len(windows), (300, 8), generator=torch.Generator().manual_seed(rank)):
            optimizer.zero_grad()
            model(windows[batch]).backward()
            optimizer.step()
            schedule.step()
        return model(windows[::100]).item()

    losses = on_hosts(2, lambda rank: [train(rank, compress) for compress in (None, "int8")])
    plain, compressed = losses[0]
    print(f"the loss is {plain:.4f}, and with int8 {compressed:.4f}")
    assert losses[0] == losses[1] and plain < 2.5 and 0 < abs(compressed / plain - 1) < 0.01, losses


def test_the_diloco_example():
    def rank_main(rank, folder):
        os.environ["ANYCCL_HOST_ID"] = str(rank)
        torch.set_num_threads(1)
        start = dist.init_process_group
        dist.init_process_group = lambda backend: start(backend, f"file://{folder}/store", rank=rank, world_size=2)
        names = runpy.run_path(str(EXAMPLES / "diloco.py"))
        assert names["loss"] < 0.02 and names["residual"].any()
        return names["shared"].tolist()

    first, second = in_processes(2, rank_main)
    assert first == second


@needs_torch(2, 13)
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_8_bit_floats_round_as_torch_does(dtype):
    """Ranks 0 and 1 have every pair of values. Rank 2 adds to them, which shows a partial result that was rounded."""
    every = torch.arange(256, dtype=torch.uint8)
    inputs = [every.repeat(256), every.repeat_interleave(256), every.repeat(256).roll(77) // 2]
    reductions = {
        "sum": lambda values: sum(values[1:], values[0]),
        "avg": lambda values: sum(values[1:], values[0]) / len(values),
        "prod": lambda values: values[0] * values[1] * (values[2] if len(values) > 2 else 1),
        "min": lambda values: torch.stack(values).amin(0),
        "max": lambda values: torch.stack(values).amax(0),
    }

    def body(comm):
        for op, reduce in reductions.items():
            exact = reduce([bits.view(dtype).float() for bits in inputs[: comm.size]])
            # Earlier releases of torch give NaN where a value is too large for float8_e4m3fn.
            is_old = dtype is torch.float8_e4m3fn and torch.tensor(1e3).to(dtype).float().isnan()
            expected = (exact.clamp(-448, 448) if is_old else exact).to(dtype).float()
            comm.all_reduce(got := inputs[comm.rank].clone().view(dtype), op=op)
            torch.testing.assert_close(got.float(), expected, rtol=0, atol=0, equal_nan=True)

    for ranks, backend in (2, "shm"), (3, "shm"), (3, "tcp"):
        in_processes(1, lambda *_, ranks=ranks, backend=backend: on_threads(ranks, body, backend=backend))


@needs_torch(2, 13)
def test_torch_reduces_8_bit_floats():
    def body(rank):
        dist.all_reduce(values := torch.tensor([rank + 0.5, 400]).to(torch.float8_e4m3fn))
        same(values.float(), [2, 448])

    in_group(2, body)
