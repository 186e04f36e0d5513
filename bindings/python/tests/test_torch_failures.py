"""Overlap, errors, timeouts and shutting down, as a torch user meets them."""

import os
import threading
import time
from datetime import timedelta

import anyccl
import pytest
from support import PATIENCE, die, interrupted
from torch_support import dist, in_group, same, torch

MOMENT = timedelta(milliseconds=200)


def store():
    return dist.distributed_c10d._get_default_store()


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
                works[0].wait(MOMENT)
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
        pair = dist.new_group([1, 2], timeout=timedelta(seconds=PATIENCE))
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


@pytest.mark.parametrize("way", ["group", "barrier", "set_timeout", "recv", "wait"])
def test_timeouts(way):
    def body(rank):
        group = dist.new_group(timeout=timedelta(seconds=2 if way == "group" else PATIENCE))
        if rank == 1:
            return store().wait(["over"])
        if way in ("set_timeout", "recv"):
            group.set_timeout(MOMENT)
        call = {
            "barrier": lambda: dist.barrier(group, timeout=MOMENT),
            "recv": lambda: dist.recv(torch.ones(1), 1, group),
            "wait": lambda: dist.irecv(torch.ones(1), 1, group).wait(MOMENT),
        }.get(way, lambda: dist.all_reduce(torch.ones(1), group=group))
        start = time.monotonic()
        with pytest.raises(anyccl.Timeout, match="rank 1"):
            call()
        assert time.monotonic() - start < PATIENCE / 2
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


@pytest.mark.parametrize("way", ["blocking", "wait", "recv"])
def test_ctrl_c(way):
    def body(rank):
        if rank == 1:
            return store().wait(["over"])
        with interrupted():
            {"blocking": dist.barrier, "wait": lambda: dist.barrier(async_op=True).wait()}.get(
                way, lambda: dist.recv(torch.ones(1), 1)
            )()
        store().set("over", "")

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
