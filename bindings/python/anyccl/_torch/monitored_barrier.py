"""`dist.monitored_barrier`: rank 0 hears from every rank, and names those that it does not hear from in time.

Programs and torch's own tests look for Gloo's words in the errors, so these errors use the same words.
"""

import time
from collections.abc import Callable
from datetime import timedelta

from .._communicator import Transfer
from .._errors import Error, Timeout
from .._native import Handle
from .links import Links

# This is above all of torch's tags.
_TAG = 1 << 31
_MIN_WAIT_SECONDS = 1e-3


def _post(handle: Handle, make: Callable[..., Transfer], peer: int) -> Callable[[float], int]:
    return handle.post(make(bytearray(1), peer, tag=_TAG)._parts, None, None).wait


def _monitor(handle: Handle, limit: float, is_waiting_for_all: bool) -> None:
    deadline, failures = time.monotonic() + limit, dict[int, Error]()
    arrivals = {peer: _post(handle, Transfer.recv, peer) for peer in range(1, handle.size)}
    for peer, wait in arrivals.items():
        try:
            wait(max(deadline - time.monotonic(), _MIN_WAIT_SECONDS))
        except Error as failure:
            failures[peer] = failure
    if failures:
        error = next(iter(failures.values()))
        # A rank's death also fails the receives from ranks that are merely late.
        missing = list(failures) if isinstance(error, Timeout) or error.peer is None else [error.peer]
        who = f"Ranks {', '.join(map(str, missing))}" if is_waiting_for_all else f"Rank {missing[0]}"
        lead = "Rank 0 timed out in monitoredBarrier. " if isinstance(error, Timeout) else ""
        error.args = (f"{lead}{who} failed to pass monitoredBarrier in {limit * 1000:.0f} ms: {error}",)
        raise error


def monitored_barrier(links: Links, timeout: timedelta, is_waiting_for_all: bool) -> None:
    handle, group_timeout = links.host.handle, links.host.timeout
    try:
        if handle.rank == 0:
            _monitor(handle, timeout.total_seconds(), is_waiting_for_all)
            for wait in [_post(handle, Transfer.send, peer) for peer in range(1, handle.size)]:
                wait(group_timeout)
        else:
            for make in Transfer.send, Transfer.recv:
                _post(handle, make, 0)(max(group_timeout, timeout.total_seconds() + 1))
    except Error as error:
        if handle.rank != 0:
            reached = f"Rank {handle.rank} successfully reached monitoredBarrier"
            error.args = (f"{reached}, but received errors while waiting for send/recv from rank 0: {error}",)
        links.explain(error)
        raise
