"""Runs a group's collectives one at a time, in the order in which they were made."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from torch import Tensor

from .work import Queued

LIMIT = 65_536
_MOST_BLOCKED_CALLBACKS = 256


class Turns:
    """A thread runs those that nobody waits for. Any other is run by its caller, which saves two wake-ups."""

    def __init__(self) -> None:
        self._waiting: deque[Queued] = deque()
        self._running = threading.RLock()
        self._bell: SimpleQueue[bool] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._is_stopped = False
        # A future's callbacks may wait for anything, later collectives included. A thread starts only if all are busy.
        self._callbacks = ThreadPoolExecutor(_MOST_BLOCKED_CALLBACKS, "anyccl-future")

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
        if self._is_stopped:
            self.run_now(lambda: None)
        elif self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="anyccl-torch", daemon=True)
            self._thread.start()
        self._bell.put(True)
        return work

    def _run_next(self) -> None:
        if self._waiting:
            self._waiting.popleft().run(self._call_back)

    def _call_back(self, callbacks: Callable[[], None]) -> None:
        try:
            self._callbacks.submit(callbacks)
        # The group or the interpreter is shutting down.
        except RuntimeError:
            callbacks()

    def _help_with(self, work: Queued) -> None:
        if self._running.acquire(blocking=False):
            try:
                while self._waiting and not work.is_completed():
                    self._run_next()
            finally:
                self._running.release()

    def _serve(self) -> None:
        while self._bell.get():
            with self._running:
                self._run_next()

    def stop(self, limit: float | None) -> bool:
        """Lets the threads end once the queue is empty. Returns whether it is, within `limit` seconds."""
        self._is_stopped, thread = True, self._thread
        self._bell.put(False)
        if thread is not None and thread is not threading.current_thread():
            thread.join(limit)
            if thread.is_alive():
                return False
        self._callbacks.shutdown(wait=False)
        return True
