"""Overlap, errors, timeouts and shutting down, as a torch user meets them."""

import os
import threading
import time
from datetime import timedelta

import anyccl
import pytest
from support import TIMEOUT, die, in_processes
from torch_support import SHORT_TIMEOUT, dist, in_group, join, needs_torch, same, store, torch


def test_an_async_call_returns_at_once_and_finishes_unwatched():
    def body(rank):
        if rank == 1:
            store().wait(["started"])
        values = [torch.full([1000], float(index)) for index in range(500)]
        works = [dist.all_reduce(each, async_op=True) for each in values]
        if rank == 1:
            works[-1].wait()
            store().set("finished", "")
        else:
            assert not works[0].is_completed()
            with pytest.raises(anyccl.Timeout):
                works[0].wait(SHORT_TIMEOUT)
            store().set("started", "")
            store().wait(["finished"])
        dist.all_reduce(values[-1])
        assert all(work.is_completed() and work.is_success() for work in works)
        assert [each[0] for each in values] == [*range(0, 998, 2), 4 * 499]

    in_group(2, body)


def test_a_callback_may_make_a_collective_and_wait_for_it():
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    def body(rank):
        if rank == 1:
            store().wait(["attached"])
        result = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
        store().set("attached", "")
        same(result.wait(), [4])

    in_group(2, body)


def test_a_callback_that_waits_holds_up_no_collective():
    def body(rank):
        if rank == 1:
            store().wait(["attached"])
        first, second = (dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2))
        if rank == 1:
            return dist.barrier()
        lock, later = threading.Lock(), second.get_future()
        with lock:
            result = first.get_future().then(lambda _: (later.wait(), lock.acquire(), first.wait()))
            store().set("attached", "")
            dist.barrier()
        result.wait()

    in_group(2, body)


@pytest.mark.parametrize("way", ["blocking", "wait", "future", "recv", "ddp"])
def test_a_dead_rank_is_named(way):
    def body(rank):
        values, model = torch.ones(2), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        dist.barrier()
        if rank == 2:
            store().wait(["0", "1"])
            die()
        store().set(str(rank), "")
        call = {
            "blocking": lambda: dist.all_reduce(values),
            "wait": lambda: dist.all_reduce(values, async_op=True).wait(),
            "future": lambda: dist.all_reduce(values, async_op=True).get_future().wait(),
            "recv": lambda: dist.recv(values, 2),
            "ddp": lambda: model(values).sum().backward(),
        }[way]
        with pytest.raises(RuntimeError, match="rank 2 ") as raised:
            call()
        if way not in ("future", "ddp"):
            assert type(raised.value) is anyccl.PeerLost and raised.value.peer == 2

    in_group(3, body, victim=2)


def test_a_sub_group_gives_the_global_rank():
    def body(rank):
        pair = dist.new_group([1, 2], timeout=timedelta(seconds=TIMEOUT))
        if rank == 2:
            die()
        if rank == 1:
            with pytest.raises(anyccl.PeerLost, match="rank 1 is global rank 2") as raised:
                dist.barrier(pair)
            assert raised.value.job_peer == 2

    in_group(3, body, victim=2)


def test_a_mismatch_shows_both_sides():
    def body(rank):
        with pytest.raises(anyccl.Mismatch, match="(?=.*f32, count 2)(?=.*i64, count 3)"):
            dist.all_reduce([torch.ones(2), torch.arange(3)][rank])

    in_group(2, body)


def transfer(rank, tensor):
    (dist.recv if rank else dist.send)(tensor, 1 - rank)


SAME_BYTES = {
    "broadcast": lambda _, tensor: dist.broadcast(tensor, 0),
    "async": lambda _, tensor: dist.broadcast(tensor, 0, async_op=True).wait(),
    "transfer": transfer,
    "gather": lambda rank, tensor: dist.gather(tensor, None if rank else [tensor.clone(), tensor.clone()]),
    "all_reduce": lambda _, tensor: dist.all_reduce(tensor, dist.ReduceOp.MAX),
    "operator": lambda _, tensor: torch.ops.anyccl.all_reduce_(tensor),
}


