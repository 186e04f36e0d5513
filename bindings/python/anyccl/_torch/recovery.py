"""Process groups for jobs whose ranks come and go."""

import socket
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store, TCPStore

from .._communicator import Communicator
from .._errors import Error, InvalidArgument, PeerLost
from .methods import CONNECTED
from .process_group import ProcessGroup
from .registration import DEVICE_TYPES

# Rank 0 serves the store before the others hear of it, so a longer wait would be for a rank 0 that has died.
_CONNECT_WITHIN = timedelta(seconds=10)


def _new_store(comm: Communicator) -> Any:
    """Starts a store on rank 0, for the groups and GPU communicators that torch connects later."""
    host, store = comm._handle.address_of(0) or "", None
    if comm.rank == 0:
        # Left to itself, torch would listen on all addresses. In older releases only the store without libuv takes a socket.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=False)
    port = comm.broadcast_object(None if store is None else store.port, root=0)
    try:
        return TCPStore(host, port, timeout=_CONNECT_WITHIN, use_libuv=False) if store is None else store
    except RuntimeError as cause:
        comm.abort()
        raise PeerLost(f"the store of rank 0 cannot be reached at {host} port {port}", 0) from cause


def init_process_group(comm: Communicator, **options: Any) -> None:
    """Makes torch's default process group of the ranks of `comm`, which stays usable. All of them call it.

    It needs no launcher and no other store, so it also works after `shrink` and `grow`. The options are those of torch's
    function, such as `timeout`.
    """
    if dist.is_initialized():
        raise InvalidArgument("there is a default process group; expected dist.destroy_process_group() first")
    timeout = options.pop("timeout", None) or timedelta(seconds=min(comm._handle.timeout, 1e9))
    store = _new_store(comm)
    store.set_timeout(timeout)
    token = CONNECTED.set(comm._handle.split(0, 0))
    try:
        dist.init_process_group("anyccl", store=store, rank=comm.rank, world_size=comm.size, timeout=timeout, **options)
    finally:
        CONNECTED.reset(token)


def new_process_group(store: Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroup:
    """Connects a process group that `torch.distributed` does not keep track of, as torchft needs."""
    place = {"group_rank": rank, "group_size": size, "global_ranks_in_group": [], "group_id": "anyccl"}
    return ProcessGroup(SimpleNamespace(store=store, timeout=timeout, **place), DEVICE_TYPES)


def failure(group: dist.ProcessGroup | None = None) -> Error | None:
    """The error that has failed the group, or `None`. Its `peer` is the rank at fault, which DDP's own error lacks."""
    if (group := group or dist.group.WORLD) is None:
        return None
    backend: Any = group._get_backend(torch.device("cpu"))
    if not hasattr(backend, "_links"):
        raise InvalidArgument(f"the group's backend is {backend.name()}; expected anyccl")
    return next(iter(backend._links.failures), None)
