"""Non-blocking calls."""

import asyncio
import gc
import inspect
import time

import anyccl
import numpy as np
import pytest
from support import TIMEOUT, in_processes, interrupted, on_threads


def test_every_collective_has_a_non_blocking_form():
    methods = dict(inspect.getmembers(anyccl.Communicator, inspect.isfunction))
    on_arrays = {name for name, method in methods.items() if "stream" in inspect.signature(method).parameters}
    blocking = {name for name in on_arrays if not name.startswith("i")} - {"batch", "recv_up_to"}
    assert len(blocking) == 17 and all(f"i{name}" in methods for name in blocking)


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_collectives_keep_their_order_among_blocking_calls(backend):
    def body(comm):
        sums, gathered, own = [np.full(50_000, comm.rank + step) for step in range(100)], np.zeros(3), np.array([comm.rank], float)
        requests = [comm.iall_reduce(each) for each in sums] + [comm.iall_gather(own, gathered)]
        with pytest.raises(anyccl.InvalidArgument, match="root"):
            comm.ibroadcast(own, root=7)
        assert comm.all_reduce_number(1) == 3
        assert all(request.done() and request.wait() is None for request in requests)
        assert [each[-1] for each in sums] == [3 + 3 * step for step in range(100)] and list(gathered) == [0, 1, 2]
        assert comm.split(0).ibarrier().wait() is None

    on_threads(3, body, backend=backend)


def test_transfers_go_on_beside_a_collective():
    def body(comm):
        other, got = 1 - comm.rank, np.zeros(300_000)
        incoming, outgoing = comm.irecv(got, None, tag=5), comm.isend(np.full(300_000, comm.rank + 1.0), other, tag=5)
        # Rank 1 joins the barrier only when it has the message that rank 0 sends after starting it.
        if comm.rank == 0:
            barrier = comm.ibarrier()
            assert not barrier.done()
            comm.send_object("go", 1)
        else:
            assert comm.recv_object(0) == ("go", 0)
            barrier = comm.ibarrier()
        assert (barrier.wait(), outgoing.wait(), incoming.wait(), got[-1]) == (None, None, other, other + 1)

    on_threads(2, body)


def test_requests_can_be_awaited():
    async def main(comm):
        value, got = np.array([comm.rank + 1]), np.zeros(1)
        if comm.rank == 0:
            incoming = comm.irecv(got, 1)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(incoming, 0.1)
            assert await asyncio.gather(incoming, comm.iall_reduce(value)) == [1, None] and got[0] == 7
            assert await incoming == 1
        else:
            await comm.iall_reduce(value)
            await comm.isend(np.array([7.0]), 0)
        assert value[0] == 3
        with pytest.raises(anyccl.Mismatch):
            await comm.iall_reduce(np.zeros(1 + comm.rank))

    on_threads(2, lambda comm: asyncio.run(main(comm)))


def test_a_receive_can_be_cancelled_and_its_timeout_counts_from_the_wait():
    def body(comm):
        cancelled, late = comm.irecv(np.zeros(1), 1 - comm.rank), comm.irecv(np.zeros(1), 1 - comm.rank, tag=1, timeout=0.2)
        cancelled.cancel()
        with pytest.raises(anyccl.Aborted, match="cancelled"):
            cancelled.wait()
        time.sleep(0.4)
        assert not late.done()
        comm.barrier()
        with pytest.raises(anyccl.Timeout):
            late.wait()

    on_threads(2, body)


@pytest.mark.parametrize("closes", [True, False])
def test_leaving_waits_for_a_send_that_nobody_has_waited_for(closes):
    def body(rank, folder):
        comm = anyccl.connect(rank=rank, world_size=2, rendezvous=f"file://{folder}", interface="lo", timeout=TIMEOUT)
        if rank == 0:
            comm.isend(np.ones(1 << 20), 1)
            if closes:
                comm.close()
            del comm
            return gc.collect() * 0
        time.sleep(0.3)
        comm.recv(got := np.zeros(1 << 20), 0)
        return got.sum()

    assert in_processes(2, body) == [0, 1 << 20]


def test_ctrl_c_ends_a_wait_and_a_call_behind_a_request():
    comm, _other = anyccl.connect_local(2, timeout=TIMEOUT)
    request = comm.ibarrier()
    with interrupted():
        request.wait()
    assert not request.done()
    with interrupted():
        comm.barrier()
    with pytest.raises(anyccl.Aborted):
        request.wait()
