"""Each of torch's collectives as blocking calls of the library. A `ValueError` means that nothing was sent."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import Mismatch
from .._native import Handle
from .tensors import counts_of, packed, readable, room_for, store, to_dlpack, unpack, writable

_NO_LAYOUT = (None, None)


class Link:
    """A communicator, with the stream and the timeout for one collective."""

    __slots__ = ("handle", "stream", "timeout")

    def __init__(self, handle: Handle, stream: int | None, timeout: float) -> None:
        self.handle, self.stream, self.timeout = handle, stream, timeout

    def run(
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
        self.handle.run(operation, source, target, op, root, layouts, self.stream, self.timeout)

    def run_into(self, operation: str, input: Tensor | None, output: Tensor, *more: Any) -> None:
        source, result = None if input is None else readable(input), writable(output)
        if source is not None and self._clash(operation, source, result):
            source = source.detach().clone()
        self.run(operation, source, result, *more)
        store(output, result)

    def _clash(self, operation: str, input: Tensor, output: Tensor) -> bool:
        """Whether the two overlap in another way than the library's own for working in place."""
        part, whole = (input, output) if input.nbytes <= output.nbytes else (output, input)
        offset = part.data_ptr() - whole.data_ptr()
        is_in_place = operation != "all_to_all_v" and offset == self.handle.rank * part.nbytes
        return -part.nbytes < offset < whole.nbytes and not is_in_place

    def counts_for_ranks(self, tensors: Sequence[Tensor], each: int | None = None) -> list[int]:
        counts = counts_of(tensors)
        if len(counts) != self.handle.size:
            raise ValueError(f"a list has {len(counts)} tensors; expected {self.handle.size}, one for each rank")
        if each is not None and set(counts) != {each}:
            raise ValueError(f"a list has tensors of {counts} elements; expected {each} in each")
        return counts


def barrier(link: Link) -> None:
    link.run("barrier", None, None)


def broadcast(link: Link, tensor: Tensor, root: int) -> None:
    if root == link.handle.rank:
        link.run("broadcast", None, readable(tensor), None, root)
    else:
        link.run_into("broadcast", None, tensor, None, root)


def all_reduce(link: Link, tensor: Tensor, op: str) -> None:
    if tensor.is_sparse:
        return _all_reduce_sparse(link, tensor, op)
    values = readable(tensor)
    link.run("all_reduce", values, values, op)
    if values is not tensor:
        store(tensor, values)


def _all_reduce_sparse(link: Link, tensor: Tensor, op: str) -> None:
    if op not in ("sum", "avg"):
        raise ValueError(f"{op} cannot reduce a sparse tensor; expected sum or avg")
    own, size = tensor.detach().coalesce(), link.handle.size
    indices, values = readable(own.indices().T), readable(own.values())
    form = f"{own.sparse_dim()} sparse dimensions of {list(own.shape)}"
    headers = indices.new_empty(size, 2)
    link.run("all_gather", indices.new_tensor([len(values), zlib.crc32(form.encode())]), headers)
    entries, forms = headers.T.tolist()
    for rank, theirs in enumerate(forms):
        if theirs != forms[link.handle.rank]:
            link.handle.abort()
            raise Mismatch(
                f"sparse all_reduce: rank {link.handle.rank} has {form}, but rank {rank} has not", rank, rank
            )

    def from_all(part: Tensor) -> Tensor:
        whole = part.new_empty(sum(entries), *part.shape[1:])
        counts = [count * part.shape[1:].numel() for count in entries]
        link.run("all_gather_v", part, whole, None, 0, (_NO_LAYOUT, (counts, None)))
        return whole

    total = torch.sparse_coo_tensor(from_all(indices).T, from_all(values), own.shape, check_invariants=False).coalesce()
    store(tensor, total / size if op == "avg" else total)


