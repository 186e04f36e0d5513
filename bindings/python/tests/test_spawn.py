"""Functions on local processes, and jobs that grow."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anyccl
import pytest
from support import TIMEOUT, interrupted, run


def assert_all_end(folder, count):
    pids, deadline = [path.name for path in folder.iterdir()], time.monotonic() + TIMEOUT
    assert len(pids) == count
    while subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pids)], check=False, capture_output=True).stdout.strip(b"Z\n "):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_it_returns_the_results_and_shows_the_output(capsys):
    offset = 10

    def body(comm, factor):
        print("hello")
        return comm.backend, comm.rank, factor * comm.all_reduce_number(offset)

    assert anyccl.spawn(body, 3, 2, backend="tcp") == [("tcp", rank, 60) for rank in range(3)]
    assert sorted(capsys.readouterr().out.splitlines()) == [f"[{rank}] hello" for rank in range(3)]


def test_the_function_may_be_a_coroutine():
    async def body(comm):
        await comm.ibarrier()
        return comm.rank

    assert anyccl.spawn(body, 2) == [0, 1]


def test_a_program_with_no_file_needs_no_guard():
    assert run(sys.executable, "-c", "import anyccl\ndef f(comm): return comm.rank\nprint(anyccl.spawn(f, 2))") == "[0, 1]\n"


@pytest.mark.parametrize(
    ("failure", "words", "cause"),
    [
        (lambda: 1 / 0, r"(?s)rank 1 failed.*in body.*ZeroDivisionError", ZeroDivisionError),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), "rank 1 was killed by SIGSEGV|rank 1 died", object),
    ],
)
def test_a_failure_comes_back_and_leaves_no_process(failure, words, cause, tmp_path):
    def body(comm):
        (tmp_path / str(os.getpid())).touch()
        comm.barrier()
        [comm.barrier, failure, lambda: time.sleep(600)][comm.rank]()

    with pytest.raises(anyccl.RankFailed, match=words) as raised:
        anyccl.spawn(body, 3)
    assert raised.value.peer == 1 and isinstance(raised.value.__cause__, cause)
    assert_all_end(tmp_path, 3)


def test_nothing_outlives_a_killed_caller(tmp_path, tmp_path_factory):
    body = f"def f(comm): open(f'{tmp_path}/{{os.getpid()}}', 'w'); comm.barrier(); os.kill(caller, 9); time.sleep(600)"
    script = f"import anyccl, os, time\ncaller = os.getpid()\n{body}\nanyccl.spawn(f, 2)"
    temporary = tmp_path_factory.mktemp("temporary")
    run(sys.executable, "-c", script, status=-9, env=os.environ | {"TMPDIR": str(temporary)})
    assert_all_end(tmp_path, 2)
    assert not list(temporary.iterdir())


def test_ctrl_c_ends_it():
    with interrupted():
        anyccl.spawn(lambda _: time.sleep(600), 2)


def test_a_job_grows(tmp_path):
    settings = {"rendezvous": f"file://{tmp_path}", "interface": "lo", "timeout": TIMEOUT}
    comm = anyccl.connect(**settings)
    assert comm.grow() is None
    with pytest.raises(anyccl.InvalidArgument, match="wait is -1"):
        comm.grow(-1)
    with ThreadPoolExecutor() as pool:
        newcomer = pool.submit(lambda: anyccl.connect(join=True, **settings).all_gather_object("new"))
        grown = comm.grow(wait=TIMEOUT)
        assert grown.all_gather_object("old") == newcomer.result() == ["old", "new"]
    assert (grown.former_rank(0), grown.former_rank(1)) == (0, None)
    with interrupted():
        comm.grow(wait=TIMEOUT)
