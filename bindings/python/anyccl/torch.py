"""What anyccl adds to `torch.distributed`: compression (docs/compression.md) and recovery (docs/pytorch.md).

    model.register_comm_hook(anyccl.torch.CompressionState("int8"), anyccl.torch.compression_hook)    # DDP
    anyccl.torch.compress_gradients(model, "int8")                                                    # FSDP2

The process group has to be on anyccl.
"""

import mmap
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from ._communicator import Compression
from ._errors import InvalidArgument, Unsupported
from ._torch import collectives
from ._torch.arguments import reduction_of
from ._torch.methods import Methods
from ._torch.recovery import failure, init_process_group, new_process_group

__all__ = [
    "CompressionState",
    "all_gather_into_tensor",
    "all_reduce",
    "compress_gradients",
    "compression_hook",
    "failure",
    "init_process_group",
    "new_process_group",
    "reduce",
    "reduce_scatter_tensor",
]


def _start(
    name: str,
    group: dist.ProcessGroup | None,
    async_op: bool,
    result: Tensor,
    compression: collectives.Compression,
    *plan: Any,
) -> dist.Work | None:
    """`plan` is a function from `collectives`, and its arguments."""
    c10d: Any = dist.distributed_c10d
    if c10d._rank_not_in_group(group):
        return None
    backend = (group or c10d._get_default_group())._get_backend(result.device)
    if not isinstance(backend, Methods):
        raise Unsupported(
            f"the group's backend for {result.device.type} is {backend.name()}, which cannot compress; expected anyccl"
        )
    work: dist.Work = backend.start_compressed(name, async_op, result, compression, *plan)
    return work if async_op else None


def all_reduce(
    tensor: Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    compress: Compression | None,
    residual: Tensor | None = None,
) -> dist.Work | None:
    """As `dist.all_reduce`, but the floats may be compressed between hosts, which loses precision.

    A `residual` keeps what this rank has lost, and the next call with it sends that too. It is a contiguous CPU tensor
    with the type and the number of elements of the input, and starts as zeros.
    """
    plan = collectives.all_reduce, tensor, reduction_of(op)
    return _start("all_reduce", group, async_op, tensor, (compress, residual), *plan)


def reduce(
    tensor: Tensor,
    dst: int,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    compress: Compression | None,
    residual: Tensor | None = None,
) -> dist.Work | None:
    """As `dist.reduce`, with the compression of `all_reduce`. `dst` is a global rank."""
    root = dst if group is None or dist.get_rank(group) < 0 else dist.get_group_rank(group, dst)
    plan = collectives.reduce, tensor, reduction_of(op), root
    return _start("reduce", group, async_op, tensor, (compress, residual), *plan)


def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    compress: Compression | None,
    residual: Tensor | None = None,
) -> dist.Work | None:
    """As `dist.reduce_scatter_tensor`, with the compression of `all_reduce`."""
    plan = collectives.reduce_scatter_singles, [output], [input], reduction_of(op)
    return _start("reduce_scatter", group, async_op, output, (compress, residual), *plan)


def all_gather_into_tensor(
    output: Tensor,
    input: Tensor,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    compress: Compression | None,
    residual: Tensor | None = None,
) -> dist.Work | None:
    """As `dist.all_gather_into_tensor`, with the compression of `all_reduce`. The rank's own block loses precision too."""
    plan = collectives.all_gather_singles, [output], [input]
    return _start("all_gather", group, async_op, output, (compress, residual), *plan)


def _uses_vendor(group: dist.ProcessGroup | None, tensor: Tensor) -> bool:
    """NCCL and RCCL compress nothing, and looking for an overflow would make the host wait for the GPU."""
    backend: Any = (group or dist.distributed_c10d._get_default_group())._get_backend(tensor.device)
    return tensor.is_cuda and isinstance(backend, Methods) and backend._links.on_device(tensor.device).uses_vendor


