"""The operator `torch.ops.anyccl.all_reduce_`: its results, its order among other calls, and its errors."""

import sys

import anyccl
import pytest
from support import die
from torch_support import SHORT_TIMEOUT, dist, in_group, needs_torch, same, store, torch

all_reduce_ = torch.ops.anyccl.all_reduce_


def test_every_kind_of_tensor():
    def body(rank):
        for dtype in torch.float, torch.bfloat16, torch.half, torch.double, torch.long, torch.int, torch.int8:
            for make in torch.clone, lambda values: values.T.contiguous().T, lambda values: values.clone()[:0]:
                own = (torch.arange(6).view(2, 3) - 2).to(dtype)
                all_reduce_(values := make(own * (rank + 1)))
                same(values, make(own * 3))
        for own, total in ([200 * rank], [200]), ([rank == 1], [True]), ([1 + 1j * rank], [2 + 1j]):
            all_reduce_(values := torch.tensor(own, dtype=torch.uint8 if total == [200] else None))
            same(values, total)
        all_reduce_(values := torch.tensor([1j]).conj().imag)
        same(values, [-2])
        all_reduce_(values := torch.ones(1, requires_grad=True))
        same(values.detach(), [2])
        all_reduce_(values := torch.eye(2).to_sparse())
        same(values.to_dense(), 2 * torch.eye(2))

    in_group(2, body)


@needs_torch(2, 10)
def test_it_runs_no_python_once_it_knows_the_group():
    def body(_):
        all_reduce_(values := torch.ones(4))
        files = set()
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        all_reduce_(values)
        sys.setprofile(None)
        assert files == {__file__, torch._ops.__file__}
        same(values, [4] * 4)

    in_group(2, body)


def test_groups_by_name_and_after_they_are_replaced():
    def body(rank):
        pair, gloo, shared = dist.new_group([1, 2]), dist.new_group(backend="gloo"), store()
        values = torch.ones(1)
        for _ in range(2):
            all_reduce_(values)
            if rank > 0:
                all_reduce_(values, pair.group_name)
        all_reduce_(values, group=gloo.group_name)
        same(values, [75])
        dist.destroy_process_group()
        with pytest.raises(ValueError, match="not been initialized"):
            all_reduce_(values)
        dist.init_process_group("anyccl", store=dist.PrefixStore(str(rank), shared), rank=0, world_size=1)
        all_reduce_(values)
        same(values, [75])

    in_group(3, body)


def test_it_takes_its_place_among_other_calls():
    def body(rank):
        all_reduce_(values := torch.tensor([rank + 1.0]))
        if rank == 1:
            store().wait(["started"])
        before = dist.group.WORLD._get_sequence_number_for_group()
        dist.all_reduce(values, dist.ReduceOp.PRODUCT, async_op=True)
        store().set("started", "")
        (dist.all_reduce if rank else all_reduce_)(values)
        same(values, [18])
        assert dist.group.WORLD._get_sequence_number_for_group() == before + 2

    in_group(2, body)


@pytest.mark.parametrize("kind", [anyccl.Mismatch, anyccl.Timeout, anyccl.PeerLost])
@pytest.mark.parametrize("is_strided", [False, True])
def test_its_errors_are_those_of_any_call(kind, is_strided):
    def body(rank):
        all_reduce_(torch.ones(1))
        values = torch.ones(4 + 2 * rank)[:: 1 + is_strided]
        if rank == 1 and kind is not anyccl.Mismatch:
            return die() if kind is anyccl.PeerLost else store().wait(["over"])
        if kind is anyccl.Timeout:
            dist.group.WORLD.set_timeout(SHORT_TIMEOUT)
        with pytest.raises(kind, match="all_reduce #2") as raised:
            all_reduce_.default(values) if rank else all_reduce_(values)
        assert raised.value.peer == 1 - rank
        store().set("over", "")

    in_group(2, body, victim=1 if kind is anyccl.PeerLost else None)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=needs_torch(2, 13))])
def test_the_compiler_keeps_every_call_in_its_order(compiler):
    def step(values, is_wanted):
        first, second, third = values + 1, values[:2] * 2, values[:1].clone()
        for each in first, second, third, values:
            all_reduce_(each)
        return torch.cat([third, second, first]) if is_wanted else third

    def body(rank):
        compiled = torch.compile(step, backend=compiler, fullgraph=True)
        # Rank 1 is not compiled, so a call that is dropped or moved on rank 0 is a mismatch.
        for is_wanted in True, False:
            result = (step if rank else compiled)(values := torch.ones(3), is_wanted)
            same(torch.cat([result, values]), [2] + [4] * 5 * is_wanted + [2] * 3)

    in_group(2, body)
