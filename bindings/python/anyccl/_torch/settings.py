"""The settings of a process group: torch's where it has one, and otherwise the user's."""

import logging
import os
from datetime import timedelta
from functools import cache
from typing import Any

from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed.constants import default_pg_timeout

from .._native import user_setting

_OVERRULED = {
    "rank": "torch gives the rank",
    "world_size": "torch gives the size",
    "local_rank": "the device is that of the tensors",
    "device": "the device is that of the tensors",
    "master_port": "the ranks meet in torch's store",
    "rendezvous": "the ranks meet in torch's store",
}


@cache
def _warn_once(origin: str, reason: str) -> None:
    logging.getLogger("anyccl").warning("%s has no effect under torch.distributed: %s", origin, reason)


def _master_address(store: Any) -> str | None:
    """An address on the network that the ranks share. Rank 0 listens on its own address in that network."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return (store.host or None) if isinstance(store, TCPStore) else None


def _interface(job_size: int) -> str | None:
    # Gloo takes a list, and uses one connection over each.
    if gloo_interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0].strip():
        return gloo_interface
    is_one_host = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE") == str(job_size)
    return "127.0.0.1" if is_one_host and not user_setting("master_addr") else None


def for_group(store: Any, job_size: int, timeout: timedelta) -> dict[str, object]:
    """Returns the settings that a group's host and device communicators share. `None` keeps the user's value."""
    for key, reason in _OVERRULED.items():
        # The job's name in a rendezvous still counts.
        if (given := user_setting(key)) and "?job=" not in given[0]:
            _warn_once(given[1], reason)
    # Torch fills in its default before we see the timeout, so that value is taken to mean that the script gave none.
    given_timeout, is_default = user_setting("timeout"), timeout == default_pg_timeout
    if given_timeout and not is_default:
        _warn_once(given_timeout[1], "the script gives the group a timeout of its own")
    return {
        # Only a communicator of anyccl's own can admit a newcomer.
        "join": False,
        "timeout": None if given_timeout and is_default else timeout,
        "interface": None if user_setting("interface") else _interface(job_size),
        "master_addr": None if user_setting("master_addr") else _master_address(store),
    }


def for_host() -> dict[str, object]:
    """Returns the host communicator's settings. It never uses NCCL or RCCL, since a CPU tensor names no GPU for them."""
    name, _ = user_setting("backend") or ("", "")
    return {"device": "none", "backend": "auto" if name.lower() in ("nccl", "rccl") else None}


def may_use_vendor() -> bool:
    name, _ = user_setting("backend") or ("auto", "")
    return name.lower() in ("auto", "nccl", "rccl")


def handles_device_errors() -> bool:
    """Whether a failure on a GPU is to raise instead of ending the process. Torch's own variables for NCCL decide."""

    def variable(name: str) -> str:
        return os.environ.get(f"TORCH_NCCL_{name}", os.environ.get(f"NCCL_{name}", "")).strip().lower()

    # Of torch's four modes, 0 does nothing and 2 only aborts the communicator.
    return variable("ASYNC_ERROR_HANDLING") in ("0", "2") or variable("BLOCKING_WAIT") in ("1", "y", "yes", "t", "true")
