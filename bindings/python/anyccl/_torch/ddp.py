"""Patches the places where DDP's C++ code cannot read what a Python backend gives it. Other backends are unaffected."""

from functools import cache, wraps
from typing import Any

import torch
from torch._C import _distributed_c10d

from .._native import TensorFinder
from .work import Finished

_c10d: Any = _distributed_c10d


def _is_ours(group: Any, device_type: str) -> bool:
    return bool(group._get_backend(torch.device(device_type)).name() == "anyccl")


@cache
def adapt_futures() -> None:
    """Replaces the function that unpacks a future's value after DDP's wait with a native one.

    Torch's is in Python, where a signal handler can run, and the handler's exception would become a RuntimeError.
    """
    internal: Any = torch._jit_internal
    internal._extract_tensors = TensorFinder(torch.Tensor, internal._extract_tensors)


@cache
def adapt_fp16_hook() -> None:
    """Uses torch's Python version of the fp16 hook, since the built-in one takes only a future that was made in C++."""
    model_class: Any = torch.nn.parallel.DistributedDataParallel
    register = model_class._register_builtin_comm_hook

    @wraps(register)
    def register_for_any_backend(model: Any, comm_hook_type: Any) -> None:
        group = model.process_group
        if comm_hook_type == _c10d.BuiltinCommHookType.FP16_COMPRESS and _is_ours(group, model.device_type):
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

            model.logger._set_comm_hook_name(str(comm_hook_type))
            _c10d._register_comm_hook(model.reducer, group, fp16_compress_hook)
        else:
            register(model, comm_hook_type)

    model_class._register_builtin_comm_hook = register_for_any_backend


@cache
def adapt_logging_data() -> None:
    """Puts "anyccl" in DDP's logging data. From torch 2.16, the process group gives the backend's name as "custom"."""
    model_class: Any = torch.nn.parallel.DistributedDataParallel
    gather = model_class._get_ddp_logging_data

    @wraps(gather)
    def gather_with_name(model: Any) -> Any:
        data = gather(model)
        if data.get("backend_name") == "custom" and _is_ours(model.process_group, model.device_type):
            data["backend_name"] = "anyccl"
        return data

    model_class._get_ddp_logging_data = gather_with_name


@cache
def adapt_join() -> None:
    """Gives DDP's `join` a work that is made from our future.

    `join` reads a work's result in C++, which before torch 2.16 cannot call a Python work for it, but can read a future.
    """
    keep = _c10d.Reducer._set_forward_pass_work_handle

    def keep_for_any_backend(reducer: Any, work: Any, is_size_fixed: bool) -> None:
        is_ours = isinstance(work, Finished)
        keep(reducer, _c10d._create_work_from_future(work.get_future()) if is_ours else work, is_size_fixed)

    _c10d.Reducer._set_forward_pass_work_handle = keep_for_any_backend
