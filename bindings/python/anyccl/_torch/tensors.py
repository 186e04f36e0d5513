"""Brings tensors into the one contiguous form that the library takes, and results back out of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Unlike the method, this takes a tensor that requires a gradient, and it is several times as fast.
to_dlpack = torch._C._to_dlpack


def plain(tensor: Tensor) -> Tensor:
    """The tensor itself, or the one inside the result of a functional collective."""
    if type(tensor) is Tensor or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return tensor
    if not hasattr(tensor, "trigger_wait"):
        raise ValueError(
            f"a tensor is a {type(tensor).__name__}, which has no memory of its own; expected what it wraps"
        )
    inner: Tensor = tensor.trigger_wait()
    return inner


def as_they_are_now(arguments: Any) -> Any:
    """For a call that runs later, by when the program may have given a tensor another shape or other memory."""
    if isinstance(arguments, list | tuple):
        return [as_they_are_now(argument) for argument in arguments]
    return arguments.detach() if isinstance(arguments, Tensor) and not arguments.is_sparse else arguments


def _is_direct(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided:
        raise ValueError(f"a tensor is {tensor.layout}; expected a dense one, or sparse_coo for all_reduce")
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its memory does not hold its values in order."""
    tensor = plain(tensor)
    return tensor if _is_direct(tensor) else tensor.detach().resolve_conj().resolve_neg().contiguous()


def writable(tensor: Tensor) -> Tensor:
    """The tensor, or room for a result that `store` then puts into it."""
    tensor = plain(tensor)
    return tensor if _is_direct(tensor) else tensor.new_empty(tensor.shape)


def store(target: Tensor, result: Tensor) -> None:
    target = plain(target)
    if result is not target:
        # This may run on another thread than the one that made the call, and so in other modes.
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            # As with Gloo, autograd does not count this as a change.
            (target if target.is_sparse else target.data).copy_(result)


def _check_alike(tensors: Sequence[Tensor]) -> None:
    if not tensors:
        raise ValueError("a list of tensors is empty")
    first = tensors[0]
    for other in tensors:
        if other.dtype != first.dtype or other.device != first.device:
            raise ValueError(f"a list has {first.dtype} on {first.device} and {other.dtype} on {other.device}")


def counts_of(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def packed(tensors: Sequence[Tensor]) -> Tensor:
    # With `out`, autocast leaves the type alone.
    flat = room_for(tensors)
    return torch.cat([readable(tensor).detach().view(-1) for tensor in tensors], out=flat)


def room_for(tensors: Sequence[Tensor]) -> Tensor:
    _check_alike(tensors)
    return plain(tensors[0]).new_empty(sum(counts_of(tensors)))


def unpack(tensors: Sequence[Tensor], flat: Tensor) -> None:
    for tensor, part in zip(tensors, flat.split_with_sizes(counts_of(tensors)), strict=True):
        store(tensor, part.view(tensor.shape))
