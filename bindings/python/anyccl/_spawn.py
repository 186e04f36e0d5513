"""Runs a function on several local processes.

The caller starts `anyccl run`, which starts the ranks and sees to it that none is left behind. The function goes to them,
and their results come back, as files in a private folder.
"""

import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TextIO, TypeVar

from ._communicator import connect
from ._errors import Error, InvalidArgument, RankFailed

_Result = TypeVar("_Result")

_MOST_RANKS = 1024


def _pickled(value: object) -> bytes:
    """Unlike `pickle`, this takes the functions and classes of a script or a notebook, which another process cannot import."""
    import cloudpickle  # type: ignore[import-untyped]

    return bytes(cloudpickle.dumps(value))


def _command(function: str, *arguments: object) -> list[str]:
    """The command that calls a function of this module, with the caller's search path."""
    code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import {function} as main; main(*sys.argv[1:])"
    return [sys.executable, "-c", code, *map(str, arguments)]


def _launch(ranks: str, folder: str) -> None:
    """Runs in the launcher's process. Its standard input is a pipe that closes when the caller ends, however that is."""
    from .__main__ import main

    def end_with_caller(pipe: int) -> None:
        os.read(pipe, 1)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=end_with_caller, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.argv[1:] = ["run", "-n", ranks, "--", *_command("_run_rank", folder)]
    sys.exit(main())


def _save(path: Path, content: bytes) -> None:
    """A rank may be killed at any time, so the file gets its name only when it is whole."""
    draft = path.with_suffix(".part")
    draft.write_bytes(content)
    draft.replace(path)


def _run_rank(folder: str) -> None:
    rank, comm = os.environ["RANK"], None
    try:
        function, arguments, settings = pickle.loads(Path(folder, "call").read_bytes())
        comm = connect(**settings)
        if isinstance(result := function(comm, *arguments), Coroutine):
            import asyncio

            result = asyncio.run(result)
        _save(Path(folder, f"{rank}.result"), _pickled(result))
    except BaseException as error:  # noqa: BLE001 (the caller raises it)
        cause = b""
        with suppress(Exception):
            cause = _pickled(error)
        # This comes before leaving the job, so that it is earlier than the errors that it causes on other ranks.
        _save(Path(folder, f"{rank}.error"), pickle.dumps((time.time_ns(), int(rank), traceback.format_exc(), cause)))
        sys.exit(1)
    finally:
        if comm is not None:
            comm.close()


def _forward(source: IO[str], target: TextIO, last: list[str]) -> None:
    """Copies output through Python's own stream, which a notebook shows."""
    for line in source:
        last[0] = line
        # If this thread ended, the pipe would fill and the ranks would wait for ever.
        with suppress(OSError, ValueError):
            target.write(line)


def _failure(folder: Path, launchers_report: str) -> RankFailed:
    errors = sorted(pickle.loads(path.read_bytes()) for path in folder.glob("*.error"))
    named = re.fullmatch(r"anyccl: (rank (\d+) .*)", launchers_report.strip())
    # A rank that has crashed has left no file, and is the cause of the others' errors.
    if named and all(rank != int(named[2]) for _, rank, *_ in errors):
        return RankFailed(named[1], int(named[2]))
    if not errors:
        return RankFailed(launchers_report.strip())
    _, rank, text, cause = errors[0]
    failure = RankFailed(f"rank {rank} failed:\n{text.rstrip()}", rank)
    with suppress(Exception):
        failure.__cause__ = pickle.loads(cause)
    if isinstance(failure.__cause__, Error) and failure.__cause__.job_peer is not None:
        failure.peer = failure.job_peer = failure.__cause__.job_peer
    return failure


def spawn(function: Callable[..., _Result], ranks: int, *arguments: Any, **settings: object) -> list[_Result]:
    """Calls `function(comm, *arguments)` in each of `ranks` new processes, and returns their results in rank order.

    The settings are those of `connect`. If a rank fails, the rest are ended, and `RankFailed` has its traceback.
    """
    if not (isinstance(ranks, int) and 1 <= ranks <= _MOST_RANKS):
        raise InvalidArgument(f"ranks is {ranks!r}; expected 1 to {_MOST_RANKS}")
    with tempfile.TemporaryDirectory(prefix="anyccl-spawn-") as name:
        folder, pipe, report = Path(name), subprocess.PIPE, [""]
        (folder / "call").write_bytes(_pickled((function, arguments, settings)))
        command = _command("_launch", ranks, folder)
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, errors="replace") as launcher:
            streams = (launcher.stdout, sys.stdout, [""]), (launcher.stderr, sys.stderr, report)
            threads = [threading.Thread(target=_forward, args=stream, daemon=True) for stream in streams]
            try:
                for thread in threads:
                    thread.start()
                launcher.wait()
            finally:
                # After Ctrl-C, this has the launcher end the ranks, and waits until it has.
                launcher.terminate()
                launcher.wait()
                for thread in threads:
                    thread.join()
        results = [folder / f"{rank}.result" for rank in range(ranks)]
        if launcher.returncode != 0:
            raise _failure(folder, report[0])
        for rank, path in enumerate(results):
            if not path.exists():
                raise RankFailed(f"rank {rank} ended without returning", rank)
        return [pickle.loads(path.read_bytes()) for path in results]
