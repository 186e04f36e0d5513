"""A process group's communicators: one for the host, and one for a device from when a collective first needs it."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from .. import _native
from .._communicator import as_text
from .collectives import Link


class _Store:
    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix

    def set(self, key: str, value: bytes, /) -> None:
        store: Any = self._store
        store.set(self._prefix + key, value)

    def get(self, key: str, /) -> bytes | None:
        key = self._prefix + key
        return self._store.get(key) if self._store.check([key]) else None


def _master_address(store: Any, job_size: int) -> str | None:
    """An address on the network that the ranks share. Rank 0 listens on its own address in that network."""
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE") == str(job_size):
        return "127.0.0.1"
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) and store.host not in ("0.0.0.0", "::") else None


class Links:
    def __init__(self, store: Store, rank: int, size: int, job_size: int, timeout: float) -> None:
        self.timeout = timeout
        self._store = store
        self._watchers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._settings = {"rank": rank, "world_size": size, "master_addr": _master_address(store, job_size)}
        self.host = self._connect("none", posts=True)
        self.device: _native.Handle | None = None
        self._device_index: int | None = None

    def _connect(self, device: str, *, posts: bool) -> _native.Handle:
        settings = as_text({**self._settings, "device": device, "timeout": self.timeout})
        return _native.connect(settings, _Store(self._store, "host/" if posts else "device/"), posts)

    def on_device(self, device: torch.device, timeout: float) -> Link:
        """On the current stream. All ranks get here together, so the first time can connect."""
        if self.device is None:
            self.device = self._connect(f"{'rocm' if torch.version.hip else 'cuda'}:{device.index}", posts=False)
            self._device_index = device.index
        if device.index != self._device_index:
            reason = f"a tensor is on {device}; expected cuda:{self._device_index}, as in this group's earlier calls"
            raise self.device.refuse("barrier", reason)
        return Link(self.device, torch.cuda.current_stream(device).cuda_stream, timeout)

    def synchronize(self) -> None:
        if self.device is not None:
            self.device.run("synchronize", None, None, None, 0, None, None, self.timeout)

    def watch(self, wait: Callable[[], None]) -> None:
        """Waits for a transfer on a thread of its own."""
        thread = threading.Thread(target=wait, name="anyccl-future", daemon=True)
        thread.start()
        self._watchers.add(thread)

    def abort(self) -> None:
        for handle in filter(None, (self.host, self.device)):
            handle.abort()

    def close(self) -> None:
        for handle in filter(None, (self.host, self.device)):
            handle.close()
        # A thread that is inside torch when the interpreter ends would abort the process.
        for thread in set(self._watchers) - {threading.current_thread()}:
            thread.join(1)
