"""Runs a test's ranks as threads, as forked processes, or as new programs."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import anyccl
import pytest

TIMEOUT = 60
EXAMPLES = Path(__file__).parents[1] / "examples"
TORCHRUN = (
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"),
    *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
)


def on_threads(ranks, body, **settings):
    comms = anyccl.connect_local(ranks, **{"timeout": TIMEOUT, **settings})
    try:
        with ThreadPoolExecutor(ranks) as pool:
            return list(pool.map(body, comms))
    finally:
        for comm in comms:
            comm.close()


def in_processes(ranks, body, victim=None):
    """Calls body(rank, folder) in a process for each rank, and returns the results. Only rank `victim` may die.

    The processes are forked, which saves each of them importing torch.
    """
    context = multiprocessing.get_context("fork")

    def rank_main(rank, folder, pipe):
        try:
            pipe.send((True, body(rank, folder)))
        except BaseException:  # noqa: BLE001 (the parent reports it)
            pipe.send((False, traceback.format_exc()))

    with tempfile.TemporaryDirectory() as folder:
        started, outcomes, deadline = [], [], time.monotonic() + 2 * TIMEOUT
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe(duplex=False)
                started.append((context.Process(target=rank_main, args=(rank, folder, theirs)), ours))
                started[-1][0].start()
                theirs.close()
            for rank, (process, pipe) in enumerate(started):
                try:
                    has_answered = pipe.poll(max(0, deadline - time.monotonic()))
                    outcomes.append(pipe.recv() if has_answered else (False, "it hangs"))
                    process.join(TIMEOUT * has_answered)
                    if outcomes[-1][0] and process.exitcode != 0:
                        outcomes[-1] = (False, f"it ended with {process.exitcode}")
                except EOFError:
                    outcomes.append((rank == victim, None if rank == victim else "it died"))
        finally:
            for process, _ in started:
                process.kill()
                process.join()
    failures = [f"rank {rank}: {result}" for rank, (passed, result) in enumerate(outcomes) if not passed]
    assert not failures, "\n".join(failures)
    return [result for _, result in outcomes]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def interrupted():
    """Expects Ctrl-C to end the block promptly. Another thread sends it, which it can do only if the GIL is free."""
    pressed = []

    def count():
        for _ in range(30):
            time.sleep(0.01)
        pressed.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=count).start()
    with pytest.raises(KeyboardInterrupt):
        yield
    assert time.monotonic() - pressed[0] < 1


def program(name):
    """Returns the path of a program that the package has installed."""
    return str(Path(sys.executable).with_name(name))


def run(*command, status=0, **options):
    done = subprocess.run(command, check=False, capture_output=True, text=True, timeout=3 * TIMEOUT, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr
