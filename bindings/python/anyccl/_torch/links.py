"""A process group's communicators: one for the host, and one for a device from when a collective first needs it."""

import os
import sys
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch._C._distributed_c10d import Store

from .. import _native
from .._communicator import as_text
from .._errors import Error, Timeout
from .._exit import close_when_child_ends
from . import settings
from .notifier import Notifier

# How long unfinished collectives get when the program is ending on an exception, and so may have left the ranks' order.
_GRACE_SECONDS = 0.5


class _Store:
    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix

    def set(self, key: str, value: bytes, /) -> None:
        store: Any = self._store
        store.set(self._prefix + key, value)

    def get(self, key: str, /) -> bytes | None:
        key = self._prefix + key
        return self._store.get(key) if self._store.check([key]) else None


def _explain(global_ranks: list[int], error: BaseException) -> None:
    """Adds what only torch knows."""
    notes = []
    if global_ranks and isinstance(error, Error) and error.peer is not None:
        error.job_peer = global_ranks[error.peer]
        notes.append(f"in this group of {len(global_ranks)}, rank {error.peer} is global rank {error.job_peer}")
    if isinstance(error, Timeout):
        notes.append("the timeout is that of init_process_group or new_group, unless the call has its own")
    if notes:
        error.args = (f"{error} ({'; '.join(notes)})",)


def _is_failing(*, is_at_exit: bool) -> bool:
    """Whether an exception is on its way out, or has just ended the program."""
    if is_at_exit and hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        return True
    error = sys.exception()
    return bool(error.code) if isinstance(error, SystemExit) else isinstance(error, Exception | KeyboardInterrupt)


class Links:
    def __init__(self, store: Store, rank: int, size: int, global_ranks: list[int], timeout: timedelta) -> None:
        """`global_ranks` is empty for the default group."""
        self.explain = partial(_explain, global_ranks)
        self._store, self._process, self._is_closed = store, os.getpid(), False
        job_size = torch.distributed.get_world_size() if global_ranks else size
        self._settings = {"rank": rank, "world_size": size, **settings.for_group(store, job_size, timeout)}
        self.host = self._connect("host/", settings.for_host())
        self.device: _native.CallQueue | None = None
        self._device_index: int | None = None
        self.notifier = Notifier(self.host)
        close_when_child_ends(self)

    def _connect(self, prefix: str, own_settings: dict[str, object]) -> _native.CallQueue:
        try:
            connected = _native.connect_group(as_text(self._settings | own_settings), _Store(self._store, prefix))
        except Error as error:
            self.explain(error)
            raise
        return _native.CallQueue(*connected, self.explain)

    def on_device(self, device: torch.device) -> _native.CallQueue:
        """All ranks get here together, so the first time can connect."""
        if self.device is None:
            name = f"{'rocm' if torch.version.hip else 'cuda'}:{device.index}"
            self.device = self._connect("device/", {"device": name, "timeout": self.host.timeout})
            self._device_index = device.index
        if device.index != self._device_index:
            reason = f"a tensor is on {device}; expected cuda:{self._device_index}, as in this group's earlier calls"
            raise self.device.refuse("barrier", reason)
        return self.device

    def _queues(self) -> list[_native.CallQueue]:
        return [self.host] if self.device is None else [self.host, self.device]

    def set_timeout(self, timeout: timedelta) -> None:
        for queue in self._queues():
            queue.timeout = timeout.total_seconds()

    def synchronize(self) -> None:
        if self.device is not None:
            self.device.run([("synchronize", None, None, None, 0, None)], None, None)

    def abort(self) -> None:
        for queue in self._queues():
            queue.handle.abort()

    def close(self, *, is_at_exit: bool = False) -> None:
        """Lets the collectives that were made finish, unless the program is failing."""
        if os.getpid() != self._process or self._is_closed:
            return
        self._is_closed, is_failing = True, _is_failing(is_at_exit=is_at_exit)
        _native.unbind_operator(self.host)
        try:
            self.host.drain(_GRACE_SECONDS if is_failing else None)
            if not is_failing:
                self.synchronize()
        finally:
            for queue in self._queues():
                queue.close()
            self.notifier.join()