@pytest.mark.parametrize(
    ("way", "types", "names"),
    [
        pytest.param("broadcast", "float8_e5m2 float8_e4m3fn", "f8e5m2|f8e4m3", marks=needs_torch(2, 13)),
        pytest.param("transfer", "float8_e4m3fnuz uint8", "float8_e4m3fnuz|u8", marks=needs_torch(2, 13)),
        ("gather", "complex64 float32", "complex f32, count 1|f32, count 2"),
        ("async", "uint8 bool", "u8|bool"),
        ("all_reduce", "bool uint8", "bool|u8"),
        ("operator", "complex64 float32", "complex f32, count 1|f32, count 2"),
    ],
)
def test_other_types_in_the_same_bytes_are_a_mismatch(way, types, names):
    def body(rank):
        # From its second call on, the operator takes its native path where it can.
        torch.ops.anyccl.all_reduce_(torch.ones(1))
        tensor = torch.zeros(8, dtype=torch.uint8).view(getattr(torch, types.split()[rank]))
        with pytest.raises(anyccl.Mismatch) as raised:
            SAME_BYTES[way](rank, tensor)
            dist.barrier()
        assert all(f"({name}" in str(raised.value) for name in names.split("|")), raised.value

    in_group(2, body)


@pytest.mark.parametrize("way", ["all_reduce", "all_gather"])
def test_a_coalesced_list_in_another_order_is_a_mismatch(way):
    def call(tensors):
        if way == "all_reduce":
            return dist.all_reduce_coalesced(tensors)
        dist.all_gather_coalesced([[each.clone() for each in tensors] for _ in range(2)], tensors)

    def body(rank):
        call([torch.ones((2, 3) if rank else 6), torch.ones(2)])
        store().set(str(rank), "")
        store().wait(["0", "1"])
        with pytest.raises(anyccl.Mismatch, match="a list of lengths"):
            call([torch.ones(3), torch.ones(2)][:: -1 if rank else 1])

    in_group(2, body)


def test_wrong_arguments_are_refused_before_an_async_call_returns():
    def body(rank):
        values = torch.ones(2)
        for call in (
            lambda: dist.all_reduce(values, dist.ReduceOp.BOR, async_op=True),
            lambda: dist.all_gather([values], values, async_op=True),
            lambda: dist.all_gather_into_tensor(torch.ones(3), values, async_op=True),
        ):
            with pytest.raises(anyccl.InvalidArgument):
                call()
        dist.all_reduce(values)
        same(values, [2, 2])

    in_group(2, body)


def test_async_calls_see_the_results_of_earlier_ones():
    def body(rank):
        if rank == 1:
            store().wait(["started"])
        strided, outputs = torch.ones(2, 3).T, [torch.zeros(3, 2), torch.zeros(3, 2)]
        dist.all_reduce(strided, async_op=True)
        dist.all_reduce(strided, async_op=True)
        dist.all_gather(outputs, strided, async_op=True)
        store().set("started", "")
        dist.all_reduce(strided)
        same(torch.cat([*outputs, strided / 2]), [[4, 4]] * 9)

    in_group(2, body)


def test_a_forked_child_gets_an_error_while_a_call_is_under_way():
    def body(rank):
        if rank == 1:
            store().wait(["forked"])
        work = dist.all_reduce(torch.ones(1), async_op=True)

        def child(*_):
            for call in dist.barrier, work.wait:
                with pytest.raises(anyccl.InvalidArgument, match="forked"):
                    call()

        if rank == 0:
            in_processes(1, child)
            store().set("forked", "")
        work.wait()

    in_group(2, body)


