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
from .tensors import counts_of, is_direct, pack, plain, room_for, scale, store, to_dlpack, unpack

Step = Callable[[], None]


class Reduction(NamedTuple):
    name: str
    factor: float | Tensor | None = None
    """What each rank first multiplies its input by."""


def _run_all(steps: list[Step]) -> None:
    for step in steps:
        step()


class Plan:
    __slots__ = ("after", "before", "calls", "factor", "is_continued", "link", "queue", "rank", "size", "timeout")

    def __init__(self, queue: CallQueue, link: DeviceLink | None, timeout: float | None) -> None:
        """`link` is `None` on the host."""
        self.queue, self.link, self.timeout = queue, link, timeout
        self.rank, self.size = queue.handle.rank, queue.handle.size
        self.before: list[Step] = []
        self.calls: list[Any] = []
        self.after: list[Step] = []
        # Whether a step in `after` makes further calls, which no other collective may come before.
        self.is_continued = False
        # For the next call, if the library is to apply it.
        self.factor: Tensor | None = None

    @property
    def is_vendors(self) -> bool:
        """Whether NCCL or RCCL carries it out, and so makes all its calls in one launch."""
        return self.link is not None and self.link.is_vendors

    def input(self, tensor: Tensor, *, is_copied: bool = False) -> Tensor:
        """The tensor, or one that will have its values in order."""
        tensor = plain(tensor)
        if is_direct(tensor) and not is_copied:
            return tensor
        copy = tensor.new_empty(tensor.shape)
        self.before.append(partial(store, copy, tensor))
        return copy

    def output(self, tensor: Tensor, room: Tensor | None = None) -> Tensor:
        """The tensor, or room for a result that will be copied to it."""
        tensor = plain(tensor)
        if room is None:
            room = tensor if is_direct(tensor) else tensor.new_empty(tensor.shape)
        if room is not tensor:
            self.after.append(partial(store, tensor, room))
        return room

    def inputs(self, tensors: Sequence[Tensor]) -> Tensor:
        """One tensor that will have all their values."""
        tensors = [plain(tensor) for tensor in tensors]
        flat = room_for(tensors)
        self.before.append(partial(pack, flat, tensors))
        return flat

    def outputs(self, tensors: Sequence[Tensor], room: Tensor | None = None) -> Tensor:
        """Room for one result that will be shared out among them."""
        tensors = [plain(tensor) for tensor in tensors]
        room = room_for(tensors) if room is None else room
        self.after.append(partial(unpack, tensors, room))
        return room

    def operand(self, values: Tensor, op: Reduction, *, may_change: bool) -> Tensor:
        """`values`, from `input` or `inputs`, once the reduction's factor has been applied or left to the call."""
        if op.factor is None:
            return values
        if not (values.is_floating_point() or values.is_complex()) or values.element_size() == 1:
            raise ValueError(f"PREMUL_SUM cannot reduce {values.dtype}; expected floats of 16 bits or more")
        if self.is_vendors and not values.is_complex():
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
        self.calls.append((operation, source, target, op, root, layouts, factor))

    def call_into(self, operation: str, input: Tensor | None, output: Tensor, *more: Any) -> None:
        """As `call`, for any tensors."""
        source, result = None if input is None else self.input(input), self.output(output)
        if source is not None and self._clash(operation, source, result):
            source = self.input(source, is_copied=True)
        self.call(operation, source, result, *more)

    def _clash(self, operation: str, input: Tensor, output: Tensor) -> bool:
        """Whether the two overlap in another way than the library's own for working in place."""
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

    def another(self) -> "Plan":
        return Plan(self.queue, self.link, self.timeout)

    def extend(self, other: "Plan") -> None:
        self.before += other.before
        self.calls += other.calls
        self.after += other.after

    def run(self) -> None:
        """On this thread and the current stream, after the collectives that are queued."""
        if self.before:
            self.queue.run([], None, None)
            try:
                _run_all(self.before)
            except Exception as cause:
                # Otherwise the other ranks would take this rank's next call for this one.
                self.queue.refuse(self.calls[0][0], str(cause))
                raise
        stream = None if self.link is None else torch.cuda.current_stream(self.link.device).cuda_stream
        self.queue.run(self.calls, stream, self.timeout)
        _run_all(self.after)

    def submit(self) -> Queued:
        before, after = (partial(_run_all, steps) if steps else None for steps in (self.before, self.after))
        return self.queue.submit(before, self.calls, after, self.timeout)
