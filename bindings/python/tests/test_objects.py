"""Objects, plain numbers, messages of unknown length, and arrays in Fortran order."""

import json
import math
import threading

import anyccl
import numpy as np
import pytest
from support import on_threads


def test_objects():
    def body(comm):
        def of(rank):
            return {"rank": rank, "data": bytes(100_000 * rank)}

        everyones, own = [of(rank) for rank in range(3)], of(comm.rank)
        assert comm.broadcast_object(own, root=2) == of(2) and comm.broadcast_object(root=0) is None
        assert comm.all_gather_object(own) == everyones
        assert comm.gather_object(own, root=1) == (everyones if comm.rank == 1 else None)
        if comm.rank == 0:
            got = [comm.recv_object(None, tag=3) for _ in range(4)]
            assert sorted(got, key=lambda each: each[1]) == [(of(1), 1), (None, 1), (of(2), 2), (None, 2)]
        else:
            comm.send_object(own, 0, tag=3)
            comm.send_object(None, 0, tag=3)

    on_threads(3, body)


def test_an_object_that_cannot_be_pickled_fails_the_call_on_all_ranks():
    def body(comm):
        own = threading.Lock() if comm.rank == 1 else 0
        for call in comm.all_gather_object, lambda it: comm.gather_object(it, root=0), lambda it: comm.broadcast_object(it, root=1):
            with pytest.raises(anyccl.InvalidArgument, match="object of rank 1 cannot be pickled") as raised:
                call(own)
            assert isinstance(raised.value.__cause__, TypeError) == (comm.rank == 1)
        assert comm.all_reduce_number(1) == 3

    on_threads(3, body)


def test_an_array_is_not_taken_for_an_object():
    sender, receiver = anyccl.connect_local(2)
    sender.send(np.ones(29, np.uint8), 1)
    with pytest.raises(anyccl.Mismatch, match="a call on arrays; expected send_object"):
        receiver.recv_object(0)


@pytest.mark.parametrize("other", [lambda comm: comm.all_reduce_number(5), lambda comm: comm.all_gather(np.ones(1, int), np.ones(2, int))])
def test_another_collective_is_not_taken_for_one_on_objects(other):
    def body(comm):
        with pytest.raises(anyccl.Mismatch):
            other(comm) if comm.rank else comm.all_gather_object(7)

    on_threads(2, body)


@pytest.mark.parametrize(
    ("op", "values", "expected"),
    [
        ("sum", [0, 0.5, np.float32(1)], 1.5),
        ("sum", [2**63, 2**63, 1], 2**64 + 1),
        ("avg", [1, 2, 4], 7 / 3),
        ("prod", [1j, 1j, 2], -2),
        ("min", [3, -1, 2], -1),
        ("max", [1, math.nan, 2], math.nan),
        ("bit_and", [True, np.True_, np.array(False)], False),
    ],
)
def test_numbers(op, values, expected):
    np.testing.assert_equal(on_threads(3, lambda comm: comm.all_reduce_number(values[comm.rank], op=op)), [expected] * 3)


def test_wrong_numbers_fail_on_all_ranks():
    def body(comm):
        with pytest.raises(anyccl.InvalidArgument, match="rank 1 has a str"):
            comm.all_reduce_number([1, "2"][comm.rank])
        with pytest.raises(anyccl.InvalidArgument, match="expected one of sum"):
            comm.all_reduce_number(1, op="mean")
        with pytest.raises(anyccl.Mismatch):
            comm.all_reduce_number(1, op=["sum", "max"][comm.rank])

    on_threads(2, body)


@pytest.mark.parametrize("has_requests", [False, True])
def test_a_message_of_unknown_length(has_requests):
    def body(comm):
        if has_requests:
            comm.ibarrier().wait()
        if comm.rank == 0:
            return comm.send(np.full(3, 1j), 1)
        room = np.zeros(5, complex)
        assert comm.recv_up_to(room, None) == (0, 3) and list(room) == [1j, 1j, 1j, 0, 0]

    on_threads(2, body)


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: array.__dlpack__()], ids=["buffer", "dlpack"])
@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.complex128])
def test_fortran_order_meets_either_order(wrap, dtype):
    def body(comm):
        whole = np.arange(30).reshape(2, 1, 3, 5).astype(dtype)

        def own(values):
            return np.array(values, order="FFC"[comm.rank])

        total, copy, got = own(whole), own(whole * (comm.rank == 1)), own(0 * whole)
        comm.all_reduce(wrap(total))
        comm.ibroadcast(wrap(copy), root=1).wait()
        incoming = comm.irecv(wrap(got), (comm.rank + 1) % 3)
        comm.send(wrap(own(whole)), (comm.rank - 1) % 3)
        incoming.wait()
        for result, expected in (total, 3 * whole), (copy, whole), (got, whole):
            np.testing.assert_array_equal(result, expected)
        with pytest.raises(anyccl.InvalidArgument, match="Fortran order, which this call cannot take"):
            comm.all_to_all(wrap(np.asfortranarray(whole)))

    on_threads(3, body)


def test_write_trace(tmp_path):
    [path, _] = on_threads(2, lambda comm: (comm.barrier(), comm.write_trace())[1], trace_dir=tmp_path)
    assert path.parent == tmp_path and json.loads(path.read_text())["calls"][0]["operation"] == "barrier"
