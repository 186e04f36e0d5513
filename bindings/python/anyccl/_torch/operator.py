"""Defines `torch.ops.anyccl.all_reduce_`. Its CPU kernel is native, and falls back to Python for unusual tensors."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import effects

from .. import _native
from .eager import never_compiled

_SCHEMA = '(Tensor(a!) tensor, str group="") -> ()'
_TORCH_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
# The operators stay defined only as long as their library object lives.
_libraries: list[Any] = []
_effects: Any = effects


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


def _between_fences(tensor: Tensor, group: str = "") -> None:
    """The form of the operator that `torch.compile` puts in its graph.

    The compiler would drop or move a call that only its result holds in place. It keeps effectful operators in order, but
    those may not change their arguments. So the call has an effectful fence on each side, which does nothing.
    """
    torch.ops.anyccl._fence(tensor)
    torch.ops.anyccl.all_reduce_unfenced_(tensor, group)
    torch.ops.anyccl._fence(tensor)


def _do_nothing(tensor: Tensor, group: str = "") -> None:
    pass


def define() -> None:
    library: Any = torch.library.Library("anyccl", "DEF")  # type: ignore[no-untyped-call]
    _libraries.append(library)
    for name, schema, kernel, key in (
        ("all_reduce_", _SCHEMA, _between_fences, "CompositeImplicitAutograd"),
        ("all_reduce_unfenced_", _SCHEMA, _all_reduce, "CompositeExplicitAutograd"),
        ("_all_reduce_in_python", _SCHEMA, _all_reduce_for_kernel, "CompositeExplicitAutograd"),
        ("_fence", _SCHEMA.replace("(a!)", ""), _do_nothing, "CompositeExplicitAutograd"),
    ):
        library.define(name + schema)
        library.impl(name, kernel, key)
        # As with `dist.all_reduce`, autograd does not see the call.
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    library.impl("all_reduce_unfenced_", _do_nothing, "Meta")
    # Conjugate and negative views go through Python. The native kernel cannot recognise them, and torch's own fallback for
    # them needs an operator that returns its tensor.
    for key in "Conjugate", "Negative":
        library.impl("all_reduce_", _all_reduce, key)
    operators = torch.ops.anyccl
    _effects._register_effectful_op(operators._fence.default, _effects._EffectType.ORDERED)
    # Earlier releases cannot pass a string through their C interface.
    if torch.__version__ >= "2.10.0.dev":
        _native.register_operator(Path(torch.__file__).parent / "lib" / _TORCH_LIBRARY)
        for packet in operators.all_reduce_, operators.all_reduce_unfenced_:
            for each in packet.default, packet:
                each._op = _native.Reraising(each._op)
    else:
        library.impl("all_reduce_", _all_reduce, "CPU")
