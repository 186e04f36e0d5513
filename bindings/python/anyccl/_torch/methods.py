"""The methods of a backend. Torch calls them by name, from Python and from C++."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore
from torch.autograd import profiler

from .. import _native
from .._errors import Error
from . import collectives, ddp, float8, settings, shrinking
from .arguments import PLAIN_OPS, first, one, op_of, options_from, several
from .coalescing import Coalescing
from .device_transfers import DeviceTransfers, Message
from .device_work import Deferred, OnStream
from .eager import never_compiled
from .host_transfers import name_of, post_tensor
from .links import Links
from .monitored_barrier import monitored_barrier
from .plan import Plan, Reduction
from .tensors import detach_all
from .work import NO_LIMIT, Coalesced, Finished, Queued, Transferring, seconds

# The communicator that the next group takes for its host's, in place of connecting one.
CONNECTED: ContextVar[_native.Handle | None] = ContextVar("connected", default=None)
_BLOCKING = SimpleNamespace(asyncOp=False)
_SHRINK_ABORT = 1


def _profiled(name: str, start: Callable[..., Any], *arguments: Any) -> Any:
    """Starts a call inside a profiler event, which lasts until the call has ended."""
    event: Any = profiler.record_function(f"anyccl:{name}")
    with event:
        work = start(*arguments)
        if isinstance(work, Queued | Transferring):
            event._call_end_callbacks_on_future(work.get_future_result())
    return work


@never_compiled
class Methods:
    """The methods that `Backend` and `ProcessGroup` share."""

    # Every blocking call returns this work. Torch only waits for it, and lets a backend give none at all.
    _done: Any = Finished([])
    supports_shrinking = True
    _calls_made = 0
    _coalescing: Coalescing | None = None

    def _connect(self, options: Any) -> None:
        self._rank, self._global_ranks = options.group_rank, list(options.global_ranks_in_group)
        size, host = options.group_size, getattr(options, "host", CONNECTED.get())
        self._links = Links(options.store, self._rank, size, self._global_ranks, options.timeout, host)
        self._transfers, self._may_use_vendor = DeviceTransfers(self._links), settings.may_use_vendor()
        self._finalizer = weakref.finalize(self, self._links.close, is_at_exit=True)
        ops = [(key, op.name) for key, op in PLAIN_OPS.items()]
        self._attempt_all_reduce = _native.DirectAllReduce(self._links.host, Tensor, ops, NO_LIMIT).attempt
        ddp.adapt_futures()
        ddp.adapt_fp16_hook()
        float8.watch_broadcasts()

    def _issue(self, name: str, start: Callable[..., Any], *arguments: Any) -> Any:
        self._calls_made += 1
        work = _profiled(name, start, *arguments) if profiler._is_profiler_enabled else start(*arguments)
        if self._coalescing is not None:
            self._coalescing.works.append(work)
        return work

    def _start(self, name: str, options: Any, results: list[Tensor], sample: Tensor | None, *more: Any) -> Any:
        """Starts a collective on the device of `sample`. `more` is a function from `collectives`, and its arguments."""
        return self._issue(name, self._collective, name, options, results, sample, *more)

    def _collective(
        self,
        name: str,
        options: Any,
        results: list[Tensor],
        sample: Tensor | None,
        make_plan: Callable[..., None],
        *arguments: Any,
    ) -> Any:
        links, timeout = self._links, seconds(getattr(options, "timeout", NO_LIMIT))
        is_async = getattr(options, "asyncOp", True)
        link = links.on_device(sample.device) if sample is not None and sample.is_cuda else None
        plan = Plan(links.host if link is None else link.queue, link, timeout)
        try:
            make_plan(plan, *(detach_all(list(arguments)) if is_async else arguments))
        except Error:
            raise
        except Exception as cause:
            self._flush()
            # Refusing uses up the sequence number, so that the other ranks do not match this call with our next one.
            raise plan.queue.refuse(name, str(cause)) from cause
        # A sparse result is allocated as the call runs, and would belong to the side stream, so such a call does not use it.
        on_side_stream = is_async and not plan.has_more_calls
        if self._coalescing is not None:
            if link is not None and on_side_stream:
                return self._coalescing.defer(link, plan, results)
            self._coalescing.flush()
        work: Finished
        if link is not None and (is_async or link.handles_errors):
            work = OnStream(results, links, link.launch(plan.run, on_side_stream=on_side_stream))
        elif link is None and (is_async or plan.has_more_calls):
            work = Queued(results, links, plan.submit())
        else:
            plan.run()
            return self._done
        if is_async:
            return work
        work.wait()
        return self._done

    def _flush(self) -> None:
        if self._coalescing is not None:
            self._coalescing.flush()

    def barrier(self, *more: Any, **named: Any) -> Any:
        def wait_for_all(plan: Plan) -> None:
            if self._links.device is not None:
                plan.before.append(self._links.device.synchronize)
            collectives.barrier(plan)

        return self._start("barrier", options_from(more, named), [], None, wait_for_all)

    def monitored_barrier(self, timeout: Any, wait_all_ranks: bool = False) -> None:
        """From C++, `timeout` comes inside a struct of options."""
        monitored_barrier(self._links, getattr(timeout, "timeout", timeout), wait_all_ranks)

    def broadcast(self, tensors: Any, *more: Any, **named: Any) -> Any:
        tensor, options = one(tensors), options_from(more, named)
        typed = float8.original(tensor) if tensor.dtype is torch.uint8 else tensor
        return self._start("broadcast", options, [tensor], tensor, collectives.broadcast, typed, options.rootRank)

    def allreduce(self, tensors: Any, *more: Any, **named: Any) -> Any:
        tensor, options = one(tensors), options_from(more, named)
        return self._start("all_reduce", options, [tensor], tensor, collectives.all_reduce, tensor, op_of(options))

    def all_reduce_for_operator(self, tensor: Tensor, group: str) -> None:
        """Runs the operator's call, and binds the group so that the native kernel can serve later calls without Python."""
        self._start("all_reduce", _BLOCKING, [], tensor, collectives.all_reduce, tensor, Reduction("sum"))
        if tensor.is_cpu and self._finalizer.alive:
            _native.bind_operator(group, self._links.host)

    def start_compressed(
        self, name: str, is_async: bool, result: Tensor, compression: collectives.Compression, *more: Any
    ) -> Any:
        """Starts a collective that may be compressed. `more` is a function from `collectives`, and its arguments."""
        options = SimpleNamespace(asyncOp=is_async)
        return self._start(name, options, [result], result, collectives.compressed, compression, *more)

    def allreduce_coalesced(self, tensors: Any, *more: Any, **named: Any) -> Any:
        own, options, plan = list(tensors), options_from(more, named), collectives.all_reduce_coalesced
        return self._start("all_reduce", options, own, first(own), plan, own, op_of(options))

    def reduce(self, tensors: Any, *more: Any, **named: Any) -> Any:
        tensor, options, plan = one(tensors), options_from(more, named), collectives.reduce
        return self._start("reduce", options, [tensor], tensor, plan, tensor, op_of(options), options.rootRank)

    def allgather(self, output_tensors: Any, input_tensors: Any, *more: Any, **named: Any) -> Any:
        outputs, input, options = several(output_tensors), one(input_tensors), options_from(more, named)
        return self._start("all_gather", options, outputs, input, collectives.all_gather, outputs, input)

    def allgather_coalesced(self, output_lists: Any, input_list: Any, *more: Any, **named: Any) -> Any:
        lists, inputs, options = [list(each) for each in output_lists], list(input_list), options_from(more, named)
        results, plan = [output for outputs in lists for output in outputs], collectives.all_gather_coalesced
        return self._start("all_gather", options, results, first(inputs), plan, lists, inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, *more: Any, **named: Any) -> Any:
        return self.all_gather_single_coalesced([output], [input], *more, **named)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, *more: Any, **named: Any) -> Any:
        results, options, plan = list(outputs), options_from(more, named), collectives.all_gather_singles
        return self._start("all_gather", options, results, first(results), plan, results, list(inputs))

    def gather(self, output_tensors: Any, input_tensors: Any, *more: Any, **named: Any) -> Any:
        outputs, input, options = several(output_tensors), one(input_tensors), options_from(more, named)
        return self._start("gather", options, outputs, input, collectives.gather, outputs, input, options.rootRank)

    def gather_single(self, output: Tensor, input: Tensor, *more: Any, **named: Any) -> Any:
        options = options_from(more, named)
        results, plan = [output] if options.rootRank == self._rank else [], collectives.gather_single
        return self._start("gather", options, results, input, plan, input, output, options.rootRank)

    def scatter(self, output_tensors: Any, input_tensors: Any, *more: Any, **named: Any) -> Any:
        output, inputs, options = one(output_tensors), several(input_tensors), options_from(more, named)
        return self._start("scatter", options, [output], output, collectives.scatter, output, inputs, options.rootRank)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, *more: Any, **named: Any) -> Any:
        output, inputs, options = one(output_tensors), several(input_tensors), options_from(more, named)
        plan = collectives.reduce_scatter
        return self._start("reduce_scatter", options, [output], output, plan, output, inputs, op_of(options))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, *more: Any, **named: Any) -> Any:
        return self.reduce_scatter_single_coalesced([output], [input], *more, **named)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, *more: Any, **named: Any) -> Any:
        results, options, plan = list(outputs), options_from(more, named), collectives.reduce_scatter_singles
        arguments = results, list(inputs), op_of(options)
        return self._start("reduce_scatter", options, results, first(results), plan, *arguments)

    def alltoall(self, output_tensors: Any, input_tensors: Any, *more: Any, **named: Any) -> Any:
        outputs, inputs, options = list(output_tensors), list(input_tensors), options_from(more, named)
        return self._start("all_to_all", options, outputs, first(outputs), collectives.all_to_all, outputs, inputs)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_split_sizes: Any, input_split_sizes: Any, *more: Any, **named: Any
    ) -> Any:
        rows, options = (list(output_split_sizes), list(input_split_sizes)), options_from(more, named)
        return self._start("all_to_all", options, [output], output, collectives.all_to_all_single, output, input, *rows)

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Any:
        return self._post(True, one(tensors), dstRank, tag)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Any:
        return self._post(False, one(tensors), srcRank, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Any:
        return self._post(False, one(tensors), None, tag)

    def _post(self, is_send: bool, tensor: Tensor, peer: int | None, tag: int) -> Any:
        return self._issue(name_of(is_send, peer), self._transfer, is_send, tensor, peer, tag)

    def _transfer(self, is_send: bool, tensor: Tensor, peer: int | None, tag: int) -> Any:
        _native.check_devices()
        # NCCL has no tags.
        if not (tensor.is_cuda and self._may_use_vendor) or tag != 0 or peer == self._rank:
            return post_tensor(self._links, is_send, tensor, peer, tag)
        transfers, coalescing = self._transfers, self._coalescing

        def advance(work: Deferred, may_block: bool) -> None:
            if coalescing is not None:
                coalescing.flush()
            transfers.decide(work, may_block)

        message = Message(is_send, tensor, peer, Deferred([tensor], advance))
        if transfers.announce(message):
            if coalescing is None:
                transfers.make([message], is_batch=False)
            else:
                coalescing.messages.append(message)
        return message.work

    def start_coalescing(self, _device: object = None) -> None:
        self._flush()
        self._coalescing = Coalescing(self._links, self._transfers)

    def end_coalescing(self, _device: object = None) -> Coalesced:
        coalescing, self._coalescing = self._coalescing, None
        if coalescing is None:
            return Coalesced([])
        # The works refer to the coalescing, and a cycle would keep their tensors until the collector runs.
        works, coalescing.works = coalescing.works, []
        coalescing.flush()
        return Coalesced(works)

    def _get_sequence_number_for_group(self) -> int:
        return self._calls_made + self._links.host.direct_calls

    def _set_sequence_number_for_group(self) -> None:
        """Does nothing, since every rank counts from zero."""

    def getBackendName(self) -> str:
        return "anyccl"

    def _timeout(self) -> timedelta:
        return timedelta(seconds=min(self._links.host.timeout, timedelta.max.days))

    def set_timeout(self, timeout: timedelta) -> None:
        self._links.set_timeout(timeout)

    def _of_same_class(self, options: SimpleNamespace) -> Any:
        raise NotImplementedError

    def shrink(self, ranks_to_exclude: list[int], shrink_flags: int = 0, _options: object = None) -> Any:
        shrinking.adapt_shrink_group()
        host, global_ranks = self._links.shrink(ranks_to_exclude, aborts=bool(shrink_flags & _SHRINK_ABORT))
        store = PrefixStore("shrunk", self._links.store)
        place = {"group_rank": host.rank, "group_size": host.size, "global_ranks_in_group": global_ranks}
        return self._of_same_class(SimpleNamespace(store=store, timeout=self._timeout(), host=host, group_id="", **place))

    def abort(self) -> None:
        self._links.abort()
        with suppress(Error):
            self.shutdown()

    def shutdown(self) -> None:
        self._finalizer.detach()
        self._links.close()
