"""The backend for torch before 2.16, where Python can only stand in for the whole process group."""

import sys
from collections.abc import Callable
from datetime import timedelta
from functools import cache, wraps
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import profiler

from .._errors import InvalidArgument, Unsupported
from . import ddp
from .eager import never_compiled
from .methods import Methods
from .work import Finished

# Its stubs describe only some of the overloads, and other ones in each release.
_Base: Any = dist.ProcessGroup
_BaseBackend: Any = torch._C._distributed_c10d.Backend


def _refuse_tracing() -> None:
    from torch.fx.experimental import proxy_tensor

    if proxy_tensor.get_proxy_mode() is not None:
        raise Unsupported("a trace would leave this call out; use torch.compile, or the functional collectives")


@cache
def _bracket_batches() -> None:
    """Wraps `batch_isend_irecv` to start and end coalescing around its calls.

    Torch does that only for its own class of group, so a batch on a GPU would be launched call by call.
    """
    c10d: Any = dist.distributed_c10d
    make_calls = c10d.batch_isend_irecv

    @wraps(make_calls)
    def batch_isend_irecv(p2p_op_list: Any) -> Any:
        c10d._check_p2p_op_list(p2p_op_list)
        group: Any = p2p_op_list[0].group or dist.group.WORLD
        if not (isinstance(group, ProcessGroup) and p2p_op_list[0].tensor.is_cuda):
            return make_calls(p2p_op_list)
        group.start_coalescing()
        try:
            return make_calls(p2p_op_list)
        finally:
            group.end_coalescing()

    c10d.batch_isend_irecv = dist.batch_isend_irecv = batch_isend_irecv


class _Placeholder(_BaseBackend):  # type: ignore[misc]
    """A dummy default backend, since torch 2.15's flight recorder asks every group's for its name and what it supports."""

    getBackendName = Methods.getBackendName


class _TimeoutSetter:
    """Poses as Gloo for `_set_pg_timeout`, which skips any backend that `isinstance` does not take for Gloo or NCCL."""

    def __init__(self, set_timeout: Callable[[timedelta], None]) -> None:
        self._set_default_timeout = set_timeout

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return dist.ProcessGroupGloo


@never_compiled
class ProcessGroup(Methods, _Base):  # type: ignore[misc]
    supports_splitting = supports_coalescing = False

    def __init__(self, options: Any, device_types: list[str]) -> None:
        _Base.__init__(self, options.group_rank, options.group_size)
        self._name, self._description, self._store = options.group_id, "", options.store
        self._devices = device_types
        self._serves_cpu = "cpu" in device_types
        self._connect(options)
        ddp.adapt_join()
        _bracket_batches()
        if torch.__version__ >= "2.15.0.dev":
            kind, self._placeholder = _Base.BackendType.CUSTOM, _Placeholder(options.group_rank, options.group_size)
            self._register_backend(torch.device(device_types[0]), kind, self._placeholder)
            self._set_default_backend(kind)

    def _of_same_class(self, options: Any) -> "ProcessGroup":
        return ProcessGroup(options, self._devices)

    # These methods do what the dispatcher would do before it called a backend.

    def _needs_no_call(self, tensor: Tensor | None) -> bool:
        if torch._C._len_torch_dispatch_stack():
            _refuse_tracing()
        if tensor is None:
            return False
        if tensor.is_meta or type(tensor) is FakeTensor:
            return True
        if (kind := tensor.device.type) not in self._devices:
            raise InvalidArgument(f"a tensor is on {kind}, but this group was made for {' and '.join(self._devices)}")
        return False

    def allreduce(self, tensors: Any, *more: Any, **named: Any) -> Any:
        is_watched = profiler._is_profiler_enabled or torch._C._len_torch_dispatch_stack()
        if more and self._serves_cpu and not is_watched and self._attempt_all_reduce(tensors, more[0]):
            return self._done
        return super().allreduce(tensors, *more, **named)

    def _start(self, name: str, options: Any, results: list[Tensor], sample: Tensor | None, *more: Any) -> Any:
        if self._needs_no_call(sample):
            return Finished(results)
        return super()._start(name, options, results, sample, *more)

    def _post(self, is_send: bool, tensor: Tensor, peer: int | None, tag: int) -> Any:
        return Finished([tensor]) if self._needs_no_call(tensor) else super()._post(is_send, tensor, peer, tag)

    # Earlier releases of torch call the methods by these names.

    _allgather_base = Methods.all_gather_single
    allgather_into_tensor_coalesced = Methods.all_gather_single_coalesced
    gather_into_tensor = Methods.gather_single
    _reduce_scatter_base = Methods.reduce_scatter_single
    reduce_scatter_tensor_coalesced = Methods.reduce_scatter_single_coalesced
    alltoall_base = Methods.all_to_all_single
    _start_coalescing, _end_coalescing = Methods.start_coalescing, Methods.end_coalescing

    def split_group(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported("split_group needs torch 2.16 or later; use new_group")

    splitGroup = split_group

    # Torch would get these from the group's backends, of which there are none.

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    name = _get_backend_name = Methods.getBackendName
    group_name, group_desc = property(getGroupName), property(getGroupDesc)
    _set_group_name, _set_group_desc = setGroupName, setGroupDesc

    def get_group_store(self) -> Any:
        return self._store

    def _get_backend(self, _device: torch.device) -> object:
        return _TimeoutSetter(self.set_timeout) if sys._getframe(1).f_code.co_name == "_set_pg_timeout" else self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(name) for name in self._devices]
