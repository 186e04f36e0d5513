"""Keeps `torch.compile` out of the backend, which torch calls from the middle of compiled functions."""

from types import FunctionType
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")
_frames: Any = torch._C._dynamo.eval_frame
_SKIP_WITH_CALLEES = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)


def never_compiled(target: _T) -> _T:
    """Marks a function, or a class's methods. Unlike `torch.compiler.disable`, it adds no import and no time to a call."""
    for member in vars(target).values() if isinstance(target, type) else [target]:
        if isinstance(member, FunctionType):
            _frames.set_code_exec_strategy(member.__code__, _SKIP_WITH_CALLEES)
            # The strategy covers calls that are made for real. This stops the compiler from tracing into it.
            vars(member)["_torchdynamo_disable"] = True
    return target
