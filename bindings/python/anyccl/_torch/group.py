"""The process group. Torch calls these methods by name, from Python and from C++, and releases differ in the names."""

import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import profiler

from .._communicator import Transfer
from .._errors import Error, InvalidArgument, Timeout, Unsupported
from . import collectives, device_types
from .arguments import one, op_of, options_from, several
from .collectives import Link
from .links import Links
from .tensors import as_they_are_now, readable, to_dlpack, writable
from .turns import Turns
from .work import NO_LIMIT, Finished, OnStream, Transferring

_END_ABORTED_WITHIN = 1.0

# Its stubs describe only some of the overloads, and other ones in each release.
_Base: Any = dist.ProcessGroup


def _close(links: Links, turns: Turns, process: int, *, is_explicit: bool = False) -> None:
    """Lets the collectives that were made finish, unless the program is ending on an exception."""
    if os.getpid() != process:
        return
    is_failing = not is_explicit and hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    try:
        if turns.stop(0.1 if is_failing else None) and not is_failing:
            links.synchronize()
    finally:
        if not turns.stop(0):
            links.abort()
            turns.stop(_END_ABORTED_WITHIN)
        links.close()


def _refuse_tracing() -> None:
    from torch.fx.experimental import proxy_tensor

    if proxy_tensor.get_proxy_mode() is not None:
        raise Unsupported("a trace would leave this call out; use torch.compile, or the functional collectives")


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
        self._finalizer = weakref.finalize(self, self._close)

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
        self, name: str, options: Any, results: list[Tensor], body: Callable[..., None], *given: object
    ) -> Finished:
        """`body` gets a link and `given`. The first of the results, or else of `given`, tells where the tensors are."""
        links, own_timeout = self._links, getattr(options, "timeout", NO_LIMIT)
        timeout = own_timeout.total_seconds() if own_timeout > NO_LIMIT else links.timeout
        sample = results[0] if results else next((each for each in given if isinstance(each, Tensor)), None)
        if torch._C._len_torch_dispatch_stack():
            _refuse_tracing()
        if sample is not None and (sample.is_meta or type(sample) is FakeTensor):
            return Finished(results)
        device = sample.device if sample is not None and sample.is_cuda else None
        is_async = getattr(options, "asyncOp", True)
        if is_async and device is None:
            return self._turns.enqueue(results, partial(self._run, name, None, timeout, body, as_they_are_now(given)))
        self._turns.run_now(partial(self._run, name, device, timeout, body, given))
        return OnStream(results, device) if is_async and device is not None else Finished(results)

    def _run(
        self, name: str, device: torch.device | None, timeout: float, body: Callable[..., None], given: Any
    ) -> None:
        try:
            link = Link(self._links.host, None, timeout) if device is None else self._links.on_device(device, timeout)
            try:
                if profiler._is_profiler_enabled:
                    with profiler.record_function(f"anyccl:{name}"):
                        body(link, *given)
                else:
                    body(link, *given)
            except Error:
                raise
            except Exception as cause:
                # Otherwise the other ranks could take this rank's next call for this one.
                refusal = link.handle.refuse(name, str(cause))
                if isinstance(refusal, InvalidArgument):
                    raise refusal from cause
                raise
        except Error as error:
            self._explain(error)
            raise

    def barrier(self, *more: Any, **named: Any) -> Finished:
        def wait_for_all(link: Link) -> None:
            self._links.synchronize()
            collectives.barrier(link)

        return self._start("barrier", options_from(more, named), [], wait_for_all)

    def broadcast(self, tensors: Any, *more: Any, **named: Any) -> Finished:
        tensor, options = one(tensors), options_from(more, named)
        return self._start("broadcast", options, [tensor], collectives.broadcast, tensor, options.rootRank)

    def allreduce(self, tensors: Any, *more: Any, **named: Any) -> Finished:
        tensor, options = one(tensors), options_from(more, named)
        return self._start("all_reduce", options, [tensor], collectives.all_reduce, tensor, op_of(options))

    def allreduce_coalesced(self, tensors: Any, *more: Any, **named: Any) -> Finished:
        own, options = list(tensors), options_from(more, named)
        return self._start("all_reduce", options, own, collectives.all_reduce_coalesced, own, op_of(options))

    def reduce(self, tensors: Any, *more: Any, **named: Any) -> Finished:
        tensor, options = one(tensors), options_from(more, named)
        return self._start("reduce", options, [tensor], collectives.reduce, tensor, op_of(options), options.rootRank)

    def allgather(self, output_tensors: Any, input_tensors: Any, *more: Any, **named: Any) -> Finished:
        outputs, options = several(output_tensors), options_from(more, named)
        return self._start("all_gather", options, outputs, collectives.all_gather, outputs, one(input_tensors))

    def allgather_coalesced(self, output_lists: Any, input_list: Any, *more: Any, **named: Any) -> Finished:
        lists, options = [list(outputs) for outputs in output_lists], options_from(more, named)
        results = [output for outputs in lists for output in outputs]
        return self._start("all_gather", options, results, collectives.all_gather_coalesced, lists, list(input_list))

    def all_gather_single(self, output: Tensor, input: Tensor, *more: Any, **named: Any) -> Finished:
        return self.all_gather_single_coalesced([output], [input], *more, **named)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, *more: Any, **named: Any) -> Finished:
        results, options = list(outputs), options_from(more, named)
        return self._start("all_gather", options, results, collectives.all_gather_singles, results, list(inputs))

    def gather(self, output_tensors: Any, input_tensors: Any, *more: Any, **named: Any) -> Finished:
        outputs, input, options = several(output_tensors), one(input_tensors), options_from(more, named)
        return self._start("gather", options, outputs, collectives.gather, outputs, input, options.rootRank)

    def gather_single(self, output: Tensor, input: Tensor, *more: Any, **named: Any) -> Finished:
        options = options_from(more, named)
        results = [output] if options.rootRank == self.rank() else []
        return self._start("gather", options, results, collectives.gather_single, input, output, options.rootRank)

    def scatter(self, output_tensors: Any, input_tensors: Any, *more: Any, **named: Any) -> Finished:
        output, inputs, options = one(output_tensors), several(input_tensors), options_from(more, named)
        return self._start("scatter", options, [output], collectives.scatter, output, inputs, options.rootRank)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, *more: Any, **named: Any) -> Finished:
        output, inputs, options = one(output_tensors), several(input_tensors), options_from(more, named)
        return self._start(
            "reduce_scatter", options, [output], collectives.reduce_scatter, output, inputs, op_of(options)
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, *more: Any, **named: Any) -> Finished:
        return self.reduce_scatter_single_coalesced([output], [input], *more, **named)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, *more: Any, **named: Any) -> Finished:
        results, options, body = list(outputs), options_from(more, named), collectives.reduce_scatter_singles
        return self._start("reduce_scatter", options, results, body, results, list(inputs), op_of(options))

    def alltoall(self, output_tensors: Any, input_tensors: Any, *more: Any, **named: Any) -> Finished:
        outputs, options = list(output_tensors), options_from(more, named)
        return self._start("all_to_all", options, outputs, collectives.all_to_all, outputs, list(input_tensors))

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_split_sizes: Any, input_split_sizes: Any, *more: Any, **named: Any
    ) -> Finished:
        rows, options = (list(output_split_sizes), list(input_split_sizes)), options_from(more, named)
        return self._start("all_to_all", options, [output], collectives.all_to_all_single, output, input, *rows)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # A device's tensors go through the host. NCCL has no tags, and on one stream two ranks that both send would hang.

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Finished:
        tensor = one(tensors)
        return self._post(tensor, None, Transfer.send(to_dlpack(readable(tensor).cpu()), dstRank, tag=tag))

    def recv(self, tensors: Any, srcRank: int | None, tag: int = 0) -> Finished:
        tensor = one(tensors)
        inbox = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") if tensor.is_cuda else writable(tensor)
        return self._post(tensor, inbox, Transfer.recv(to_dlpack(inbox), srcRank, tag=tag))

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Finished:
        return self.recv(tensors, None, tag)

    def _post(self, tensor: Tensor, inbox: Tensor | None, transfer: Transfer) -> Finished:
        try:
            return Transferring(tensor, inbox, self._links.host.post(transfer._parts), self._links, self._explain)
        except Error as error:
            self._explain(error)
            raise

    def set_timeout(self, timeout: timedelta) -> None:
        self._links.timeout = timeout.total_seconds()

    def abort(self) -> None:
        self._links.abort()
        with suppress(Error):
            self.shutdown()

    def shutdown(self) -> None:
        if self._finalizer.detach():
            self._close(is_explicit=True)

    def split_group(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported("split_group needs a C++ backend; use new_group")

    splitGroup = split_group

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
        return [torch.device(name) for name in device_types()]
