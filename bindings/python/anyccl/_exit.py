"""What closing a communicator needs to know about how the process ends.

A `multiprocessing` child ends by `_exit`, which runs no exit hooks, so the other ranks would see it as having died.
"""

import os
import sys
import threading
import weakref
from typing import Any, Protocol


class _Closable(Protocol):
    def close(self) -> None: ...


# The open communicators are kept by process id, since a forked child inherits this dict but
# not its parent's communicators or finalizers.
_open: dict[int, weakref.WeakSet[_Closable]] = {}


def _close_all() -> None:
    # The process is about to wait for its other threads in this same way, and they may still be making calls.
    threading._shutdown()  # type: ignore[attr-defined]
    for each in list(_open[os.getpid()]):
        each.close()


def close_when_child_ends(closable: _Closable) -> None:
    util: Any = sys.modules.get("multiprocessing.util")
    if util is None or util.process.parent_process() is None:
        return
    if os.getpid() not in _open:
        _open[os.getpid()] = weakref.WeakSet()
        util.Finalize(None, _close_all, exitpriority=-sys.maxsize)
    _open[os.getpid()].add(closable)


def is_failing(*, is_at_exit: bool) -> bool:
    """Whether an exception is propagating, or has just ended the program."""
    if is_at_exit and hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        return True
    error = sys.exception()
    return bool(error.code) if isinstance(error, SystemExit) else isinstance(error, Exception | KeyboardInterrupt)
