"""The process group for `enable_reconfigure=True`. A backend in Python cannot change its rank and size, but a group can."""

import secrets
from types import SimpleNamespace
from typing import Any

from torch._C._distributed_c10d import PrefixStore

from .._errors import InvalidArgument
from .eager import never_compiled
from .process_group import ProcessGroup
from .work import Finished


@never_compiled
class Reconfigurable(ProcessGroup):
    supports_reconfigure = True
    supports_shrinking = False

    def __init__(self, options: Any, device_types: list[str]) -> None:
        self._handle, self._default_timeout = secrets.token_hex(16), options.timeout
        self._rank, self._size, self._uuids = options.group_rank, options.group_size, set[int]()
        super().__init__(options, device_types)

    def _connect(self, options: Any) -> None:
        """Does nothing, since the group connects only in `reconfigure`."""

    def __getattr__(self, name: str) -> Any:
        if name in ("_links", "_attempt_all_reduce", "_transfers"):
            raise InvalidArgument("the group has no members; expected a successful reconfigure before this call")
        raise AttributeError(name)

    def getRank(self) -> int:
        return int(self._rank)

    def getSize(self) -> int:
        return int(self._size)

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, options: Any) -> Any:
        handles = options.handles if isinstance(options.handles, list) else sorted(options.handles)
        if handles.count(self._handle) != 1:
            raise InvalidArgument("reconfigure: expected this group's own handle among the handles, and only once")
        if options.uuid in self._uuids:
            raise InvalidArgument(f"reconfigure: uuid {options.uuid} has been used; expected a new one")
        self._uuids.add(options.uuid)
        # Aborting would fail the last call of a rank that has yet to finish it, so only unfinished calls do that.
        self._disconnect(is_failing=True)
        self._rank, self._size = handles.index(self._handle), len(handles)
        place = {"group_rank": self._rank, "group_size": self._size, "global_ranks_in_group": []}
        store, timeout = PrefixStore(f"reconfigure/{options.uuid}", self._store), options.timeout or self._default_timeout
        ProcessGroup._connect(self, SimpleNamespace(store=store, timeout=timeout, **place))
        if options.timeout:
            self._links.set_timeout(self._default_timeout)
        return Finished([])

    def _disconnect(self, *, is_failing: bool) -> None:
        if "_links" in vars(self):
            self._finalizer.detach()
            self._links.close(is_failing=is_failing)
            del self._links, self._attempt_all_reduce, self._transfers

    def set_timeout(self, timeout: Any) -> None:
        self._default_timeout = timeout
        if "_links" in vars(self):
            super().set_timeout(timeout)

    def abort(self) -> None:
        if "_links" in vars(self):
            super().abort()

    def shutdown(self) -> None:
        self._disconnect(is_failing=False)
