"""The `Work` classes that torch gets back from a call on a GPU."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from .._errors import Error, Timeout
from .device import Launch, poll
from .eager import never_compiled
from .links import Links
from .work import NO_LIMIT, Finished, Pending, forward, seconds


@never_compiled
class OnStream(Pending):
    """A call that has been enqueued on a stream.

    `wait` only makes the current stream wait, unless it is given a timeout or the program handles errors itself.
    """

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
        self._complete()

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
            self._complete()
        return has_ended

    def get_future(self) -> "Future[Any]":
        """Blocks until the call has ended, if the program handles errors itself.

        A callback may make a collective. If a background thread ran it, the ranks' orders of calls could differ.
        """
        if not self._is_over:
            self._finish()
        return super().get_future()

    def _fulfil(self, promise: "Future[Any]") -> None:
        """Sets the value on a stream that follows the call, since a future's users wait for the stream current then."""
        launch, link = self._launch, self._launch.link
        # If the call's stream has later calls, a new stream is used, or the future's users would wait for those too.
        is_last = link.latest is launch or launch.is_captured
        stream = launch.stream if is_last else torch.cuda.Stream(link.device)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(stream):
            stream.wait_event(launch.event)
            super()._fulfil(promise)


@never_compiled
class TransferOnStream(OnStream):
    """A send or receive that has been enqueued on a stream."""

    def get_future(self) -> "Future[Any]":
        """Unlike a collective's, this must not block, since the peer may first need a later call of this rank."""

        def finish() -> None:
            torch.cuda.set_device(self._launch.link.device)
            self._finish()

        if not self._is_over:
            self._links.notifier.run_on_thread(finish)
        return Pending.get_future(self)


@never_compiled
class Deferred(Finished):
    """A call that cannot be launched yet. Once it has been, this forwards to the real work, which is `made`."""

    peer: int | None = None

    def __init__(self, tensors: list[Tensor], advance: Callable[["Deferred", bool], None]) -> None:
        """`advance` tries to launch the call from the program's thread. Its second argument says whether it may block."""
        super().__init__(tensors)
        self._advance = advance
        self.made: Finished | None = None
        # These callbacks refer to this work, so each is dropped once it has been called, to break the cycle.
        self._when_made: deque[Callable[[Finished], None]] = deque()

    def resolve(self, made: Finished) -> None:
        self.made = made
        with suppress(IndexError):
            while True:
                self._when_made.popleft()(made)

    def fail(self, error: BaseException) -> None:
        failed = Finished(self._tensors)
        failed._error = error
        self.resolve(failed)

    def _once_made(self, callback: Callable[[Finished], None]) -> None:
        self._when_made.append(callback)
        if self.made is not None:
            self.resolve(self.made)

    def wait(self, timeout: timedelta = NO_LIMIT) -> bool:
        if self.made is None:
            self._advance(self, True)
            poll(lambda: self.made is not None, seconds(timeout))
        if self.made is None:
            raise Timeout(f"wait timed out after {seconds(timeout)} s; the peer has not made the matching call")
        return self.made.wait(timeout)

    def is_completed(self) -> bool:
        if self.made is None:
            self._advance(self, False)
        return self.made is not None and self.made.is_completed()

    def exception(self) -> BaseException | None:
        return None if self.made is None else self.made.exception()

    def get_future(self) -> "Future[Any]":
        if self.made is None:
            self._advance(self, self.peer is None)
        if self.made is not None:
            return self.made.get_future()
        device = self._tensors[0].device
        promise: Future[Any] = Future(devices=[device])
        self._once_made(lambda made: forward([made.get_future()], promise, device))
        return promise.then(Future.value)

    def get_future_result(self) -> "Future[int]":
        future: Future[int] = Future()
        self._once_made(lambda made: made._when_over(partial(made._report, future)))
        return future

    def source_rank(self) -> int:
        return -1 if self.peer is None else self.peer

    _source_rank = source_rank
