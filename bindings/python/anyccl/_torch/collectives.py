"""A function for each of torch's collectives, which fills in its `Plan`. A `ValueError` means a wrong argument."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._errors import Mismatch
from .plan import Plan, Reduction
from .tensors import copy_into, counts_of, readable, to_dlpack

_NO_LAYOUT = (None, None)

Compression: TypeAlias = tuple[str | None, Tensor | None]
"""The name of a compression, and the residual for its error feedback."""


def _coalesced(tensors: Sequence[Tensor]) -> tuple[tuple[list[int], None], tuple[None, None]]:
    """The layouts of a call whose input is these tensors, packed. The ranks then compare the lengths too."""
    return (counts_of(tensors), None), _NO_LAYOUT


def compressed(plan: Plan, compression: Compression, make_plan: Callable[..., None], *arguments: Any) -> None:
    """Lets `make_plan`, which is another of these functions, fill in the plan with a call that may be compressed."""
    name, residual = compression
    plan.compression = name, None if residual is None else to_dlpack(residual)
    make_plan(plan, *arguments)


def barrier(plan: Plan) -> None:
    plan.call("barrier", None, None)


def broadcast(plan: Plan, tensor: Tensor, root: int) -> None:
    if root == plan.rank:
        plan.call("broadcast", None, plan.input(tensor), None, root)
    else:
        plan.call("broadcast", None, plan.output(tensor), None, root)


def all_reduce(plan: Plan, tensor: Tensor, op: Reduction) -> None:
    if tensor.is_sparse:
        if op.name not in ("sum", "avg") or op.factor is not None:
            raise ValueError("this op cannot reduce a sparse tensor; expected SUM or AVG")
        plan.after.append(partial(_all_reduce_sparse, plan.new_plan(), tensor, op.name))
        plan.has_more_calls = True
    else:
        values = plan.output(tensor, plan.operand(plan.input(tensor), op, may_change=True))
        plan.call("all_reduce", values, values, op.name)


def _all_reduce_sparse(plan: Plan, tensor: Tensor, op: str) -> None:
    """Runs when the queue reaches the collective, since each call's lengths depend on the values and on the call before."""
    own = tensor.detach().coalesce()
    indices, values = readable(own.indices().T), readable(own.values())
    form = f"{own.sparse_dim()} sparse dimensions of {list(own.shape)} and the op {op}"
    headers, first = indices.new_empty(plan.size, 2), plan.new_plan()
    first.call("all_gather", indices.new_tensor([len(values), zlib.crc32(form.encode())]), headers)
    first.run()
    entries, forms = headers.T.tolist()
    for rank, theirs in enumerate(forms):
        if theirs != forms[plan.rank]:
            plan.queue.handle.abort()
            raise Mismatch(f"sparse all_reduce: rank {plan.rank} has {form}, but rank {rank} has not", rank, rank)

    def from_all(part: Tensor) -> Tensor:
        whole = part.new_empty(sum(entries), *part.shape[1:])
        counts = [count * part.shape[1:].numel() for count in entries]
        plan.call("all_gather_v", part, whole, None, 0, (_NO_LAYOUT, (counts, None)))
        return whole

    all_indices, all_values = from_all(indices), from_all(values)
    plan.run()
    total = torch.sparse_coo_tensor(all_indices.T, all_values, own.shape, check_invariants=False).coalesce()
    copy_into(tensor, total / plan.size if op == "avg" else total)


def all_reduce_coalesced(plan: Plan, tensors: Sequence[Tensor], op: Reduction) -> None:
    is_alike = all(tensor.dtype == tensors[0].dtype and not tensor.is_sparse for tensor in tensors)
    if len(tensors) > 1 and is_alike and not plan.uses_vendor:
        flat = plan.outputs(tensors, plan.operand(plan.inputs(tensors), op, may_change=True))
        return plan.call("all_reduce", flat, flat, op.name, 0, _coalesced(tensors))
    for tensor in tensors:
        all_reduce(plan, tensor, op)


