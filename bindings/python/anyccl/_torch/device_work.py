"""What torch gets back from a call on a GPU."""

from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from .._errors import Error, Timeout
from .device import Launch, poll
from .eager import never_compiled
from .links import Links
from .work import NO_LIMIT, Finished, Pending, seconds


@never_compiled
class OnStream(Pending):
    """Waiting for it only makes the current stream wait, unless the wait has a timeout or the program handles errors."""

    def __init__(self, tensors: list[Tensor], links: Links, launch: Launch) -> None:
        super().__init__(tensors, links)
        self._launch = launch
        self._is_over = launch.is_captured or not launch.link.handles_errors

    def _has_ended(self) -> bool:
        try:
            return self._error is not None or self._launch.has_finished()
        except Error as error:
            self._error = error
            return True

    def _conclude(self) -> BaseException | None:
        return self._error

    def _finish(self, limit: float | None = None) -> None:
        if not poll(self._has_ended, limit):
            raise Timeout(f"wait timed out after {limit} s; the call goes on until the group's timeout")
        self._settle()

    def wait(self, timeout: timedelta = NO_LIMIT) -> bool:
        launch, limit = self._launch, seconds(timeout)
        if not self._is_over or (limit is not None and not launch.is_captured):
            self._finish(limit)
        super().wait()
        torch.cuda.current_stream(launch.link.device).wait_event(launch.event)
        launch.used = None
        return True

    def is_completed(self) -> bool:
        if has_ended := self._has_ended():
            self._settle()
        return has_ended

    def get_future(self) -> "Future[Any]":
        if not self._is_over:
            self._links.notifier.run_on_thread(self._finish)
        return super().get_future()

    def _keep(self, promise: "Future[Any]") -> None:
        """Whoever uses a future waits for what was on the current stream when it got its value."""
        launch = self._launch
        # A stream with later calls on it would make them wait for those too.
        stream = launch.stream if launch.link.latest is launch else torch.cuda.current_stream(launch.link.device)
        with torch.cuda.stream(stream):
            stream.wait_event(launch.event)
            super()._keep(promise)


@never_compiled
class Deferred(Finished):
    """A call that cannot be made yet. Once it has been, this stands for its work."""

    peer: int | None = None

    def __init__(self, tensors: list[Tensor], advance: Callable[["Deferred", bool], None]) -> None:
        """`advance` does what the program's thread has to for the call to be made. It is told whether it may block."""
        super().__init__(tensors)
        self._advance = advance
        self.made: futures.Future[Finished] = futures.Future()

    def fail(self, error: BaseException) -> None:
        failed = Finished(self._tensors)
        failed._error = error
        self.made.set_result(failed)

    def _work(self, timeout: timedelta = NO_LIMIT) -> Finished:
        if not self.made.done():
            self._advance(self, True)
        try:
            return self.made.result(seconds(timeout))
        except futures.TimeoutError:
            raise Timeout(f"wait timed out after {seconds(timeout)} s; the peer has not made the matching call") from None

    def wait(self, timeout: timedelta = NO_LIMIT) -> bool:
        return self._work(timeout).wait(timeout)

    def is_completed(self) -> bool:
        if not self.made.done():
            self._advance(self, False)
        return self.made.done() and self._work().is_completed()

    def exception(self) -> BaseException | None:
        return self._work().exception() if self.made.done() else None

    def get_future(self) -> "Future[Any]":
        return self._work().get_future()

    def _when_over(self, callback: Callable[[], None]) -> None:
        self.made.add_done_callback(lambda made: made.result()._when_over(callback))

    def _report(self, future: "Future[int]") -> None:
        self._work()._report(future)

    def source_rank(self) -> int:
        return -1 if self.peer is None else self.peer

    _source_rank = source_rank
