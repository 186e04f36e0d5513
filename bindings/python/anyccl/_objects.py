"""Collectives and transfers of Python objects. Each is pickled, and a header goes ahead of it."""

import operator
import pickle
import struct
from collections.abc import Callable
from functools import reduce
from itertools import accumulate, pairwise
from numbers import Integral, Number, Real
from typing import Any

from . import _native
from ._errors import InvalidArgument, Mismatch

# The length that a rank gives for an object that it cannot pickle. All ranks then raise, and so stay in step.
_UNPICKLABLE = -1
# The call's name and the object's length. The odd size makes it unlikely that a call on arrays matches a header.
_HEADER = struct.Struct("<21pq")
_NO_LAYOUT = (None, None)

_OPS: dict[str, tuple[type, Callable[[Any, Any], Any]]] = {
    "sum": (Number, operator.add),
    "avg": (Number, operator.add),
    "prod": (Number, operator.mul),
    # As with arrays, a NaN wins.
    "min": (Real, lambda ours, theirs: ours if ours <= theirs or ours != ours else theirs),  # noqa: PLR0124
    "max": (Real, lambda ours, theirs: ours if ours >= theirs or ours != ours else theirs),  # noqa: PLR0124
    "bit_and": (Integral, operator.and_),
    "bit_or": (Integral, operator.or_),
    "bit_xor": (Integral, operator.xor),
}


def _dump(value: object) -> bytes | Exception:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as cause:  # noqa: BLE001 (it becomes the cause of the error)
        return cause


def _header(call: str, dumped: bytes | Exception) -> bytearray:
    return bytearray(_HEADER.pack(call.encode(), len(dumped) if isinstance(dumped, bytes) else _UNPICKLABLE))


def _length_in(header: bytearray, call: str, rank: int, offset: int = 0) -> int:
    """Reads the header that `rank` has sent, which has to be from the same call."""
    theirs, length = _HEADER.unpack_from(header, offset)
    if theirs != call.encode():
        name = theirs.decode() if theirs.endswith((b"_object", b"_number")) else "a call on arrays"
        raise Mismatch(f"ranks disagree: rank {rank} made {name}; expected {call}", rank)
    return int(length)


def _unpicklable(rank: int, dumped: bytes | Exception) -> InvalidArgument:
    error = InvalidArgument(f"the object of rank {rank} cannot be pickled", rank)
    error.__cause__ = dumped if isinstance(dumped, Exception) else None
    return error


def broadcast(handle: _native.Handle, value: object, root: int, timeout: float | None) -> Any:
    dumped = _dump(value) if root == handle.rank else b""
    handle.run("broadcast", None, header := _header("broadcast_object", dumped), None, root, None, None, timeout)
    length = _length_in(header, "broadcast_object", root)
    if isinstance(dumped, Exception) or length == _UNPICKLABLE:
        raise _unpicklable(root, dumped)
    data = bytearray(dumped or length)
    handle.run("broadcast", None, data, None, root, None, None, timeout)
    return value if root == handle.rank else pickle.loads(data)


def gather(handle: _native.Handle, call: str, value: object, root: int | None, timeout: float | None) -> list[Any] | None:
    """With no root, all ranks get the list."""
    dumped, headers = _dump(value), bytearray(_HEADER.size * handle.size)
    handle.run("all_gather", _header(call, dumped), headers, None, 0, None, None, timeout)
    lengths = [_length_in(headers, call, rank, rank * _HEADER.size) for rank in range(handle.size)]
    if _UNPICKLABLE in lengths:
        raise _unpicklable(lengths.index(_UNPICKLABLE), dumped)
    data = memoryview(bytearray(sum(lengths))) if root is None or root == handle.rank else None
    operation, layouts = "all_gather_v" if root is None else "gather_v", (_NO_LAYOUT, (lengths, None))
    handle.run(operation, dumped, data, None, root or 0, layouts, None, timeout)
    ends = pairwise(accumulate(lengths, initial=0))
    return None if data is None else [pickle.loads(data[start:end]) for start, end in ends]


def reduce_number(handle: _native.Handle, value: Any, op: str, timeout: float | None) -> Any:
    """Every rank folds all the values itself, so integers cannot overflow, and one rank's 0 goes with another's 0.5."""
    # Neither NumPy's bool nor a tensor with no dimensions counts as a `Number`.
    number = value.item() if getattr(value, "ndim", None) == 0 and not isinstance(value, Number) else value
    ops, values = zip(*gather(handle, "all_reduce_number", (op, number), None, timeout) or [], strict=True)
    for rank, theirs in enumerate(ops):
        if theirs != op:
            raise Mismatch(f"ranks disagree: rank {handle.rank} has op {op!r}, but rank {rank} has {theirs!r}", rank)
    if op not in _OPS:
        raise InvalidArgument(f"op is {op!r}; expected one of {', '.join(_OPS)}")
    kind, combine = _OPS[op]
    for rank, theirs in enumerate(values):
        if not isinstance(theirs, kind):
            raise InvalidArgument(f"rank {rank} has a {type(theirs).__name__}; expected {kind.__name__} for {op}", rank)
    total = reduce(combine, values)
    return total / len(values) if op == "avg" else total


def send(handle: _native.Handle, value: object, peer: int, tag: int, timeout: float | None) -> None:
    dumped = _dump(value)
    if isinstance(dumped, Exception):
        raise _unpicklable(handle.rank, dumped)
    for part in _header("send_object", dumped), dumped:
        handle.batch([(True, part, peer, tag)], None, timeout)


def recv(handle: _native.Handle, peer: int | None, tag: int, timeout: float | None) -> tuple[Any, int]:
    header = bytearray(_HEADER.size)
    source = handle.batch([(False, header, peer, tag)], None, timeout)[0] or 0
    data = bytearray(_length_in(header, "send_object", source))
    handle.batch([(False, data, source, tag)], None, timeout)
    return pickle.loads(data), source