def reduce(plan: Plan, tensor: Tensor, op: Reduction, root: int) -> None:
    values = plan.operand(plan.input(tensor), op, may_change=root == plan.rank)
    plan.call("reduce", values, plan.output(tensor, values) if root == plan.rank else values, op.name, root)


def all_gather(plan: Plan, outputs: Sequence[Tensor], input: Tensor) -> None:
    counts = plan.counts_for_ranks(outputs)
    if len(set(counts)) == 1:
        plan.call("all_gather", plan.input(input), plan.outputs(outputs))
    else:
        plan.call("all_gather_v", plan.input(input), plan.outputs(outputs), None, 0, (_NO_LAYOUT, (counts, None)))


def all_gather_coalesced(plan: Plan, output_lists: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
    counts = counts_of(inputs)
    if len(output_lists) != plan.size or any(counts_of(outputs) != counts for outputs in output_lists):
        raise ValueError(f"the outputs do not fit; expected a list for each rank, with tensors of {counts} elements")
    packed, results = plan.inputs(inputs), plan.outputs([each for outputs in output_lists for each in outputs])
    plan.call("all_gather", packed, results, None, 0, _coalesced(inputs))


def all_gather_singles(plan: Plan, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    for output, input in zip(outputs, inputs, strict=True):
        plan.call_into("all_gather", input, output)


def gather(plan: Plan, outputs: Sequence[Tensor], input: Tensor, root: int) -> None:
    if root != plan.rank:
        return plan.call("gather", plan.input(input), None, None, root)
    plan.counts_for_ranks(outputs, each=input.numel())
    plan.call("gather", plan.input(input), plan.outputs(outputs), None, root)


def gather_single(plan: Plan, input: Tensor, output: Tensor, root: int) -> None:
    if root != plan.rank:
        return plan.call("gather", plan.input(input), None, None, root)
    plan.call_into("gather", input, output, None, root)


def scatter(plan: Plan, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    if root != plan.rank:
        return plan.call_into("scatter", None, output, None, root)
    plan.counts_for_ranks(inputs, each=output.numel())
    plan.call_into("scatter", plan.inputs(inputs), output, None, root)


def reduce_scatter(plan: Plan, output: Tensor, inputs: Sequence[Tensor], op: Reduction) -> None:
    counts = plan.counts_for_ranks(inputs)
    flat = plan.operand(plan.inputs(inputs), op, may_change=True)
    if len(set(counts)) == 1:
        plan.call_into("reduce_scatter", flat, output, op.name)
    else:
        plan.call_into("reduce_scatter_v", flat, output, op.name, 0, ((counts, None), _NO_LAYOUT))


def reduce_scatter_singles(plan: Plan, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: Reduction) -> None:
    for output, input in zip(outputs, inputs, strict=True):
        plan.call_into("reduce_scatter", plan.operand(plan.input(input), op, may_change=False), output, op.name)


def all_to_all(plan: Plan, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    layouts = (plan.counts_for_ranks(inputs), None), (plan.counts_for_ranks(outputs), None)
    plan.call("all_to_all_v", plan.inputs(inputs), plan.outputs(outputs), None, 0, layouts)


def all_to_all_single(
    plan: Plan, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
) -> None:
    size = plan.size

    def layout(tensor: Tensor, rows: Sequence[int]) -> tuple[list[int], None]:
        if tensor.dim() == 0 or (not rows and len(tensor) % size != 0):
            raise ValueError(f"a tensor has the shape {list(tensor.shape)}; expected rows that {size} ranks can share")
        return [count * tensor.shape[1:].numel() for count in rows or [len(tensor) // size] * size], None

    # This always uses all_to_all_v, since a rank that gives no splits cannot know whether the others do.
    plan.call_into("all_to_all_v", input, output, None, 0, (layout(input, input_rows), layout(output, output_rows)))
