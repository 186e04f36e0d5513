"""What torch gets back from a call."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._errors import Error, Timeout
from .._native import Posted
from .links import Links
from .tensors import store

NO_LIMIT = timedelta(0)
_futures = threading.Lock()


class Finished(dist.Work):
    """A call that has ended. The subclasses are those that may not have."""

    _is_over = True
    _error: BaseException | None = None
    _promise: "Future[Any] | None" = None
    _future: "Future[Any] | None" = None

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
        return self._is_over

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> "Future[Any]":
        with _futures:
            if self._future is not None:
                return self._future
            promise: Future[Any] = Future(devices=list({t.device for t in self._tensors if t.is_cuda}))
            # C++ code, such as DDP's, takes the exception of a promise for its value. That of a callback is an error.
            future = self._future = promise.then(Future.value)
            self._promise, is_over = promise, self._is_over
        if is_over:
            self._keep(promise)
        return future

    def _end(self, error: BaseException | None) -> "Future[Any] | None":
        """Returns the promise that has to be kept now, if there is one."""
        with _futures:
            self._error, self._is_over = error, True
            return self._promise

    def _keep(self, promise: "Future[Any]") -> None:
        if self._error is None:
            promise.set_result(self._tensors)
        else:
            promise.set_exception(self._error if isinstance(self._error, Exception) else Error(repr(self._error)))


class OnStream(Finished):
    """A call on a device, which the stream that was current has yet to run."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        super().__init__(tensors)
        self._device, self._event = device, torch.cuda.current_stream(device).record_event()

    def wait(self, timeout: timedelta = NO_LIMIT) -> bool:
        torch.cuda.current_stream(self._device).wait_event(self._event)
        return True

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def get_future(self) -> "Future[Any]":
        self.wait()
        return super().get_future()


class Queued(Finished):
    """A collective that waits for its turn. `help_with` runs it on the calling thread, if no other is at it."""

    _is_over = False
    # The thread that runs the future's callbacks, which may themselves wait for this.
    _teller = 0

    def __init__(self, tensors: list[Tensor], job: Callable[[], None], help_with: Callable[["Queued"], None]) -> None:
        super().__init__(tensors)
        self._job: Callable[[], None] | None = job
        self._help_with, self._latch = help_with, threading.Lock()
        self._latch.acquire()

    def run(self, call_back: Callable[[Callable[[], None]], None]) -> None:
        job, self._job, error = self._job, None, None
        try:
            if job is not None:
                job()
        except BaseException as raised:  # noqa: BLE001 (whoever waits gets it)
            error = raised
        promise = self._end(error)
        if promise is None:
            self._latch.release()
        else:
            call_back(lambda: self._tell(promise))
        # Ctrl-C belongs to the thread that is running this, whatever it was waiting for.
        if error is not None and not isinstance(error, Exception):
            raise error

    def _tell(self, promise: "Future[Any]") -> None:
        self._teller = threading.get_ident()
        try:
            self._keep(promise)
        finally:
            self._latch.release()

    def wait(self, timeout: timedelta = NO_LIMIT) -> bool:
        limit = timeout.total_seconds() if timeout > NO_LIMIT else -1
        if self._latch.locked() and self._teller != threading.get_ident():
            if limit < 0:
                self._help_with(self)
            if not self._latch.acquire(timeout=min(limit, threading.TIMEOUT_MAX)):
                raise Timeout(f"wait timed out after {limit} s; the collective goes on until the group's timeout")
            self._latch.release()
        return super().wait()


class Transferring(Finished):
    """A posted send or receive. A receive arrives in `inbox`, which may be the tensor itself."""

    _is_over = False
    _peer = -1

    def __init__(
        self, tensor: Tensor, inbox: Tensor | None, posted: Posted, links: Links, explain: Callable[[Error], None]
    ) -> None:
        super().__init__([tensor])
        self._inbox, self._posted, self._links, self._explain = inbox, posted, links, explain
        self._ending = threading.Lock()

    def _finish(self, timeout: float) -> None:
        error: Exception | None = None
        try:
            self._peer = self._posted.wait(timeout)
        except Error as raised:
            self._explain(raised)
            error = raised
        with self._ending:
            if self._is_over:
                return
            try:
                if error is None and self._inbox is not None:
                    store(self._tensors[0], self._inbox)
            except RuntimeError as raised:
                error = raised
            promise = self._end(error)
        if promise is not None:
            self._keep(promise)

    def wait(self, timeout: timedelta = NO_LIMIT) -> bool:
        if not self._is_over:
            self._finish(timeout.total_seconds() if timeout > NO_LIMIT else self._links.timeout)
        return super().wait()

    def is_completed(self) -> bool:
        if not self._is_over and self._posted.is_done():
            self._finish(self._links.timeout)
        return self._is_over

    def get_future(self) -> "Future[Any]":
        if self._future is None and not self.is_completed():
            self._links.watch(lambda: self._finish(self._links.timeout))
        return super().get_future()

    def _source_rank(self) -> int:
        return self._peer

    source_rank = _source_rank
