"""Sends and receives through the host's communicator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._communicator import Transfer
from .._errors import Error, InvalidArgument
from .._native import Posted
from .links import Links
from .tensors import detach_all, is_direct, readable, to_dlpack
from .work import Transferring


def name_of(is_send: bool, peer: int | None) -> str:
    return "send" if is_send else "recvAnySource" if peer is None else "recv"


def post_array(links: Links, is_send: bool, array: Any, peer: int | None, tag: int) -> Posted:
    make: Callable[..., Transfer] = Transfer.send if is_send else Transfer.recv
    try:
        return links.host.handle.post(make(array, peer, tag=tag)._parts, None, None)
    except Error as error:
        links.explain(error)
        raise


def post_tensor(links: Links, is_send: bool, tensor: Tensor, peer: int | None, tag: int) -> Transferring:
    try:
        buffer, copy = detach_all(tensor), None
        if is_send:
            buffer = readable(buffer).cpu()
        elif not is_direct(buffer) or buffer.is_cuda:
            copy = buffer, torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu")
            buffer = copy[1]
    except ValueError as cause:
        raise InvalidArgument(f"{name_of(is_send, peer)}: {cause}") from cause
    return Transferring(tensor, links, post_array(links, is_send, to_dlpack(buffer), peer, tag), copy)
