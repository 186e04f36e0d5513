"""Errors, recovery, threads and signals."""

import ctypes
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta

import anyccl
import numpy as np
import pytest
from support import TIMEOUT, die, in_processes, interrupted, on_threads


def join(rank, ranks, folder, **settings):
    return anyccl.connect(rank=rank, world_size=ranks, rendezvous=f"file://{folder}", interface="lo", **settings)


def test_each_kind_of_error_has_its_class():
    with pytest.raises(ValueError, match="colour") as raised:
        anyccl.connect(colour="red")
    assert type(raised.value) is anyccl.InvalidArgument and raised.value.peer is None
    with pytest.raises(anyccl.Unavailable):
        anyccl.connect(backend="nccl", nccl_library="/nowhere", cuda_library="/nowhere")

    class Broken:
        def get(self, key):
            raise OSError("out of order")

    with pytest.raises(anyccl.Backend, match="out of order"):
        anyccl.connect(store=Broken(), rank=1, world_size=2)

    def disagree(comm):
        with pytest.raises(anyccl.Mismatch, match="(?=.*count 1)(?=.*count 2)"):
            comm.all_reduce(np.ones(comm.rank + 1))

    on_threads(2, disagree)
    first, _second = anyccl.connect_local(2, timeout=timedelta(minutes=1))
    with pytest.raises(anyccl.Timeout, match="rank 1") as raised:
        first.barrier(timeout=0.1)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), str(copy), copy.peer, copy.job_peer) == (anyccl.Timeout, str(raised.value), 1, 1)


@pytest.mark.parametrize("name", ["scan", "exclusive_scan"])
def test_a_scan_takes_a_timeout(name):
    _absent, second = anyccl.connect_local(2, timeout=10 * TIMEOUT)
    start = time.monotonic()
    with pytest.raises(anyccl.Timeout, match="rank 0"):
        getattr(second, name)(np.ones(1), timeout=0.1)
    assert time.monotonic() - start < TIMEOUT


def test_a_refusal_on_one_rank_does_not_shift_its_calls():
    def body(comm):
        if comm.rank == 0:
            with pytest.raises(anyccl.InvalidArgument):
                comm.all_reduce(np.ones(4)[::2])
        with pytest.raises(anyccl.Mismatch, match="refused"):
            comm.all_reduce(np.ones(2))

    on_threads(2, body)


def test_survivors_name_a_killed_rank_and_go_on():
    def body(rank, folder):
        comm = join(rank, 3, folder)
        if rank == 1:
            die()
        with pytest.raises(anyccl.PeerLost) as raised:
            comm.barrier()
        rest, values = comm.shrink(), np.array([rank + 1])
        rest.all_reduce(values)
        return raised.value.peer, [rest.former_rank(rank) for rank in range(rest.size)], values[0]

    assert in_processes(3, body, victim=1) == [(1, [0, 2], 4), None, (1, [0, 2], 4)]


def test_split():
    def body(comm):
        pair = comm.split(None if comm.rank == 1 else 5, key=-comm.rank)
        return pair and (pair.rank, [pair.former_rank(rank) for rank in range(pair.size)])

    assert on_threads(3, body) == [(1, [2, 0]), None, (0, [2, 0])]


def test_ranks_meet_in_a_store_of_the_programs():
    class Store(dict):
        set = dict.__setitem__

    store, sizes = Store(), []

    def connect(rank):
        sizes.append(anyccl.connect(store=store, rank=rank, world_size=2, interface="lo", timeout=TIMEOUT).size)

    other = threading.Thread(target=connect, args=[1])
    other.start()
    connect(0)
    other.join()
    assert sizes == [2, 2] and len(store) == 1


