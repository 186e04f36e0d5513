"""One of torch's collectives as copies, calls of the library, and more copies.

Making a plan checks the arguments and reads no values. So mistakes are found where the call is made, and an asynchronous
call still sees the results of those before it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import CallQueue, Queued
from .device import DeviceLink
from .tensors import copy_into, counts_of, flat_buffer_for, is_direct, pack, scale, to_dlpack, unpack, unwrap

Step = Callable[[], None]


class Reduction(NamedTuple):
    name: str
    factor: float | Tensor | None = None
    """What each rank first multiplies its input by."""


def _run_all(steps: list[Step]) -> None:
    for step in steps:
        step()


class Plan:
    """The steps of one collective: the copies in `before`, the library's `calls`, and the copies in `after`."""

    __slots__ = (
        "after",
        "before",
        "calls",
        "compression",
        "factor",
        "has_more_calls",
        "link",
        "queue",
        "rank",
        "size",
        "timeout",
    )

    def __init__(self, queue: CallQueue, link: DeviceLink | None, timeout: float | None) -> None:
        """`link` is `None` on the host."""
        self.queue, self.link, self.timeout = queue, link, timeout
        self.rank, self.size = queue.handle.rank, queue.handle.size
        self.before: list[Step] = []
        self.calls: list[Any] = []
        self.after: list[Step] = []
        # Whether a step in `after` makes further calls, which no other collective may come before.
        self.has_more_calls = False
        # The PREMUL_SUM factor of the next call, if the library is to apply it.
        self.factor: Tensor | None = None
        # The name of the compression that the calls allow, and the DLPack capsule of their residual.
        self.compression: tuple[str | None, object] = None, None

    @property
    def uses_vendor(self) -> bool:
        """Whether NCCL or RCCL runs the plan, and so makes all its calls in one launch."""
        return self.link is not None and self.link.uses_vendor

    def input(self, tensor: Tensor, *, is_copied: bool = False) -> Tensor:
        """Returns the tensor if the library can read it directly, or else a buffer that it will be copied to."""
        tensor = unwrap(tensor)
        if is_direct(tensor) and not is_copied:
            return tensor
        copy = tensor.new_empty(tensor.shape)
        self.before.append(partial(copy_into, copy, tensor))
        return copy

    def output(self, tensor: Tensor, buffer: Tensor | None = None) -> Tensor:
        """Returns where the library is to write the result: the tensor, or a buffer that will be copied to it."""
        tensor = unwrap(tensor)
        if buffer is None:
            buffer = tensor if is_direct(tensor) else tensor.new_empty(tensor.shape)
        if buffer is not tensor:
            self.after.append(partial(copy_into, tensor, buffer))
        return buffer

    def inputs(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns a flat buffer that the tensors will be packed into."""
        tensors = [unwrap(tensor) for tensor in tensors]
        flat = flat_buffer_for(tensors)
        self.before.append(partial(pack, flat, tensors))
        return flat

    def outputs(self, tensors: Sequence[Tensor], buffer: Tensor | None = None) -> Tensor:
        """Returns a flat buffer for the result, which will be unpacked into the tensors."""
        tensors = [unwrap(tensor) for tensor in tensors]
        buffer = flat_buffer_for(tensors) if buffer is None else buffer
        self.after.append(partial(unpack, tensors, buffer))
        return buffer

    def operand(self, values: Tensor, op: Reduction, *, may_change: bool) -> Tensor:
        """Returns `values`, from `input` or `inputs`, after arranging for a step or the call to apply the op's factor."""
        if op.factor is None:
            return values
        if not (values.is_floating_point() or values.is_complex()) or values.element_size() == 1:
            raise ValueError(f"PREMUL_SUM cannot reduce {values.dtype}; expected floats of 16 bits or more")
        if self.uses_vendor and not values.is_complex():
            self.factor = torch.as_tensor(op.factor, dtype=values.dtype, device=getattr(op.factor, "device", "cpu"))
            return values
        scaled = values if may_change else values.new_empty(values.shape)
        self.before.append(partial(scale, scaled, values, op.factor))
        return scaled

    def call(
        self,
        operation: str,
        input: Tensor | None,
        output: Tensor | None,
        op: str | None = None,
        root: int = 0,
        layouts: Any = None,
    ) -> None:
        source = None if input is None else to_dlpack(input)
        target = source if output is input else None if output is None else to_dlpack(output)
        factor, self.factor = None if self.factor is None else to_dlpack(self.factor), None
        self.calls.append((operation, source, target, op, root, layouts, factor, self.compression))

    def call_into(self, operation: str, input: Tensor | None, output: Tensor, *more: Any) -> None:
        """Like `call`, but adds the copies that are needed for tensors which are not direct, or which overlap."""
        source, result = None if input is None else self.input(input), self.output(output)
        if source is not None and self._has_bad_overlap(operation, source, result):
            source = self.input(source, is_copied=True)
        self.call(operation, source, result, *more)

    def _has_bad_overlap(self, operation: str, input: Tensor, output: Tensor) -> bool:
        """Whether the tensors overlap, other than in the layout that the library accepts for an in-place call."""
        part, whole = (input, output) if input.nbytes <= output.nbytes else (output, input)
        offset = part.data_ptr() - whole.data_ptr()
        is_in_place = operation != "all_to_all_v" and offset == self.rank * part.nbytes
        return -part.nbytes < offset < whole.nbytes and not is_in_place

    def counts_for_ranks(self, tensors: Sequence[Tensor], each: int | None = None) -> list[int]:
        counts = counts_of(tensors)
        if len(counts) != self.size:
            raise ValueError(f"a list has {len(counts)} tensors; expected {self.size}, one for each rank")
        if each is not None and set(counts) != {each}:
            raise ValueError(f"a list has tensors of {counts} elements; expected {each} in each")
        return counts

    def new_plan(self) -> "Plan":
        return Plan(self.queue, self.link, self.timeout)

    def extend(self, other: "Plan") -> None:
        self.before += other.before
        self.calls += other.calls
        self.after += other.after

    def run(self) -> None:
        """Runs the plan on this thread and the current stream, after the collectives that are queued."""
        if self.before:
            self.queue.run([], None, None)
            try:
                _run_all(self.before)
            except Exception as cause:
                # Refusing uses up the sequence number, so that the other ranks do not match this call with our next one.
                self.queue.refuse(self.calls[0][0], str(cause))
                raise
        stream = None if self.link is None else torch.cuda.current_stream(self.link.device).cuda_stream
        self.queue.run(self.calls, stream, self.timeout)
        _run_all(self.after)

    def submit(self) -> Queued:
        before, after = (partial(_run_all, steps) if steps else None for steps in (self.before, self.after))
        return self.queue.submit(before, self.calls, after, self.timeout)
