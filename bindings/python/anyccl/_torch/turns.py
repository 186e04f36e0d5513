"""Runs a group's collectives one at a time, in the order in which they were made."""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from torch import Tensor

from .work import Queued

LIMIT = 65_536


class Turns:
    """A thread runs those that nobody waits for. Any other is run by its caller, which saves two wake-ups."""

    def __init__(self) -> None:
        self._waiting: deque[Queued] = deque()
        # Held through a collective and its future's callbacks, which may make further ones.
        self._running = threading.RLock()
        self._callers: list[int] = []
        self._bell: SimpleQueue[bool] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def run_now(self, job: Callable[[], None]) -> None:
        with self._running:
            while self._waiting:
                self._run_next()
            job()

    def enqueue(self, tensors: list[Tensor], job: Callable[[], None]) -> Queued:
        # Past the limit the caller does some of the work, as it would if it had waited.
        if len(self._waiting) >= LIMIT:
            with self._running:
                self._run_next()
        work = Queued(tensors, job, self._help_with)
        self._waiting.append(work)
        if threading.get_ident() in self._callers:
            # A callback may go on to wait for the future, which no other thread could complete meanwhile.
            self._help_with(work)
        else:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="anyccl-torch", daemon=True)
                self._thread.start()
            self._bell.put(True)
        return work

    def _run_next(self) -> None:
        if self._waiting:
            self._callers.append(threading.get_ident())
            try:
                self._waiting.popleft().run()
            finally:
                self._callers.pop()

    def _help_with(self, work: Queued) -> bool:
        if not self._running.acquire(blocking=False):
            return False
        try:
            while self._waiting and not work.is_completed():
                self._run_next()
        finally:
            self._running.release()
        return work.is_completed()

    def _serve(self) -> None:
        while self._bell.get():
            with self._running:
                self._run_next()

    def stop(self, limit: float | None) -> bool:
        """Lets the thread end once the queue is empty. Returns whether it has, within `limit` seconds."""
        thread = self._thread
        if thread is None or thread is threading.current_thread():
            return True
        self._bell.put(False)
        thread.join(limit)
        return not thread.is_alive()
