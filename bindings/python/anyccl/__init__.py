"""Collective communication on arrays, and a backend for `torch.distributed`.

    with anyccl.connect() as comm:
        comm.all_reduce(gradients, op="avg")

Importing this package also makes `dist.init_process_group("anyccl")` work.
"""

import os

from . import _native, _torch
from ._communicator import Array, Communicator, Compression, ReduceOp, Store, Transfer, connect, connect_local
from ._errors import (
    Aborted,
    Backend,
    Error,
    InvalidArgument,
    Mismatch,
    PeerLost,
    RankFailed,
    Timeout,
    Unavailable,
    Unsupported,
)
from ._requests import Request
from ._spawn import spawn

__all__ = [
    "NCCL_TUNER_PLUGIN",
    "Aborted",
    "Array",
    "Backend",
    "Communicator",
    "Compression",
    "Error",
    "InvalidArgument",
    "Mismatch",
    "PeerLost",
    "RankFailed",
    "ReduceOp",
    "Request",
    "Store",
    "Timeout",
    "Transfer",
    "Unavailable",
    "Unsupported",
    "connect",
    "connect_local",
    "spawn",
]
__version__: str = _native.VERSION
NCCL_TUNER_PLUGIN: str = _native.__file__
"""Set the environment variable `NCCL_TUNER_PLUGIN` to this path to let anyccl tune NCCL."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.after_fork)
_torch.register_when_imported()
