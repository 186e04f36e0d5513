"""A communicator for one GPU, and the stream on which its asynchronous calls overlap with the program's own work."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from .._errors import Error
from .._native import CallQueue
from . import settings

_LONGEST_PAUSE = 1e-3


def poll(is_done: Callable[[], bool], limit: float | None) -> bool:
    """Polls `is_done` with backoff, and returns whether it became true within `limit` seconds."""
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        if limit is not None and waited >= limit:
            return False
        time.sleep(min(waited / 8, _LONGEST_PAUSE))
    return True


class Launch:
    """Work that has been enqueued on a stream, with the event that follows it."""

    def __init__(self, link: "DeviceLink", stream: Any, used: object) -> None:
        self.link, self.stream, self.event, self.mark = link, stream, stream.record_event(), link.queue.mark()
        self.is_captured = torch.cuda.is_current_stream_capturing()
        # This keeps the work's tensors alive. Torch's allocator reuses freed memory at once, for work on the stream that
        # it was allocated on, which would not wait for the side stream.
        self.used = used

    def has_finished(self) -> bool:
        """Returns whether the stream has run the work, and raises if the work has failed."""
        return self.link.queue.has_finished(self.mark) and bool(self.event.query())


class DeviceLink:
    """A communicator for one GPU, with its call queue and its side stream."""

    def __init__(self, queue: CallQueue, device: torch.device, global_ranks: list[int]) -> None:
        self.queue, self.handle, self.device = queue, queue.handle, device
        self.handles_errors = settings.handles_device_errors()
        # Without NCCL or RCCL, the calls go through the host and block.
        self.uses_vendor = queue.watch_device(not self.handles_errors, global_ranks)
        self.latest: Launch | None = None
        self._unfinished: deque[Launch] = deque()

    @cached_property
    def _side_stream(self) -> Any:
        # With a high priority, its kernels start ahead of the computation that is queued.
        return torch.cuda.Stream(self.device, priority=-1)  # type: ignore[no-untyped-call]

    def launch(self, enqueue: Callable[[], None], *, on_side_stream: bool, ready: Any = None) -> Launch:
        """Calls `enqueue`, which holds the tensors, on the current stream or on the side stream.

        The side stream first waits for the event `ready`, or without one for what is on the current stream.
        """
        stream = torch.cuda.current_stream(self.device)
        on_side_stream = on_side_stream and self.uses_vendor
        if on_side_stream:
            self._side_stream.wait_event(stream.record_event() if ready is None else ready)
            stream = self._side_stream
        with torch.cuda.stream(stream):
            enqueue()
            launch = Launch(self, stream, enqueue if on_side_stream else None)
        # A work that is never waited for, as in DDP, has its tensors held here until it has run. That is skipped during
        # a graph capture, which querying an event would end.
        if on_side_stream and not launch.is_captured:
            while self._unfinished and (self._unfinished[0].used is None or self._unfinished[0].event.query()):
                self._unfinished.popleft().used = None
            self._unfinished.append(launch)
        self.latest = launch if on_side_stream else self.latest
        return launch

    def synchronize(self) -> None:
        self.queue.run([("synchronize", None, None, None, 0, None, None, (None, None))], None, None)

    def abort_after(self, seconds: float) -> None:
        """Aborts the communicator unless its pending calls finish within `seconds`."""
        mark = self.queue.mark()
        with suppress(Error):
            if not poll(lambda: self.queue.has_finished(mark), seconds):
                self.handle.abort()

    def close(self) -> None:
        self.queue.close()
        # The copies that follow a call, or a call that was aborted, may still be running.
        if self.latest is not None and self._unfinished:
            with suppress(RuntimeError):
                poll(self._unfinished[-1].event.query, 1)
        self.latest = None
        self._unfinished.clear()
