"""A process group's communicators: one for the host, and those for a GPU, which connect when first needed."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch._C._distributed_c10d import Store

from .. import _exit, _native
from .._communicator import as_text
from .._errors import Error, InvalidArgument, Timeout, Unsupported
from . import settings
from .device import DeviceLink
from .notifier import Notifier

# How long unfinished collectives get when the program is ending on an exception. Its calls may no longer match the other
# ranks', so they may never finish.
_GRACE_SECONDS = 0.5


class _Store:
    """Presents torch's store, under a prefix, as an anyccl store."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix

    def set(self, key: str, value: bytes, /) -> None:
        store: Any = self._store
        store.set(self._prefix + key, value)

    def get(self, key: str, /) -> bytes | None:
        key = self._prefix + key
        return self._store.get(key) if self._store.check([key]) else None


def _explain(global_ranks: list[int], failures: list[Error], error: BaseException) -> None:
    """Adds global ranks and the timeout's origin to an error, and puts the group's first failure in `failures`."""
    notes = []
    if global_ranks and isinstance(error, Error) and error.peer is not None:
        error.job_peer = global_ranks[error.peer]
        notes.append(f"in this group of {len(global_ranks)}, rank {error.peer} is global rank {error.job_peer}")
    if isinstance(error, Timeout):
        notes.append("the timeout is that of init_process_group or new_group, unless the call has its own")
    if notes:
        error.args = (f"{error} ({'; '.join(notes)})",)
    if not failures and not isinstance(error, InvalidArgument | Unsupported):
        # This is a copy, since the traceback of the original would keep the program's frames alive.
        failures.append(type(error)(str(error), error.peer, error.job_peer) if isinstance(error, Error) else Error(repr(error)))


class Links:
    def __init__(
        self, store: Store, rank: int, size: int, global_ranks: list[int], timeout: timedelta, host: _native.Handle | None
    ) -> None:
        """`global_ranks` is empty for the default group. `host` is the host's communicator, if that has connected."""
        self._global_ranks, self.failures = global_ranks, list[Error]()
        self.explain = partial(_explain, global_ranks, self.failures)
        self.store, self._process, self._is_closing, self._is_closed = store, os.getpid(), False, False
        job_size = torch.distributed.get_world_size() if global_ranks else size
        self._settings = {"rank": rank, "world_size": size, **settings.for_group(store, job_size, timeout)}
        seconds = timeout.total_seconds()
        if host is None:
            host = self._connect("host/", settings.for_host(), self.explain)
            seconds = host.timeout
        host.start_posting()
        self.host = _native.CallQueue(host, seconds, self.explain)
        self.device: DeviceLink | None = None
        # All GPU communicators: the group's own, which is `self.device`, and those of pairs of ranks.
        self._device_links: list[DeviceLink] = []
        self.notifier = Notifier(self.host)
        # An orderly close first calls these, which wait for unfinished work.
        self.before_close: list[Callable[[], None]] = []
        _exit.close_when_child_ends(self)

    def _connect(
        self, prefix: str, own_settings: dict[str, object], explain: Callable[[BaseException], None]
    ) -> _native.Handle:
        try:
            return _native.connect_group(as_text(self._settings | own_settings), _Store(self.store, prefix))
        except Error as error:
            explain(error)
            raise

    def _connect_device(self, prefix: str, device: torch.device, global_ranks: list[int], **place: int) -> DeviceLink:
        own = {"device": f"{'rocm' if torch.version.hip else 'cuda'}:{device.index}", "timeout": self.host.timeout}
        handle = self._connect(prefix, {**own, **place}, partial(_explain, global_ranks, self.failures))
        return self._link(handle, device, global_ranks)

    def _link(self, handle: _native.Handle, device: torch.device, global_ranks: list[int]) -> DeviceLink:
        queue = _native.CallQueue(handle, self.host.timeout, partial(_explain, global_ranks, self.failures))
        link = DeviceLink(queue, device, global_ranks)
        self._device_links.append(link)
        if self._is_closed:
            link.close()
        return link

    def on_device(self, device: torch.device) -> DeviceLink:
        """Returns the group's GPU communicator. All ranks call this together, so the first call can connect it."""
        if self.device is None:
            self.device = self._connect_device("device/", device, self._global_ranks)
        if device.index != self.device.device.index:
            reason = f"a tensor is on {device}; expected {self.device.device}, as in this group's earlier calls"
            raise self.device.queue.refuse("barrier", reason)
        return self.device

    def split_device(self, ranks: list[int]) -> Callable[["Links"], None]:
        """Splits the GPU communicator, on all ranks together. Returns a function that gives the result to the new group."""
        parent, rank = self.device, self.host.handle.rank
        if parent is None or not parent.uses_vendor:
            return lambda _: None
        try:
            handle = parent.handle.split(*((min(ranks), ranks.index(rank)) if rank in ranks else (None, 0)))
        except Error as error:
            self.explain(error)
            raise

        def attach_to_child(child: Links) -> None:
            child.device = handle and child._link(handle, parent.device, child._global_ranks)

        return attach_to_child

    def connect_pair(self, peer: int, device: torch.device) -> list[DeviceLink]:
        """Connects two communicators for this rank and `peer`, in which the lower of the two is rank 0.

        Without NCCL or RCCL, the list is empty.
        """
        ranks = sorted([self.host.handle.rank, peer])
        global_ranks = [self._global_ranks[rank] for rank in ranks] if self._global_ranks else ranks
        place = {"rank": 1 - ranks.index(peer), "world_size": 2}
        first = self._connect_device(f"pair/{ranks[0]}/{ranks[1]}/", device, global_ranks, **place)
        if second := first.uses_vendor and first.handle.split(0, 0):
            return [first, self._link(second, device, global_ranks)]
        self._device_links.remove(first)
        first.close()
        return []

    def shrink(self, exclude: list[int], *, aborts: bool) -> tuple[_native.Handle, list[int]]:
        """Shrinks the host's communicator. Also returns the survivors' global ranks, unless this is the default group."""
        if aborts:
            self.abort()
        self.host.drain(None)
        try:
            handle = self.host.handle.shrink(exclude)
        except Error as error:
            self.explain(error)
            raise
        # Closing must not wait for a GPU that waits for a lost rank.
        self.failures.append(Error("the group has been shrunk"))
        return handle, self._global_ranks and [self._global_ranks[rank] for rank in handle.former_ranks]

    def _queues(self) -> list[_native.CallQueue]:
        return [self.host, *(link.queue for link in self._device_links)]

    def set_timeout(self, timeout: timedelta) -> None:
        for queue in self._queues():
            queue.timeout = timeout.total_seconds()

    def abort(self) -> None:
        for queue in self._queues():
            queue.handle.abort()

    def close(self, *, is_at_exit: bool = False, is_failing: bool = False) -> None:
        """Lets the calls that were made finish, unless the program is failing."""
        if os.getpid() != self._process or self._is_closing:
            return
        self._is_closing, is_failing = True, is_failing or _exit.is_failing(is_at_exit=is_at_exit)
        _native.unbind_operator(self.host)
        try:
            self.host.drain(_GRACE_SECONDS if is_failing else None)
            # A program that has been told of a failure is cleaning up after it.
            if not (is_failing or self.failures):
                for finish in self.before_close:
                    finish()
                for link in self._device_links:
                    link.synchronize()
        finally:
            self._is_closed = True
            self.before_close.clear()
            for link in self._device_links:
                link.abort_after(_GRACE_SECONDS)
            self.host.close()
            for link in self._device_links:
                link.close()
            self.notifier.join()
