"""Decides whether the library can use a tensor's memory directly, and makes the copies where it cannot."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Unlike `Tensor.__dlpack__`, this takes a tensor that requires a gradient, and it is several times as fast.
to_dlpack = torch._C._to_dlpack


def unwrap(tensor: Tensor) -> Tensor:
    """The tensor itself, or the one inside the result of a functional collective."""
    if type(tensor) is Tensor or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return tensor
    if not hasattr(tensor, "trigger_wait"):
        raise ValueError(
            f"a tensor is a {type(tensor).__name__}, which has no memory of its own; expected what it wraps"
        )
    inner: Tensor = tensor.trigger_wait()
    return inner


def detach_all(arguments: Any) -> Any:
    """Replaces each tensor with a view of it, since the program may change its shape or memory before a queued call runs."""
    if isinstance(arguments, list):
        return [detach_all(argument) for argument in arguments]
    return unwrap(arguments).detach() if isinstance(arguments, Tensor) and not arguments.is_sparse else arguments


def is_direct(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its values as they are and in order, so that the library needs no copy."""
    if tensor.layout is not torch.strided:
        raise ValueError(f"a tensor is {tensor.layout}; expected a dense one, or sparse_coo for all_reduce")
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def readable(tensor: Tensor) -> Tensor:
    """Returns the tensor if it `is_direct`, or else a copy that is."""
    return tensor if is_direct(tensor) else tensor.detach().resolve_conj().resolve_neg().contiguous()


def copy_into(target: Tensor, source: Tensor) -> None:
    # This may run on another thread than the one that made the call, and so under other grad and inference modes.
    if target.is_inference() or target.is_sparse:
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(source)
    else:
        # As with Gloo, autograd does not count this as a change.
        target.data.copy_(source.data)


def counts_of(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def flat_buffer_for(tensors: Sequence[Tensor]) -> Tensor:
    """Allocates one flat tensor that can hold all the tensors, which must have one type and device."""
    if not tensors:
        raise ValueError("a list of tensors is empty")
    first = tensors[0]
    for other in tensors:
        # This raises for a sparse tensor.
        is_direct(other)
        if other.dtype != first.dtype or other.device != first.device:
            raise ValueError(f"a list has {first.dtype} on {first.device} and {other.dtype} on {other.device}")
    return first.new_empty(sum(counts_of(tensors)))


def pack(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    with torch.inference_mode():
        # With `out`, autocast leaves the type alone.
        torch.cat([readable(tensor).view(-1) for tensor in tensors], out=flat)


def unpack(tensors: Sequence[Tensor], flat: Tensor) -> None:
    for tensor, part in zip(tensors, flat.split_with_sizes(counts_of(tensors)), strict=True):
        copy_into(tensor, part.view(tensor.shape))


def scale(target: Tensor, source: Tensor, factor: float | Tensor) -> None:
    with torch.inference_mode():
        torch.mul(source, factor.reshape(()) if isinstance(factor, Tensor) else factor, out=target.data)
