"""Connecting, and the operations on arrays."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, Self, TypeAlias, cast

from . import _native, _objects
from ._errors import InvalidArgument
from ._exit import close_when_child_ends
from ._requests import Background, Request

# The buffer protocol has no type before Python 3.12, and a capsule none before 3.13.
Array: TypeAlias = Any
"""Anything contiguous with the buffer protocol or `__dlpack__`, or a DLPack capsule. Its shape does not matter."""

ReduceOp: TypeAlias = Literal["sum", "prod", "min", "max", "avg", "bit_and", "bit_or", "bit_xor"]

Compression: TypeAlias = Literal["bf16", "int8"]

_NO_LAYOUT = (None, None)
_Arguments = ParamSpec("_Arguments")


class Store(Protocol):
    """A key-value store that all ranks can reach, to meet through. It is called from another thread."""

    def set(self, key: str, value: bytes, /) -> object:
        """Stores `value` under `key`, replacing what was there."""

    def get(self, key: str, /) -> bytes | None:
        """The value under `key`, or `None` if there is none yet. It must not wait for one."""


class Transfer:
    """One send or receive in a `Communicator.batch`. Get one from `send` or `recv`."""

    __slots__ = ("_parts",)

    def __init__(self, parts: tuple[bool, Array, int | None, int]) -> None:
        self._parts = parts

    @classmethod
    def send(cls, array: Array, peer: int, *, tag: int = 0) -> Self:
        """Sends `array` to rank `peer`."""
        return cls((True, array, peer, tag))

    @classmethod
    def recv(cls, array: Array, peer: int | None, *, tag: int = 0) -> Self:
        """Fills `array` from rank `peer`, or with `None` from whichever other rank sends first."""
        return cls((False, array, peer, tag))


def _non_blocking(
    blocking: Callable[Concatenate["Communicator", _Arguments], None],
) -> Callable[Concatenate["Communicator", _Arguments], Request[None]]:
    @wraps(blocking)
    def start(self: "Communicator", /, *positional: _Arguments.args, **named: _Arguments.kwargs) -> Request[None]:
        # The blocking method works out the call's arguments, and gives them to a handle that only notes them.
        calls: list[tuple[object, ...]] = []
        noting = SimpleNamespace(rank=self.rank, _handle=SimpleNamespace(run=lambda *call: calls.append(call)))
        blocking(cast("Communicator", noting), *positional, **named)
        return self._background().submit(*calls[0])

    start.__name__ = start.__qualname__ = f"i{blocking.__name__}"
    start.__doc__ = f"Starts `{blocking.__name__}`, and returns a `Request`."
    vars(start)["__signature__"] = inspect.signature(blocking).replace(return_annotation=Request[None])
    return start


class Communicator:
    """One rank's end of a job. Get one from `connect`.

    All ranks must make the same collectives in the same order, each from one thread at a time. Arrays are used where
    they are, and counts are in elements. An array that only the root needs may be `None` elsewhere. The smaller array of
    a gather or scatter may be a view of the rank's own block of the larger.

    A call on device arrays is ordered on `stream`, a `cudaStream_t` or `hipStream_t` as a number, or else on the default
    stream. Keep the arrays until it has run. `timeout`, in seconds, replaces the communicator's for one call.

    `compress` allows a call to send its floats between hosts in a shorter form, which loses precision. A `residual` then
    keeps what this rank has lost, and the next call with it sends that too. It is an array like the input, in host memory,
    that starts as zeros.
    """

    def __init__(self, handle: _native.Handle) -> None:
        self._handle = handle
        close_when_child_ends(self)

    @property
    def rank(self) -> int:
        """This rank, from 0."""
        return self._handle.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._handle.size

    @property
    def backend(self) -> str:
        """The name of the backend in use, which is never `auto`."""
        return self._handle.backend

    def former_rank(self, rank: int) -> int | None:
        """What `rank` was in the communicator that this one was split, shrunk or grown from. A newcomer has `None`."""
        former = self._handle.former_ranks
        return former[rank] if 0 <= rank < len(former) else None

    def send(
        self, array: Array, peer: int, *, tag: int = 0, stream: int | None = None, timeout: float | None = None
    ) -> None:
        """Sends `array` to rank `peer`. It may block until that rank receives it."""
        self._handle.batch([(True, array, peer, tag)], stream, timeout)

    def recv(
        self, array: Array, peer: int | None, *, tag: int = 0, stream: int | None = None, timeout: float | None = None
    ) -> int:
        """Fills `array` from rank `peer`, or with `None` from any other. Returns the rank that it came from."""
        return self._handle.batch([(False, array, peer, tag)], stream, timeout)[0] or 0

    def recv_up_to(
        self, array: Array, peer: int | None, *, tag: int = 0, stream: int | None = None, timeout: float | None = None
    ) -> tuple[int, int]:
        """As `recv`, but the message may be shorter than `array`. Returns its source and its number of elements."""
        return self._handle.recv_up_to([(False, array, peer, tag)], stream, timeout)

    def batch(
        self, transfers: Iterable[Transfer], *, stream: int | None = None, timeout: float | None = None
    ) -> list[int | None]:
        """Makes up to 65,536 transfers progress together. Returns each receive's source, and `None` for each send.

        A batch in which a receive's array overlaps any other array is refused with `InvalidArgument`.
        """
        return self._handle.batch([transfer._parts for transfer in transfers], stream, timeout)

    def broadcast(self, array: Array, *, root: int, stream: int | None = None, timeout: float | None = None) -> None:
        """Copies the root's `array` to every other rank's."""
        input, output = (array, None) if root == self.rank else (None, array)
        self._handle.run("broadcast", input, output, None, root, None, stream, timeout)

    def all_reduce(
        self,
        input: Array,
        output: Array | None = None,
        *,
        op: ReduceOp = "sum",
        compress: Compression | None = None,
        residual: Array | None = None,
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Combines all ranks' inputs, and gives every rank the same result. With no `output`, in place."""
        output = input if output is None else output
        self._handle.run("all_reduce", input, output, op, 0, None, stream, timeout, (compress, residual))

    def reduce(
        self,
        input: Array,
        output: Array | None = None,
        *,
        root: int,
        op: ReduceOp = "sum",
        compress: Compression | None = None,
        residual: Array | None = None,
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `all_reduce`, but only the root gets the result."""
        output = input if output is None and root == self.rank else output
        self._handle.run("reduce", input, output, op, root, None, stream, timeout, (compress, residual))

    def scan(
        self,
        input: Array,
        output: Array | None = None,
        *,
        op: ReduceOp = "sum",
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Gives rank `r` the inputs of ranks 0 to `r` combined. `avg` divides by `r + 1`. With no `output`, in place."""
        self._handle.run("scan", input, input if output is None else output, op, 0, None, stream, timeout)

    def exclusive_scan(
        self,
        input: Array,
        output: Array | None = None,
        *,
        op: ReduceOp = "sum",
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `scan`, but without the rank's own input. Rank 0 has no result, and its arrays are left as they are."""
        output = input if output is None and self.rank != 0 else output
        self._handle.run("exclusive_scan", input, output, op, 0, None, stream, timeout)

    def reduce_scatter(
        self,
        input: Array,
        output: Array,
        *,
        op: ReduceOp = "sum",
        compress: Compression | None = None,
        residual: Array | None = None,
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Combines all ranks' inputs and gives rank `r` block `r` of the result."""
        self._handle.run("reduce_scatter", input, output, op, 0, None, stream, timeout, (compress, residual))

    def reduce_scatter_v(
        self,
        input: Array,
        output: Array,
        counts: Sequence[int],
        *,
        offsets: Sequence[int] | None = None,
        op: ReduceOp = "sum",
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `reduce_scatter`, with the input cut by `counts`, which all ranks give alike."""
        self._handle.run("reduce_scatter_v", input, output, op, 0, ((counts, offsets), _NO_LAYOUT), stream, timeout)

    def all_gather(
        self,
        input: Array,
        output: Array,
        *,
        compress: Compression | None = None,
        residual: Array | None = None,
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Puts rank `r`'s input in block `r` of every rank's output."""
        self._handle.run("all_gather", input, output, None, 0, None, stream, timeout, (compress, residual))

    def all_gather_v(
        self,
        input: Array,
        output: Array,
        counts: Sequence[int],
        *,
        offsets: Sequence[int] | None = None,
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `all_gather`, with the output cut by `counts`, which all ranks give alike."""
        self._handle.run("all_gather_v", input, output, None, 0, (_NO_LAYOUT, (counts, offsets)), stream, timeout)

    def gather(
        self, input: Array, output: Array | None, *, root: int, stream: int | None = None, timeout: float | None = None
    ) -> None:
        """Puts rank `r`'s input in block `r` of the root's output."""
        self._handle.run("gather", input, output, None, root, None, stream, timeout)

    def gather_v(
        self,
        input: Array,
        output: Array | None,
        counts: Sequence[int] | None,
        *,
        root: int,
        offsets: Sequence[int] | None = None,
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `gather`, with the output cut by `counts`, which only the root needs."""
        self._handle.run("gather_v", input, output, None, root, (_NO_LAYOUT, (counts, offsets)), stream, timeout)

    def scatter(
        self, input: Array | None, output: Array, *, root: int, stream: int | None = None, timeout: float | None = None
    ) -> None:
        """Gives rank `r` block `r` of the root's input."""
        self._handle.run("scatter", input, output, None, root, None, stream, timeout)

    def scatter_v(
        self,
        input: Array | None,
        output: Array,
        counts: Sequence[int] | None,
        *,
        root: int,
        offsets: Sequence[int] | None = None,
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `scatter`, with the input cut by `counts`, which only the root needs."""
        self._handle.run("scatter_v", input, output, None, root, ((counts, offsets), _NO_LAYOUT), stream, timeout)

    def all_to_all(
        self, input: Array, output: Array | None = None, *, stream: int | None = None, timeout: float | None = None
    ) -> None:
        """Puts block `j` of rank `i`'s input in block `i` of rank `j`'s output. With no `output`, in place."""
        self._handle.run("all_to_all", input, input if output is None else output, None, 0, None, stream, timeout)

    def all_to_all_v(
        self,
        input: Array,
        output: Array,
        send_counts: Sequence[int],
        recv_counts: Sequence[int],
        *,
        send_offsets: Sequence[int] | None = None,
        recv_offsets: Sequence[int] | None = None,
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `all_to_all`, with the input cut by `send_counts` and the output by `recv_counts`."""
        layouts = (send_counts, send_offsets), (recv_counts, recv_offsets)
        self._handle.run("all_to_all_v", input, output, None, 0, layouts, stream, timeout)

    def barrier(self, *, timeout: float | None = None) -> None:
        """Returns once every rank has called it."""
        self._handle.run("barrier", None, None, None, 0, None, None, timeout)

    ibroadcast = _non_blocking(broadcast)
    iall_reduce = _non_blocking(all_reduce)
    ireduce = _non_blocking(reduce)
    iscan = _non_blocking(scan)
    iexclusive_scan = _non_blocking(exclusive_scan)
    ireduce_scatter = _non_blocking(reduce_scatter)
    ireduce_scatter_v = _non_blocking(reduce_scatter_v)
    iall_gather = _non_blocking(all_gather)
    iall_gather_v = _non_blocking(all_gather_v)
    igather = _non_blocking(gather)
    igather_v = _non_blocking(gather_v)
    iscatter = _non_blocking(scatter)
    iscatter_v = _non_blocking(scatter_v)
    iall_to_all = _non_blocking(all_to_all)
    iall_to_all_v = _non_blocking(all_to_all_v)
    ibarrier = _non_blocking(barrier)

    def isend(
        self, array: Array, peer: int, *, tag: int = 0, stream: int | None = None, timeout: float | None = None
    ) -> Request[None]:
        """Starts `send`, and returns a `Request`."""
        return self._background().post((True, array, peer, tag), stream, timeout)

    def irecv(
        self, array: Array, peer: int | None, *, tag: int = 0, stream: int | None = None, timeout: float | None = None
    ) -> Request[int]:
        """Starts `recv`, and returns a `Request` whose result is the source."""
        return self._background().post((False, array, peer, tag), stream, timeout)

    def _background(self) -> Background:
        handle: _native.Handle | Background = self._handle
        if not isinstance(handle, Background):
            handle = Background(handle)
            self._handle = cast(_native.Handle, handle)
            weakref.finalize(self, handle.finish, is_at_exit=True)
        return handle

    def send_object(self, value: object, peer: int, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends anything that can be pickled to rank `peer`."""
        _objects.send(self._handle, value, peer, tag, timeout)

    def recv_object(self, peer: int | None, *, tag: int = 0, timeout: float | None = None) -> tuple[Any, int]:
        """Returns an object from rank `peer`, or with `None` from any other, and the rank that it came from."""
        return _objects.recv(self._handle, peer, tag, timeout)

    def broadcast_object(self, value: object = None, *, root: int, timeout: float | None = None) -> Any:
        """Returns the root's object on every rank."""
        return _objects.broadcast(self._handle, value, root, timeout)

    def gather_object(self, value: object, *, root: int, timeout: float | None = None) -> list[Any] | None:
        """Returns all ranks' objects on the root, in rank order, and `None` elsewhere."""
        return _objects.gather(self._handle, "gather_object", value, root, timeout)

    def all_gather_object(self, value: object, *, timeout: float | None = None) -> list[Any]:
        """Returns all ranks' objects, in rank order."""
        return _objects.gather(self._handle, "all_gather_object", value, None, timeout) or []

    def all_reduce_number(self, value: complex, *, op: ReduceOp = "sum", timeout: float | None = None) -> Any:
        """Combines one number from each rank by Python's own arithmetic, and returns the result."""
        return _objects.reduce_number(self._handle, value, op, timeout)

    def synchronize(self, *, timeout: float | None = None) -> None:
        """Waits for this communicator's device work. The result of a call on device arrays counts only after this."""
        self._handle.run("synchronize", None, None, None, 0, None, None, timeout)

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """Makes a communicator for each `color`, ordered by `key` and then by rank. A rank with no color gets `None`."""
        handle = self._handle.split(color, key)
        return None if handle is None else Communicator(handle)

    def shrink(self, exclude: Iterable[int] = ()) -> "Communicator":
        """Makes a communicator of the ranks that are left, less `exclude`. All survivors call it.

        This communicator is then of no more use.
        """
        return Communicator(self._handle.shrink(list(exclude)))

    def grow(self, wait: float = 0) -> "Communicator | None":
        """Makes a communicator of these ranks and the processes that wait in `connect(join=True)`. All ranks call it.

        If none is there, it waits up to `wait` seconds for one, and then returns `None`. Newcomers get the last ranks.
        """
        handle = self._handle.grow(wait)
        return None if handle is None else Communicator(handle)

    def write_trace(self) -> Path:
        """Writes this rank's last calls to the folder that the setting `trace_dir` names, and returns the file."""
        return self._handle.write_trace()

    def shared_buffer(self, nbytes: int) -> memoryview:
        """Allocates zeroed bytes that the host's other ranks can read without a copy. All ranks call it.

        Wrap them with `numpy.frombuffer` or `torch.frombuffer`. A collective makes no staging copy when every rank's input
        is in such a buffer. On any backend but `shm` it is ordinary memory. A forked child's writes stay its own.
        """
        return self._handle.allocate(nbytes)

    def abort(self) -> None:
        """Fails the blocked call, if any, and all later ones with `Aborted`, on all ranks. Any thread may call it."""
        self._handle.abort()

    def close(self) -> None:
        """Leaves the job, once what this rank has sent is delivered. Collecting the communicator does the same."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Communicator(rank {self.rank} of {self.size} on {self.backend})"


def as_text(settings: Mapping[str, object]) -> list[tuple[str, str]]:
    """Turns each setting that is not `None` into the text that its environment variable would have."""
    given = ((key, value) for key, value in settings.items() if value is not None)
    return [(key, str(value.total_seconds() if isinstance(value, timedelta) else value)) for key, value in given]


def connect(*, store: Store | None = None, **settings: object) -> Communicator:
    """Joins a job, and returns once all its ranks have.

    Any setting can be given by its key, as in `backend="tcp"` or `timeout=30`. The rest come from the launcher, the
    environment and the config file. With none, the job is one rank.
    """
    return Communicator(_native.connect(as_text(settings), store))


def connect_local(ranks: int, **settings: object) -> list[Communicator]:
    """Makes a whole job inside this process: one communicator for each of `ranks` threads, in rank order."""
    if ranks < 0:
        raise InvalidArgument(f"there are {ranks} ranks; expected at least one")
    return [Communicator(handle) for handle in _native.connect_local(as_text(settings), ranks)]
