"""Brings the arguments of torch's methods, which come in several forms, into one form."""

from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._errors import Unsupported
from .plan import Reduction

_NAMES = {"PRODUCT": "prod", "BAND": "bit_and", "BOR": "bit_or", "BXOR": "bit_xor"}
# A ReduceOp hashes as its kind does, so its hash is the quickest way to find its kind.
PLAIN_OPS = {
    hash(op): Reduction(_NAMES.get(name, name.lower()))
    for name, op in dist.ReduceOp.RedOpType.__members__.items()
    if name != "PREMUL_SUM"
}


def options_from(positional: Sequence[Any], named: dict[str, Any]) -> Any:
    """Torch's methods each take a struct of options, or as a shorthand the options themselves. This returns a struct."""
    if len(positional) == 1 and hasattr(positional[0], "timeout"):
        return positional[0]
    if "opts" in named:
        return named["opts"]
    options = SimpleNamespace(rootRank=0, reduceOp=dist.ReduceOp.SUM)
    for value in *positional, *named.values():
        if value is not None:
            field = "timeout" if isinstance(value, timedelta) else "rootRank" if isinstance(value, int) else "reduceOp"
            setattr(options, field, value)
    return options


def reduction_of(op: Any) -> Reduction:
    """An op that the library does not have passes here, and is refused when it is called."""
    return PLAIN_OPS.get(hash(op)) or Reduction("sum", op.__getstate__()[1])


def op_of(options: Any) -> Reduction:
    return reduction_of(options.reduceOp)


def first(tensors: Sequence[Tensor]) -> Tensor | None:
    return tensors[0] if tensors else None


def one(tensors: Tensor | Sequence[Tensor]) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise Unsupported(f"there are {len(tensors)} tensors; expected one, or a coalesced call")
    return tensors[0]


def several(tensors: Sequence[Any]) -> list[Tensor]:
    """Unwraps a list of tensors. Torch wraps it in an outer list, which is empty on a rank that has no use for it."""
    return list(tensors[0] if len(tensors) == 1 and not isinstance(tensors[0], Tensor) else tensors)