def all_reduce_coalesced(link: Link, tensors: Sequence[Tensor], op: str) -> None:
    if len(tensors) > 1 and all(tensor.dtype == tensors[0].dtype and not tensor.is_sparse for tensor in tensors):
        flat = packed(tensors)
        link.run("all_reduce", flat, flat, op)
        return unpack(tensors, flat)
    for tensor in tensors:
        all_reduce(link, tensor, op)


def reduce(link: Link, tensor: Tensor, op: str, root: int) -> None:
    values = readable(tensor)
    link.run("reduce", values, values, op, root)
    if root == link.handle.rank:
        store(tensor, values)


def all_gather(link: Link, outputs: Sequence[Tensor], input: Tensor) -> None:
    counts, flat = link.counts_for_ranks(outputs), room_for(outputs)
    if len(set(counts)) == 1:
        link.run("all_gather", readable(input), flat)
    else:
        link.run("all_gather_v", readable(input), flat, None, 0, (_NO_LAYOUT, (counts, None)))
    unpack(outputs, flat)


def all_gather_coalesced(link: Link, output_lists: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
    counts = counts_of(inputs)
    if len(output_lists) != link.handle.size or any(counts_of(outputs) != counts for outputs in output_lists):
        raise ValueError(f"the outputs do not fit; expected a list for each rank, with tensors of {counts} elements")
    outputs = [output for outputs in output_lists for output in outputs]
    flat = room_for(outputs)
    link.run("all_gather", packed(inputs), flat)
    unpack(outputs, flat)


def all_gather_singles(link: Link, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    for output, input in list(zip(outputs, inputs, strict=True)):
        link.run_into("all_gather", input, output)


def gather(link: Link, outputs: Sequence[Tensor], input: Tensor, root: int) -> None:
    if root != link.handle.rank:
        return link.run("gather", readable(input), None, None, root)
    link.counts_for_ranks(outputs, each=input.numel())
    flat = room_for(outputs)
    link.run("gather", readable(input), flat, None, root)
    unpack(outputs, flat)


def gather_single(link: Link, input: Tensor, output: Tensor, root: int) -> None:
    if root != link.handle.rank:
        return link.run("gather", readable(input), None, None, root)
    link.run_into("gather", input, output, None, root)


def scatter(link: Link, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    if root != link.handle.rank:
        return link.run_into("scatter", None, output, None, root)
    link.counts_for_ranks(inputs, each=output.numel())
    link.run_into("scatter", packed(inputs), output, None, root)


def reduce_scatter(link: Link, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
    counts = link.counts_for_ranks(inputs)
    if len(set(counts)) == 1:
        link.run_into("reduce_scatter", packed(inputs), output, op)
    else:
        link.run_into("reduce_scatter_v", packed(inputs), output, op, 0, ((counts, None), _NO_LAYOUT))


def reduce_scatter_singles(link: Link, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: str) -> None:
    for output, input in list(zip(outputs, inputs, strict=True)):
        link.run_into("reduce_scatter", input, output, op)


def all_to_all(link: Link, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    layouts, flat = ((link.counts_for_ranks(inputs), None), (link.counts_for_ranks(outputs), None)), room_for(outputs)
    link.run("all_to_all_v", packed(inputs), flat, None, 0, layouts)
    unpack(outputs, flat)


def all_to_all_single(
    link: Link, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
) -> None:
    size = link.handle.size

    def layout(tensor: Tensor, rows: Sequence[int]) -> tuple[list[int], None]:
        if tensor.dim() == 0 or (not rows and len(tensor) % size != 0):
            raise ValueError(f"a tensor has the shape {list(tensor.shape)}; expected rows that {size} ranks can share")
        return [count * tensor.shape[1:].numel() for count in rows or [len(tensor) // size] * size], None

    # Always this form, since a rank that gives no splits cannot know whether the others do.
    link.run_into("all_to_all_v", input, output, None, 0, (layout(input, input_rows), layout(output, output_rows)))
