"""The process group. Torch calls these methods by name, from Python and from C++, and releases differ in the names."""

import os
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler
from torch.utils.dlpack import to_dlpack

from .._communicator import Transfer
from .._errors import Error, Timeout, Unsupported
from . import collectives
from .collectives import Link
from .links import Links
from .tensors import readable, writable
from .turns import Turns
from .work import NO_LIMIT, Finished, OnStream, Transferring

_NAMES = {"PRODUCT": "prod", "BAND": "bit_and", "BOR": "bit_or", "BXOR": "bit_xor"}
_OPS = {op.value: _NAMES.get(name, name.lower()) for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_FINISH_AT_EXIT_WITHIN = 1.0

# Its stubs describe only some of the overloads, and other ones in each release.
_Base: Any = dist.ProcessGroup


def _op(options: Any) -> str:
    """Also takes a bare `ReduceOp`, as the shorthand methods do. An unknown name is refused with the call."""
    if options is None:
        return "sum"
    op = getattr(options, "reduceOp", options)
    op = getattr(op, "op", op)
    return _OPS[op.value]


def _root(options: Any) -> int:
    return 0 if options is None else int(getattr(options, "rootRank", options))


def _one(tensors: Tensor | Sequence[Tensor]) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise Unsupported(f"there are {len(tensors)} tensors; expected one, or a coalesced call")
    return tensors[0]


def _list(tensors: Sequence[Any]) -> list[Tensor]:
    """Torch wraps a list of tensors in another, which is empty on a rank that has no use for it."""
    return list(tensors[0] if len(tensors) == 1 and not isinstance(tensors[0], Tensor) else tensors)


def _close(links: Links, turns: Turns, process: int, limit: float | None) -> None:
    if os.getpid() == process:
        if not turns.stop(limit):
            links.abort()
            turns.stop(_FINISH_AT_EXIT_WITHIN)
        links.close()


class ProcessGroup(_Base):  # type: ignore[misc]
    supports_splitting = supports_coalescing = False

    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._name, self._description, self._store = options.group_id, "", options.store
        self._global_ranks: list[int] = list(options.global_ranks_in_group)
        job_size = dist.get_world_size() if self._global_ranks else options.group_size
        try:
            links = Links(self._store, self.rank(), self.size(), job_size, options.timeout.total_seconds())
        except Error as error:
            self._explain(error)
            raise
        self._links, self._turns = links, Turns()
        self._close = partial(_close, links, self._turns, os.getpid())
        self._finalizer = weakref.finalize(self, self._close, _FINISH_AT_EXIT_WITHIN)

    def _explain(self, error: Error) -> None:
        """Adds what only torch knows."""
        notes = []
        if self._global_ranks and error.peer is not None:
            error.job_peer = self._global_ranks[error.peer]
            notes.append(f"in this group of {self.size()}, rank {error.peer} is global rank {error.job_peer}")
        if isinstance(error, Timeout):
            notes.append("the timeout is that of init_process_group or new_group, unless the call has its own")
        if notes:
            error.args = (f"{error} ({'; '.join(notes)})",)

    def _start(
        self,
        name: str,
        options: Any,
        sample: Tensor | None,
        results: list[Tensor],
        body: Callable[..., None],
        *arguments: object,
    ) -> Finished:
        """`sample` is any of the call's tensors, and tells where they are."""
        links, own_timeout = self._links, getattr(options, "timeout", NO_LIMIT)
        timeout = own_timeout.total_seconds() if own_timeout > NO_LIMIT else links.timeout
        device = sample.device if sample is not None and sample.is_cuda else None

        def job() -> None:
            try:
                link = Link(links.host, None, timeout) if device is None else links.on_device(device, timeout)
                try:
                    if profiler._is_profiler_enabled:
                        with profiler.record_function(f"anyccl:{name}"):
                            body(link, *arguments)
                    else:
                        body(link, *arguments)
                except Error:
                    raise
                # Otherwise the other ranks could take this rank's next call for this one.
                except Exception as cause:
                    raise link.handle.refuse(name, str(cause)) from cause
            except Error as error:
                self._explain(error)
                raise

        is_async = getattr(options, "asyncOp", True)
        if is_async and device is None:
            return self._turns.enqueue(results, job)
        self._turns.run_now(job)
        return OnStream(results, device) if is_async and device is not None else Finished(results)

    def barrier(self, opts: Any = None) -> Finished:
        def wait_for_all(link: Link) -> None:
            self._links.synchronize()
            collectives.barrier(link)

        return self._start("barrier", opts, None, [], wait_for_all)

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int | None = None) -> Finished:
        tensor, root = _one(tensors), _root(opts) if root is None else root
        return self._start("broadcast", opts, tensor, [tensor], collectives.broadcast, tensor, root)

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = None) -> Finished:
        tensor, name = _one(tensors), _op(opts if op is None else op)
        return self._start("all_reduce", opts, tensor, [tensor], collectives.all_reduce, tensor, name)

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Finished:
        own, body = list(tensors), collectives.all_reduce_coalesced
        return self._start("all_reduce", opts, next(iter(own), None), own, body, own, _op(opts))

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Finished:
        tensor, name = _one(tensors), _op(opts if hasattr(opts, "reduceOp") else op)
        return self._start("reduce", opts, tensor, [tensor], collectives.reduce, tensor, name, _root(opts))

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Finished:
        outputs, input = _list(output_tensors), _one(input_tensors)
        return self._start("all_gather", opts, input, outputs, collectives.all_gather, outputs, input)

    def allgather_coalesced(self, output_lists: Any, input_list: Sequence[Tensor], opts: Any = None) -> Finished:
        lists, inputs, body = [list(each) for each in output_lists], list(input_list), collectives.all_gather_coalesced
        results = [output for outputs in lists for output in outputs]
        return self._start("all_gather", opts, next(iter(inputs), None), results, body, lists, inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Finished:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Finished:
        results, body = list(outputs), collectives.all_gather_singles
        return self._start("all_gather", opts, next(iter(results), None), results, body, results, list(inputs))

    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Finished:
        outputs, input = _list(output_tensors), _one(input_tensors)
        return self._start("gather", opts, input, outputs, collectives.gather, outputs, input, _root(opts))

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Finished:
        return self._start("gather", opts, input, [output], collectives.gather_single, output, input, _root(opts))

    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Finished:
        output, inputs = _one(output_tensors), _list(input_tensors)
        return self._start("scatter", opts, output, [output], collectives.scatter, output, inputs, _root(opts))

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Finished:
        output, inputs, body = _one(output_tensors), _list(input_tensors), collectives.reduce_scatter
        return self._start("reduce_scatter", opts, output, [output], body, output, inputs, _op(opts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Finished:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Finished:
        results, body = list(outputs), collectives.reduce_scatter_singles
        sample = next(iter(results), None)
        return self._start("reduce_scatter", opts, sample, results, body, results, list(inputs), _op(opts))

    def alltoall(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Finished:
        outputs, body = list(output_tensors), collectives.all_to_all
        return self._start("all_to_all", opts, next(iter(outputs), None), outputs, body, outputs, list(input_tensors))

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_split_sizes: Any, input_split_sizes: Any, opts: Any = None
    ) -> Finished:
        rows, body = (list(output_split_sizes), list(input_split_sizes)), collectives.all_to_all_single
        return self._start("all_to_all", opts, input, [output], body, output, input, *rows)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # A device's tensors go through the host. NCCL has no tags, and on one stream two ranks that both send would hang.

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Finished:
        tensor = _one(tensors)
        return self._post(tensor, None, Transfer.send(to_dlpack(readable(tensor).cpu()), dstRank, tag=tag))

    def recv(self, tensors: Any, srcRank: int | None, tag: int = 0) -> Finished:
        tensor = _one(tensors)
        inbox = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") if tensor.is_cuda else writable(tensor)
        return self._post(tensor, inbox, Transfer.recv(to_dlpack(inbox), srcRank, tag=tag))

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Finished:
        return self.recv(tensors, None, tag)

    def _post(self, tensor: Tensor, inbox: Tensor | None, transfer: Transfer) -> Finished:
        try:
            return Transferring(tensor, inbox, self._links.host.post(transfer), self._links.timeout, self._explain)
        except Error as error:
            self._explain(error)
            raise

    def set_timeout(self, timeout: timedelta) -> None:
        self._links.timeout = timeout.total_seconds()

    def abort(self) -> None:
        self._links.abort()
        self._finalizer()

    def shutdown(self) -> None:
        """Lets the collectives that were made finish."""
        self._close(None)
        self._finalizer.detach()

    # Torch would get these from the group's C++ backends, of which there are none.

    def getBackendName(self) -> str:
        return "anyccl"

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    name = _get_backend_name = getBackendName
    group_name, group_desc = property(getGroupName), property(getGroupDesc)
    _set_group_name, _set_group_desc = setGroupName, setGroupDesc

    def get_group_store(self) -> Any:
        return self._store

    def _get_backend(self, _device: torch.device) -> "ProcessGroup":
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(name) for name in ("cpu", "cuda")]
