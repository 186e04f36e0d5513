"""Signal handlers that run while a call waits, as those for pre-emption do."""

import gc
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
from support import TIMEOUT, interrupted
from torch_support import dist, in_group, same, store, torch

WAYS = {
    "blocking": dist.all_reduce,
    "wait": lambda values: dist.all_reduce(values, async_op=True).wait(),
    "strided": lambda values: dist.all_reduce(values.T, async_op=True).wait(),
    "behind another": lambda values: (dist.barrier(async_op=True), dist.all_reduce(values)),
    "operator": lambda values: torch.ops.anyccl.all_reduce_(values),
}


def signal_soon(number, handler):
    signal.signal(number, handler)
    threading.Timer(0.3, os.kill, (os.getpid(), number)).start()


@pytest.mark.parametrize("way", [*WAYS, "recv"])
def test_ctrl_c(way):
    def body(rank):
        torch.ops.anyccl.all_reduce_(values := torch.ones(2, 2))
        if rank == 1:
            return store().wait(["over"])
        with interrupted():
            WAYS.get(way, lambda values: dist.recv(values, 1))(values)
        store().set("over", "")

    in_group(2, body)


@pytest.mark.parametrize("has_arrived", [False, True])
def test_an_interrupted_receive_loses_no_message(has_arrived):
    def body(rank):
        if rank == 1:
            store().wait(["interrupted"])
            dist.send(torch.tensor([1]), 0)
            dist.send(torch.tensor([2]), 0)
            dist.send(torch.tensor([0]), 0, tag=1)
            return dist.barrier()
        work = dist.irecv(torch.tensor([0]), 1)
        with interrupted():
            work.wait()
        if has_arrived:
            store().set("interrupted", "")
            dist.recv(torch.tensor([0]), 1, tag=1)
        del work
        gc.collect()
        store().set("interrupted", "")
        for expected in 1, 2:
            dist.recv(got := torch.tensor([0]), 1)
            same(got, [expected])
        dist.barrier()

    in_group(2, body)


def test_an_interrupted_wait_stops_a_receives_clock():
    def body(rank):
        if rank == 1:
            store().wait(["late"])
            return dist.send(torch.tensor([1]), 0)
        work = dist.irecv(got := torch.tensor([0]), 1)
        with interrupted():
            work.wait(timedelta(seconds=1.5))
        time.sleep(2)
        store().set("late", "")
        work.wait()
        same(got, [1])

    in_group(2, body)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT], ids=lambda number: number.name)
@pytest.mark.parametrize("way", WAYS)
def test_a_handlers_calls_come_after_the_one_that_it_interrupted(way, number):
    def body(rank):
        other, saved = dist.new_group(), []
        # The tensor is large, so that the peer cannot finish the call unless this rank goes on with it.
        torch.ops.anyccl.all_reduce_(values := torch.ones(2048, 1024))

        def save(*_):
            store().set("handling", "")
            (dist.send if rank else dist.recv)(step := torch.tensor([41 + rank]), 1 - rank, other)
            dist.all_reduce(step)
            saved.append(step.item())

        if rank == 0:
            signal_soon(number, save)
        else:
            store().wait(["handling"])
        WAYS[way](values)
        if rank == 1:
            save()
        assert saved == [84] and (values == 4).all()

    in_group(2, body)


@pytest.mark.parametrize("way", WAYS)
def test_a_handler_may_destroy_the_group(way):
    def body(rank):
        shared = store()
        torch.ops.anyccl.all_reduce_(values := torch.ones(2, 2))

        def leave(*_):
            shared.set("handling", "")
            dist.destroy_process_group()
            sys.exit(0)

        if rank == 1:
            shared.wait(["handling"])
            WAYS[way](values)
        else:
            signal_soon(signal.SIGTERM, leave)
            with pytest.raises(SystemExit):
                WAYS[way](values)
        same(values, [[4, 4]] * 2)

    in_group(2, body)


def test_a_handlers_exception_comes_out_of_ddps_backward_as_it_is():
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        loss = model(torch.ones(1))
        if rank == 1:
            time.sleep(1.5)
            return loss.backward()
        signal_soon(signal.SIGTERM, lambda *_: sys.exit(0))
        with pytest.raises(SystemExit):
            loss.backward()

    in_group(2, body)


def test_ctrl_c_ends_a_handlers_wait_too():
    def body(rank):
        if rank == 1:
            return store().wait(["over"])
        signal.signal(signal.SIGALRM, lambda *_: dist.barrier())
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with interrupted():
            dist.barrier()
        store().set("over", "")

    in_group(2, body)


def test_a_handler_may_make_calls_wherever_it_lands():
    """With one rank, any order of calls is right, and only a deadlock or a torn call can go wrong."""

    def body(_):
        handled = []

        def calls():
            for way in WAYS.values():
                way(values := torch.arange(4.0).view(2, 2))
                same(values, [[0, 1], [2, 3]])
            dist.all_gather([copy := torch.zeros(2, 2)], values, async_op=True).get_future().wait()
            same(copy, values)

        def handle(*_):
            calls()
            handled.append(signal.setitimer(signal.ITIMER_REAL, 0.0007 if len(handled) < 1000 else 0))

        calls()
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        deadline = time.monotonic() + TIMEOUT
        while len(handled) <= 1000:
            assert time.monotonic() < deadline
            calls()

    in_group(1, body)