def test_another_thread_may_abort_or_close_but_not_call():
    (comm, _peer), raised = anyccl.connect_local(2, timeout=TIMEOUT), []

    def block():
        while not raised or isinstance(raised[-1], anyccl.InvalidArgument):
            try:
                comm.barrier()
            except anyccl.Error as error:
                raised.append(error)

    blocked = threading.Thread(target=block)
    blocked.start()
    with pytest.raises(anyccl.InvalidArgument, match="in another call"):
        while True:
            time.sleep(0.01)
            comm.synchronize()
    comm.close()
    comm.abort()
    blocked.join()
    assert isinstance(raised[-1], anyccl.Aborted)
    with pytest.raises(anyccl.InvalidArgument, match="closed"):
        comm.barrier()


def test_a_forked_child_gets_an_error_and_leaves_its_parent_alone():
    def body(rank, folder):
        with join(rank, 2, folder) as comm:

            def child(*_):
                with pytest.raises(anyccl.InvalidArgument, match="forked"):
                    comm.barrier()
                comm.close()

            in_processes(1, child)
            comm.barrier()

    in_processes(2, body)


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_while_connecting(rank):
    def body(*_):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            port = silent.getsockname()[1]
            # Rank 1 waits for a server that never answers, and rank 0 for rank 1.
            if rank == 0:
                silent.close()
            for _ in range(2):
                with interrupted():
                    anyccl.connect(rank=rank, world_size=2, master_port=port)

    in_processes(1, body)


@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize(
    "call",
    [lambda c: c.all_reduce(np.ones(9)), lambda c: c.recv(np.ones(9), 1), lambda c: c.split(0), lambda c: c.shrink()],
)
def test_ctrl_c_in_a_blocked_call(backend, call):
    def body(*_):
        comm, peer = anyccl.connect_local(2, backend=backend)
        with interrupted():
            call(comm)
        # The peer receives, since a collective could meet rank 0's before the abort arrives, and be a Mismatch.
        with pytest.raises(anyccl.Aborted, match="rank 0"):
            peer.recv(np.ones(9), 0)

    in_processes(1, body)


def test_a_signal_whose_handler_returns_is_handled_and_ends_nothing():
    def body(*_):
        comm, peer = anyccl.connect_local(2, timeout=TIMEOUT)
        signal.signal(signal.SIGALRM, lambda *_: threading.Thread(target=peer.barrier).start())
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        comm.barrier()

    in_processes(1, body)


def test_a_signal_handler_may_make_a_call():
    def body(*_):
        (comm, peer), first, second = anyccl.connect_local(2, timeout=TIMEOUT), np.ones(1), np.ones(2)

        def handle(*_):
            threading.Thread(target=lambda: (peer.all_reduce(np.ones(1)), peer.all_reduce(np.full(2, 4.0)))).start()
            comm.all_reduce(second)

        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        comm.all_reduce(first)
        assert [*first, *second] == [2, 5, 5]

    in_processes(1, body)


def test_a_multiprocessing_child_that_returns_has_left():
    kept = []

    def body(rank, folder):
        kept.append(join(rank, 2, folder))
        if rank == 0:
            with pytest.raises(anyccl.PeerLost, match="rank 1 has left"):
                kept[0].barrier()

    in_processes(2, body)


def test_a_call_on_another_thread_goes_on_while_the_gil_is_held():
    def body(rank, folder):
        with join(rank, 2, folder, timeout=TIMEOUT) as comm:
            values = np.ones(1 << 20)
            if rank == 1:
                time.sleep(1)
                return comm.all_reduce(values, timeout=1.5)
            calling = threading.Thread(target=comm.all_reduce, args=[values])
            calling.start()
            time.sleep(0.3)
            ctypes.PyDLL(None).sleep(3)
            calling.join()

    in_processes(2, body)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits address space")
def test_no_room_for_the_first_call_is_an_error_that_says_so():
    program = """
import anyccl, resource
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (4 << 20),) * 2)
try:
    anyccl.connect()
except anyccl.Error as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=True)
    assert "ulimit -v" in done.stdout
