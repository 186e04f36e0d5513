"""The `Work` classes that torch gets back from a call. `device_work` has those for GPUs."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import _native
from .._errors import Error, Timeout
from .eager import never_compiled
from .links import Links
from .tensors import copy_into

NO_LIMIT = timedelta(0)
# The values of torch's `WorkResult`.
_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)


def seconds(timeout: timedelta) -> float | None:
    """Returns the timeout in seconds, or `None` if there is none, which torch marks with zero or a negative value."""
    return timeout.total_seconds() if timeout > NO_LIMIT else None


def forward(futures: "list[Future[Any]]", promise: "Future[Any]", device: torch.device | None) -> None:
    """Gives `promise` the tensors of all the futures, once all of them are complete."""

    def fulfil(_: object) -> None:
        # A wait holds up the current stream, and the promise passes that on to its own users.
        stream = None if device is None else torch.cuda.stream(torch.cuda.Stream(device))  # type: ignore[no-untyped-call]
        try:
            with stream or nullcontext():
                promise.set_result([tensor for future in futures for tensor in future.wait()])
        except RuntimeError as error:
            promise.set_exception(error)

    torch.futures.collect_all(futures).add_done_callback(fulfil)


@never_compiled
class Finished(dist.Work):
    """A call that has ended. The subclasses are those that may not have."""

    _error: BaseException | None = None

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta = NO_LIMIT) -> bool:
        if self._error is not None:
            raise self._error
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def _when_over(self, callback: Callable[[], None]) -> None:
        callback()

    def get_future(self) -> "Future[Any]":
        promise: Future[Any] = Future(devices=list({t.device for t in self._tensors if t.is_cuda}))
        # C++ code, such as DDP's, mistakes an exception set on a promise for its value. One that a callback raises
        # counts as an error, so the caller gets a second future, chained to the promise.
        future = promise.then(Future.value)
        self._when_over(partial(self._fulfil, promise))
        return future

    def _fulfil(self, promise: "Future[Any]") -> None:
        if self._error is None:
            promise.set_result(self._tensors)
        else:
            promise.set_exception(self._error if isinstance(self._error, Exception) else Error(repr(self._error)))

    def get_future_result(self) -> "Future[int]":
        """Torch's flight recorder asks for this."""
        future: Future[int] = Future()
        self._when_over(partial(self._report, future))
        return future

    def _report(self, future: "Future[int]") -> None:
        failure = _TIMEOUT if isinstance(self._error, Timeout) else _COMM_ERROR
        future.set_result(_SUCCESS if self._error is None else failure)


@never_compiled
class Pending(Finished):
    """A call that is running in the background. The first thread to learn of that completes its futures."""

    _is_over = False

    def __init__(self, tensors: list[Tensor], links: Links) -> None:
        super().__init__(tensors)
        self._links = links
        self._callbacks: deque[Callable[[], None]] = deque()
        # As on Gloo, `wait` returns after the futures' callbacks, which may themselves call it.
        self._completion_lock = threading.RLock()

    def _conclude(self) -> BaseException | None:
        """Called once, when the call has ended. Returns its error."""
        raise NotImplementedError

    def _complete(self) -> None:
        with self._completion_lock:
            if not self._is_over:
                self._error = self._conclude()
                self._is_over = True
            self._call_back()

    def _call_back(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.popleft()
            except IndexError:
                return
            callback()

    def _when_over(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        if self._is_over:
            self._call_back()


@never_compiled
class Queued(Pending):
    """A collective in the host's queue."""

    def __init__(self, tensors: list[Tensor], links: Links, queued: _native.Queued) -> None:
        super().__init__(tensors, links)
        self._queued = queued

    def _conclude(self) -> BaseException | None:
        return self._queued.error()

    def _when_over(self, callback: Callable[[], None]) -> None:
        super()._when_over(callback)
        if self._queued.is_done():
            if not self._is_over:
                self._complete()
        else:
            self._links.notifier.start()
            self._queued.watch(self._complete)

    def wait(self, timeout: timedelta = NO_LIMIT) -> bool:
        limit = seconds(timeout)
        try:
            if not self._queued.wait(limit):
                raise Timeout(f"wait timed out after {limit} s; the collective goes on until the group's timeout")
        finally:
            # This has to happen after Ctrl-C too, since the notifier leaves a call that was waited for to its waiter.
            if self._queued.is_done():
                self._complete()
        return super().wait()

    def is_completed(self) -> bool:
        return self._queued.is_done()

    def exception(self) -> BaseException | None:
        return self._error or self._queued.error()


@never_compiled
class Transferring(Pending):
    """A posted send or receive. A receive that cannot go straight into its tensor has `copy`: a target and a source."""

    _peer = -1

    def __init__(
        self, tensor: Tensor, links: Links, posted: _native.Posted, copy: tuple[Tensor, Tensor] | None
    ) -> None:
        super().__init__([tensor], links)
        self._posted, self._copy = posted, copy

    def _conclude(self) -> BaseException | None:
        try:
            self._peer = self._posted.wait(None)
            if self._copy is not None:
                copy_into(*self._copy)
        except RuntimeError as error:
            self._links.explain(error)
            return error
        return None

    def _finish(self, timeout: timedelta = NO_LIMIT) -> None:
        if not self._is_over:
            try:
                self._posted.wait(seconds(timeout) or self._links.host.timeout)
            except Error:
                # Unless a signal handler raised the error, it is the transfer's own, which `_conclude` gets again.
                if not self._posted.is_done():
                    raise
        self._complete()

    def wait(self, timeout: timedelta = NO_LIMIT) -> bool:
        self._finish(timeout)
        return super().wait()

    def is_completed(self) -> bool:
        if not self._is_over and self._posted.is_done():
            self._complete()
        return self._is_over

    def get_future(self) -> "Future[Any]":
        if not self.is_completed():
            self._links.notifier.run_on_thread(self._finish)
        return super().get_future()

    def source_rank(self) -> int:
        return self._peer

    _source_rank = source_rank


@never_compiled
class Coalesced(Finished):
    """One work for all the calls between torch's start and end of coalescing."""

    def __init__(self, works: list[Any]) -> None:
        super().__init__([])
        self._works = works

    def wait(self, timeout: timedelta = NO_LIMIT) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> "Future[Any]":
        futures = [work.get_future() for work in self._works]
        devices = list({t.device for work in self._works for t in getattr(work, "_tensors", ()) if t.is_cuda})
        promise: Future[Any] = Future(devices=devices)
        forward(futures, promise, devices[0] if devices else None)
        return promise.then(Future.value)