class CompressionState:
    """The settings of a compression of gradients, and its residuals.

    With `error_feedback`, what a step's compression loses is sent in the next step, unless the step's gradients have an
    infinity or a NaN. `process_group` has to be DDP's.
    """

    def __init__(
        self,
        compress: Compression = "int8",
        process_group: dist.ProcessGroup | None = None,
        *,
        error_feedback: bool = True,
    ) -> None:
        if compress not in get_args(Compression):
            raise InvalidArgument(f"compress is {compress!r}; expected one of {', '.join(get_args(Compression))}")
        self.compress, self.process_group, self.error_feedback = compress, process_group, error_feedback
        self._residuals: dict[Hashable, tuple[object, Tensor]] = {}
        # The series that have had a call in this step, each with the group that has to be told of an overflow, if any.
        self._step: dict[Hashable, dist.ProcessGroup | None] = {}
        self._has_overflowed = False

    def reset(self) -> None:
        """Forgets what the steps so far have lost, as is right after a checkpoint was loaded."""
        self._residuals.clear()

    def _note(self, gradients: Tensor) -> None:
        if not all(bound.isfinite() for bound in gradients.aminmax()):
            self._has_overflowed = True

    def _end_step(self, device: torch.device) -> None:
        """A loss scaler skips a step that has overflowed. Its finite values are far too large too, and so are their errors."""
        has_overflowed = torch.tensor([float(self._has_overflowed)], device=device)
        for group in dict.fromkeys(group for group in self._step.values() if group is not None):
            dist.all_reduce(has_overflowed, group=group)
        if has_overflowed:
            self.reset()
        self._step, self._has_overflowed = {}, False

    def _residual(
        self, key: Hashable, gradients: Tensor, group: dist.ProcessGroup | None, *, layout: object = None, tells: bool
    ) -> Tensor | None:
        """The residual for the series of calls `key`. It starts afresh when `layout` or the gradients' form changes.

        With `tells`, the group's other ranks may not see this one's overflow, and so are told of it after the step.
        """
        if not self.error_feedback or gradients.is_sparse or gradients.numel() == 0 or _uses_vendor(group, gradients):
            return None
        if key in self._step:
            self._end_step(gradients.device)
        self._step[key] = group if tells else None
        form = layout, gradients.dtype, gradients.numel()
        if key not in self._residuals or self._residuals[key][0] != form:
            # These zeros take no memory until they are written, which they never are where compression is skipped.
            zeros = mmap.mmap(-1, gradients.nbytes, access=mmap.ACCESS_COPY)
            self._residuals[key] = form, torch.frombuffer(zeros, dtype=gradients.dtype)
        return self._residuals[key][1]


def compression_hook(
    state: CompressionState,
    bucket: dist.GradBucket,  # type: ignore[name-defined]
) -> torch.futures.Future[Tensor]:
    """A communication hook for DDP, which averages the gradients with compression."""
    gradients, group = bucket.buffer(), state.process_group
    # DDP makes new buckets after its first step, and a residual must not go to another parameter.
    layout = [id(parameter) for parameter in bucket.parameters()]
    residual = state._residual(bucket.index(), gradients, group, layout=layout, tells=False)
    work: Any = all_reduce(gradients, dist.ReduceOp.AVG, group, True, compress=state.compress, residual=residual)

    def finish(done: torch.futures.Future[list[Tensor]]) -> Tensor:
        [averaged] = done.value()
        if residual is not None:
            state._note(averaged)
        return averaged

    future: torch.futures.Future[Tensor] = work.get_future().then(finish)
    return future


class _Reduction:
    """One kind of reduction of one FSDP2 module, with a residual of its own."""

    def __init__(self, state: CompressionState) -> None:
        self._state = state

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def _compression(self, gradients: Tensor, group: dist.ProcessGroup) -> dict[str, Any]:
        residual = self._state._residual(self, gradients, group, tells=True)
        if residual is not None:
            self._state._note(gradients)
        return {"compress": self._state.compress, "residual": residual}


class _ReduceScatter(_Reduction):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> dist.Work | None:
        compression = self._compression(input_tensor, group)
        return reduce_scatter_tensor(output_tensor, input_tensor, op, group, async_op, **compression)


class _AllReduce(_Reduction):
    def __call__(self, tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False) -> dist.Work | None:
        return all_reduce(tensor, op, group, async_op, **self._compression(tensor, group))


def compress_gradients(
    model: torch.nn.Module, compress: Compression = "int8", *, error_feedback: bool = True
) -> CompressionState:
    """Compresses the gradients of every module in `model` that `fully_shard` has been applied to. It needs torch 2.9."""
    state = CompressionState(compress, error_feedback=error_feedback)
    sharded: list[Any] = [module for module in model.modules() if hasattr(module, "set_custom_reduce_scatter")]
    if not sharded:
        raise InvalidArgument("the model has no sharded module; expected fully_shard first, on torch 2.9 or later")
    for module in sharded:
        module.set_custom_reduce_scatter(_ReduceScatter(state))
        if hasattr(module, "set_custom_all_reduce"):
            # Torch refuses this for a module that has no replicas.
            with suppress(ValueError):
                module.set_custom_all_reduce(_AllReduce(state))
    return state
