"""Finds the real type of an 8-bit float that `dist.broadcast` has passed on as bytes, so that ranks can compare it."""

import threading
import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed import distributed_c10d

_last = threading.local()


@cache
def watch_broadcasts() -> None:
    """Wraps the test that torch makes just before it turns the tensor into bytes. Older releases do neither."""
    module: Any = distributed_c10d
    if not hasattr(module, "_is_fp8"):
        return
    is_float8 = module._is_fp8

    def remembering(tensor: Tensor) -> Any:
        found = is_float8(tensor)
        if not torch.compiler.is_compiling():
            _last.tensor = weakref.ref(tensor) if found else None
        return found

    module._is_fp8 = remembering


def original(tensor: Tensor) -> Tensor:
    """Returns `tensor` in its real type, if it is a view as bytes of the tensor that this thread's broadcast was given."""
    reference, _last.tensor = getattr(_last, "tensor", None), None
    given: Tensor | None = reference and reference()
    if given is None or (given.data_ptr(), given.shape) != (tensor.data_ptr(), tensor.shape):
        return tensor
    return tensor.view(given.dtype)
