"""Defines `torch.ops.anyccl.all_reduce_`. Its kernel for CPU tensors is native, and passes the unusual ones on to here."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .eager import never_compiled

_SCHEMA = '(Tensor(a!) tensor, str group="") -> ()'
_TORCH_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
# The operators last only as long as this does.
_libraries: list[Any] = []


@never_compiled
def _all_reduce(tensor: Tensor, group: str = "") -> None:
    from .methods import Methods

    c10d: Any = torch.distributed.distributed_c10d
    process_group = c10d._resolve_process_group(group) if group else c10d._get_default_group()
    backend = process_group._get_backend(tensor.device)
    if isinstance(backend, Methods):
        backend.all_reduce_for_operator(tensor, group)
    else:
        process_group.allreduce([tensor]).wait()


@never_compiled
def _all_reduce_for_kernel(tensor: Tensor, group: str = "") -> None:
    try:
        _all_reduce(tensor, group)
    except BaseException as error:  # noqa: BLE001 (the kernel raises it; torch's C interface would only print it)
        _native.fail_operator(error)


def define() -> None:
    library: Any = torch.library.Library("anyccl", "DEF")
    _libraries.append(library)
    for name, kernel in ("all_reduce_", _all_reduce), ("_all_reduce_in_python", _all_reduce_for_kernel):
        library.define(name + _SCHEMA)
        library.impl(name, kernel, "CompositeExplicitAutograd")
        # As with `dist.all_reduce`, autograd does not see the call.
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    library.impl("all_reduce_", lambda tensor, group="": None, "Meta")
    # Earlier releases cannot pass a string through their C interface.
    if torch.__version__ >= (2, 10):
        _native.register_operator(Path(torch.__file__).parent / "lib" / _TORCH_LIBRARY)
        packet = torch.ops.anyccl.all_reduce_
        for each in packet.default, packet:
            each._op = _native.Reraising(each._op)
