"""Calls that go on in the background."""

import os
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar, cast

from . import _native
from ._errors import Error
from ._exit import is_failing

_Result = TypeVar("_Result")

# The handle's methods that have to come after the collectives that have been started.
_IN_ORDER = frozenset({"run", "recv_up_to", "split", "shrink", "grow", "allocate", "write_trace"})


class Request(Generic[_Result]):
    """A call that has been started. Leave its arrays alone until you have waited for it, or awaited it.

    The result is the source of a receive, and otherwise `None`. The timeout of a send or receive counts from that wait.
    """

    def __init__(self, handle: _native.Handle, posted: _native.Posted, timeout: float | None, is_recv: bool) -> None:
        # Holding the handle keeps the communicator open.
        self._handle, self._posted, self._is_recv = handle, posted, is_recv
        self._timeout = handle.timeout if timeout is None else timeout
        self._ended: Future[None] | None = None

    def done(self) -> bool:
        """Whether the call has ended, so that `wait` would not block."""
        return self._posted.is_done()

    def wait(self) -> _Result:
        """Waits for the call to end, and returns its result or raises its error."""
        source = self._posted.wait(self._timeout)
        return cast(_Result, source if self._is_recv else None)

    def cancel(self) -> None:
        """Takes back a receive that no message has matched yet, which then raises `Aborted`. Any other call goes on."""
        self._posted.cancel()

    def __await__(self) -> Generator[Any, None, _Result]:
        import asyncio

        if self._ended is None:
            self._ended = Future()
            # A running future cannot be cancelled, so a task that is cancelled leaves it to the others.
            self._ended.set_running_or_notify_cancel()
            self._posted.call_when_done(partial(self._ended.set_result, None), self._timeout)
        yield from asyncio.wrap_future(self._ended)
        return self.wait()


class Background:
    """Stands in for a communicator's handle from its first non-blocking call on, and keeps the calls in order."""

    def __init__(self, handle: _native.Handle) -> None:
        handle.start_posting()
        self._handle, self._process = handle, os.getpid()
        self._last_collective: Request[None] | None = None
        # The sends and collectives that may be unfinished, and the length at which to look which still are.
        self._outgoing: list[Request[Any]] = []
        self._prune_at = 64

    def _track(self, request: Request[Any]) -> None:
        if len(self._outgoing) >= self._prune_at:
            self._outgoing = [each for each in self._outgoing if not each.done()]
            self._prune_at = 64 + 2 * len(self._outgoing)
        self._outgoing.append(request)

    def submit(self, *arguments: Any) -> Request[None]:
        """Takes the arguments of the handle's `run`."""
        self._last_collective = Request(self._handle, self._handle.submit(*arguments), None, is_recv=False)
        self._track(self._last_collective)
        return self._last_collective

    def post(self, transfer: "_native._Transfer", stream: int | None, timeout: float | None) -> Request[Any]:
        is_send = transfer[0]
        request: Request[Any] = Request(self._handle, self._handle.post(transfer, stream, timeout), timeout, not is_send)
        if is_send:
            self._track(request)
        return request

    def batch(
        self, transfers: "Sequence[_native._Transfer]", stream: int | None, timeout: float | None
    ) -> list[int | None]:
        # The peer may start a collective only after this message, so a single transfer must not wait for one.
        if len(transfers) == 1 and self._last_collective is not None and not self._last_collective.done():
            return [self.post(transfers[0], stream, timeout).wait()]
        self._await_collectives()
        return self._handle.batch(transfers, stream, timeout)

    def _await_collectives(self) -> None:
        """Waits here, where Ctrl-C works. A collective's error has failed the communicator, or is its request's alone."""
        last = self._last_collective
        try:
            if last is not None:
                with suppress(Error):
                    last.wait()
        except BaseException:
            # The other ranks would otherwise take this rank's next call for the one that was interrupted.
            self._handle.abort()
            raise

    def finish(self, *, is_at_exit: bool = False) -> None:
        """Waits for the sends and collectives, unless the program is failing. Closing would abort them."""
        outgoing, self._outgoing = self._outgoing, []
        if os.getpid() == self._process and not is_failing(is_at_exit=is_at_exit):
            for request in outgoing:
                with suppress(Error):
                    request.wait()

    def close(self) -> None:
        try:
            self.finish()
        finally:
            self._handle.close()

    def __getattr__(self, name: str) -> Any:
        if name in _IN_ORDER:
            self._await_collectives()
        return getattr(self._handle, name)
