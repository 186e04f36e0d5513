"""The threads that complete the futures of calls which nobody is waiting for."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from .._native import CallQueue

_MOST_BLOCKED_CALLBACKS = 256


class Notifier:
    """A pool of threads that complete futures.

    A future's callbacks may wait for anything, later collectives included, so another thread starts when all are busy.

    The pool takes no lock, because a signal handler may make a call wherever it has interrupted the main thread.
    """

    def __init__(self, queue: CallQueue) -> None:
        self._queue = queue
        self._threads: weakref.WeakValueDictionary[int, threading.Thread] = weakref.WeakValueDictionary()
        self._servers = 0
        self._idle: list[None] = []

    def run_on_thread(self, body: Callable[[], None]) -> None:
        thread = threading.Thread(target=body, name="anyccl-future", daemon=True)
        thread.start()
        self._threads[id(thread)] = thread

    def _add_server(self) -> None:
        self._servers += 1
        self.run_on_thread(self._serve)

    def start(self) -> None:
        if self._servers == 0:
            self._add_server()

    def _serve(self) -> None:
        self._idle.append(None)
        while (complete := self._queue.next_ended()) is not None:
            self._idle.pop()
            if not self._idle and self._servers < _MOST_BLOCKED_CALLBACKS:
                # No thread can start while the interpreter shuts down.
                with suppress(RuntimeError):
                    self._add_server()
            complete()
            # The callback would keep the call's tensors alive while this thread is idle.
            del complete
            self._idle.append(None)

    def join(self) -> None:
        """Waits for the threads, since one that is inside torch when the interpreter ends would abort the process."""
        for reference in self._threads.valuerefs():
            if (thread := reference()) not in (None, threading.current_thread()):
                thread.join(1)