def test_a_refusal_on_one_rank_does_not_shift_its_calls():
    def body(rank):
        values, outputs = torch.ones(1), [torch.ones(1), torch.ones(1)]
        with pytest.raises(anyccl.InvalidArgument, match="integer"):
            dist.all_reduce(values, dist.ReduceOp.BOR)
        if rank == 0:
            with pytest.raises(anyccl.InvalidArgument, match="one for each rank"):
                dist.all_gather(outputs[:1], values)
        with pytest.raises(anyccl.Mismatch, match="refused"):
            dist.all_gather(outputs, values)

    in_group(2, body)


@pytest.mark.parametrize(
    "way", ["group", pytest.param("barrier", marks=needs_torch(2, 13)), "set_timeout", "recv", "wait"]
)
def test_timeouts(way):
    def body(rank):
        group = dist.new_group(timeout=timedelta(seconds=2 if way == "group" else TIMEOUT))
        if rank == 1:
            return store().wait(["over"])
        if way == "recv":
            group.set_timeout(SHORT_TIMEOUT)
        if way == "set_timeout":
            dist.distributed_c10d._set_pg_timeout(SHORT_TIMEOUT, group)
        call = {
            "barrier": lambda: dist.barrier(group, timeout=SHORT_TIMEOUT),
            "recv": lambda: dist.recv(torch.ones(1), 1, group),
            "wait": lambda: dist.irecv(torch.ones(1), 1, group).wait(SHORT_TIMEOUT),
        }.get(way, lambda: dist.all_reduce(torch.ones(1), group=group))
        start = time.monotonic()
        with pytest.raises(anyccl.Timeout, match="rank 1"):
            call()
        assert time.monotonic() - start < TIMEOUT / 2
        store().set("over", "")

    in_group(2, body)


def test_a_receive_may_stay_posted_for_longer_than_the_timeout():
    def body(rank):
        group, values = dist.new_group(timeout=timedelta(seconds=2)), torch.tensor([rank])
        work = None if rank else dist.irecv(values, 1, group)
        time.sleep(2.5)
        (work or dist.isend(values, 0, group)).wait()
        same(values, [1])

    in_group(2, body)


def test_destroying_finishes_what_was_begun_and_leaves_nothing():
    def holdings():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), threading.active_count()

    def body(rank):
        before = holdings()
        for _ in range(3):
            group, values = dist.new_group(), torch.ones(1 << 20)
            dist.irecv(torch.ones(1), 1 - rank, group)
            dist.all_reduce(values, group=group, async_op=True)
            dist.destroy_process_group(group)
            assert (values == 2).all()
        deadline = time.monotonic() + 5
        while any(now > then for now, then in zip(holdings(), before, strict=True)):
            assert time.monotonic() < deadline, (before, holdings())

    in_group(2, body)


@pytest.mark.parametrize("exception", [KeyError(), KeyboardInterrupt(), SystemExit(1)], ids=repr)
def test_destroying_does_not_wait_while_an_exception_is_on_its_way(exception):
    def body(rank):
        shared = store()
        if rank == 1:
            return shared.wait(["over"])
        start = time.monotonic()
        with pytest.raises(type(exception)):
            try:
                dist.all_reduce(torch.ones(1), async_op=True)
                raise exception
            finally:
                dist.destroy_process_group()
        assert time.monotonic() - start < TIMEOUT / 2
        shared.set("over", "")

    in_group(2, body)


def test_a_rank_whose_process_returns_has_left_and_has_finished_its_calls():
    def body(rank, folder):
        join(rank, 3, folder)
        values = torch.ones(1)
        if rank == 2:
            dist.all_reduce(values, async_op=True)
            # A thread that outlives the process's function may still use the group.
            return threading.Timer(0.5, dist.send, (values, 0)).start()
        dist.all_reduce(values)
        if rank == 0:
            dist.recv(values, 2)
        time.sleep(1)
        (dist.send if rank == 0 else dist.recv)(values, 1 - rank)
        same(values, [3])
        with pytest.raises(anyccl.PeerLost, match="rank 2 has left"):
            dist.recv(values, 2)

    in_processes(3, body)
