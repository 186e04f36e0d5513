"""Collectives and transfers of Python objects. Each is pickled, and its length goes ahead of it."""

import operator
import pickle
from array import array
from collections.abc import Callable
from functools import reduce
from itertools import accumulate, pairwise
from numbers import Integral, Number, Real
from typing import Any

from . import _native
from ._errors import InvalidArgument, Mismatch

# The length that a rank gives for an object that it cannot pickle. All ranks then raise, and so stay in step.
_UNPICKLABLE = -1
# Goes with the length of a sent object, so that a short array is not taken for one.
_MARK = int.from_bytes(b"an obj", "little")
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


def _length(dumped: bytes | Exception) -> "array[int]":
    return array("q", [len(dumped) if isinstance(dumped, bytes) else _UNPICKLABLE])


def _unpicklable(rank: int, dumped: bytes | Exception) -> InvalidArgument:
    error = InvalidArgument(f"the object of rank {rank} cannot be pickled", rank)
    error.__cause__ = dumped if isinstance(dumped, Exception) else None
    return error


def broadcast(handle: _native.Handle, value: object, root: int, timeout: float | None) -> Any:
    dumped = _dump(value) if root == handle.rank else b""
    handle.run("broadcast", None, length := _length(dumped), None, root, None, None, timeout)
    if isinstance(dumped, Exception) or length[0] == _UNPICKLABLE:
        raise _unpicklable(root, dumped)
    data = bytearray(dumped or length[0])
    handle.run("broadcast", None, data, None, root, None, None, timeout)
    return value if root == handle.rank else pickle.loads(data)


def gather(handle: _native.Handle, value: object, root: int | None, timeout: float | None) -> list[Any] | None:
    """With no root, all ranks get the list."""
    dumped, lengths = _dump(value), array("q", bytes(8 * handle.size))
    handle.run("all_gather", _length(dumped), lengths, None, 0, None, None, timeout)
    if _UNPICKLABLE in lengths:
        raise _unpicklable(lengths.index(_UNPICKLABLE), dumped)
    data = memoryview(bytearray(sum(lengths))) if root is None or root == handle.rank else None
    operation, layouts = "all_gather_v" if root is None else "gather_v", (_NO_LAYOUT, (lengths.tolist(), None))
    handle.run(operation, dumped, data, None, root or 0, layouts, None, timeout)
    ends = pairwise(accumulate(lengths, initial=0))
    return None if data is None else [pickle.loads(data[start:end]) for start, end in ends]


def reduce_number(handle: _native.Handle, value: object, op: str, timeout: float | None) -> Any:
    """Every rank folds all the values itself, so integers cannot overflow, and one rank's 0 goes with another's 0.5."""
    ops, values = zip(*gather(handle, (op, value), None, timeout) or [], strict=True)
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
    for part in array("q", [_MARK, len(dumped)]), dumped:
        handle.batch([(True, part, peer, tag)], None, timeout)


def recv(handle: _native.Handle, peer: int | None, tag: int, timeout: float | None) -> tuple[Any, int]:
    header = array("q", [0, 0])
    source = handle.batch([(False, header, peer, tag)], None, timeout)[0] or 0
    if header[0] != _MARK:
        handle.abort()
        raise Mismatch(f"ranks disagree: rank {source} sent an array, but rank {handle.rank} expected an object", source)
    data = bytearray(header[1])
    handle.batch([(False, data, source, tag)], None, timeout)
    return pickle.loads(data), source
