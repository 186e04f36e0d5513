"""The operations, and the objects that they take."""

import array
import ctypes
import typing

import anyccl
import ml_dtypes
import numpy as np
import pytest
from gpu import DeviceArray, Gpu, library_of
from support import in_processes, on_threads


class OnlyDlpack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


def unwrapped(values):
    return values


both_protocols = pytest.mark.parametrize("wrap", [unwrapped, OnlyDlpack])


@pytest.fixture
def single_rank():
    with anyccl.connect() as comm:
        yield comm


@both_protocols
@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize("unit", [np.int32(1), np.complex64(1 + 2j)])
def test_every_operation(backend, wrap, unit):
    def body(comm):
        r, counts = comm.rank, [2, 0, 1]
        assert (comm.size, comm.backend, *map(comm.former_rank, (-1, 2, 3))) == (3, backend, None, 2, None)

        def of(values):
            return wrap(np.array(values, unit.dtype) * unit)

        def gives(expected, call):
            output = np.zeros(len(expected or []), unit.dtype)
            call(None if expected is None else wrap(output))
            assert output.tolist() == [value * unit for value in expected or []]

        own, each, mine = of([r + 1]), of([10 * r, 10 * r + 1, 10 * r + 2]), [[0, 1], [], [2]][r]
        gives([6], lambda out: comm.all_reduce(own, out))
        gives([2] if r == 1 else None, lambda out: comm.reduce(own, out, root=1, op="avg"))
        gives([[1, 3, 6][r]], lambda out: comm.scan(own, out))
        gives([[0, 1, 3][r]], lambda out: comm.exclusive_scan(own, out))
        gives([30 + 3 * r], lambda out: comm.reduce_scatter(each, out))
        gives([30 + 3 * index for index in mine], lambda out: comm.reduce_scatter_v(each, out, counts))
        gives([1, 2, 3], lambda out: comm.all_gather(own, out))
        gives([2, 0, 0, 1], lambda out: comm.all_gather_v(of(mine), out, counts, offsets=[2, 0, 0]))
        gives([1, 2, 3] if r == 2 else None, lambda out: comm.gather(own, out, root=2))
        gives(None if r else [0, 1, 2], lambda out: comm.gather_v(of(mine), out, None if r else counts, root=0))
        gives([20 + r], lambda out: comm.scatter(each if r == 2 else None, out, root=2))
        gives(mine, lambda out: comm.scatter_v(None if r else each, out, None if r else np.array(counts), root=0))
        gives([r, 10 + r, 20 + r], lambda out: comm.all_to_all(each, out))
        from_each = [10 * peer + index for peer in range(3) for index in mine]
        gives(from_each, lambda out: comm.all_to_all_v(each, out, counts, [len(mine)] * 3))
        ring = anyccl.Transfer.send(own, (r + 1) % 3, tag=4)
        gives([(r + 2) % 3 + 1], lambda out: comm.batch([ring, anyccl.Transfer.recv(out, (r + 2) % 3, tag=4)]))
        comm.broadcast(own, root=2)
        gives([9], lambda out: comm.all_reduce(own, out))
        if r == 2:
            comm.send(own, 1, tag=8)
        if r == 1:
            assert comm.recv(of([0]), None, tag=8) == 2
        comm.barrier()
        comm.synchronize()

    on_threads(3, body, backend=backend)


def choices_in_the_refusal_of(call):
    with pytest.raises(anyccl.InvalidArgument, match="expected one of ") as raised:
        call()
    return str(raised.value).split("expected one of ")[1].split(", ")


def test_every_operation_and_reduction_of_the_library_is_offered(single_rank):
    operations = choices_in_the_refusal_of(lambda: single_rank._handle.run("", None, None, None, 0, None, None, None))
    assert "all_reduce" in operations and [name for name in operations if not hasattr(single_rank, name)] == []
    reductions = choices_in_the_refusal_of(lambda: single_rank.all_reduce(np.ones(1), op=""))
    assert reductions == list(typing.get_args(anyccl.ReduceOp))


def test_in_place():
    def body(comm):
        values = np.full((2, 3), comm.rank + 1.0)
        comm.all_reduce(values, op="prod")
        comm.reduce(values, root=0)
        assert (values == [4, 2][comm.rank]).all()
        comm.all_gather(values[comm.rank], values)
        assert values.tolist() == [[4] * 3, [2] * 3]
        comm.all_to_all(values)
        assert (values == [4, 2][comm.rank]).all()

    on_threads(2, body)


@both_protocols
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "q", "f2", "f4", "f8", "?"])
def test_reductions_match_numpy(dtype, wrap):
    ops = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
    if "f" not in dtype:
        ops |= {"bit_and": np.bitwise_and, "bit_or": np.bitwise_or, "bit_xor": np.bitwise_xor}
    inputs = np.array([[0, 0, 5, -3, 6], [0, 7, 0, 2, 3]]).astype(dtype)

    def body(comm):
        for op, reference in ops.items():
            values = inputs[comm.rank].copy()
            comm.all_reduce(wrap(values), op=op)
            assert values.tobytes() == reference(*inputs).tobytes(), op

    on_threads(2, body)


@both_protocols
@pytest.mark.parametrize("dtype", ["i1", "u8", "f2", "f4", "f8", "?"])
def test_scans_in_place_match_numpy(dtype, wrap):
    ops = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
    if "f" not in dtype:
        ops |= {"bit_and": np.bitwise_and, "bit_or": np.bitwise_or, "bit_xor": np.bitwise_xor}
    inputs = np.array([[0, 0, 5, -3, 6], [0, 7, 0, 2, 3], [1, 0, 4, 2, 1]]).astype(dtype)

    def body(comm):
        results = {op: [inputs[comm.rank].copy() for _ in range(2)] for op in ops}
        for op, (inclusive, exclusive) in results.items():
            comm.scan(wrap(inclusive), op=op)
            comm.exclusive_scan(wrap(exclusive), op=op)
        return results

    for rank, results in enumerate(on_threads(3, body)):
        for op, (inclusive, exclusive) in results.items():
            prefixes = ops[op].accumulate(inputs, dtype=dtype)
            assert inclusive.tobytes() == prefixes[rank].tobytes(), op
            # Rank 0 keeps its input.
            assert exclusive.tobytes() == prefixes[max(rank - 1, 0)].tobytes(), op


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_an_exclusive_scan_leaves_rank_0s_output_as_it_is_and_needs_none(backend):
    def body(comm):
        own, means, sums = np.array([comm.rank + 1], ml_dtypes.bfloat16), *np.full((2, 1), -1, ml_dtypes.bfloat16)
        own.flags.writeable = False
        comm.exclusive_scan(own, means, op="avg")
        comm.exclusive_scan(own, sums if comm.rank else None)
        return float(means[0]), float(sums[0])

    assert on_threads(3, body, backend=backend) == [(-1, -1), (1, 1), (1.5, 3)]


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_a_shared_buffer_lasts_as_long_as_its_arrays(backend):
    def body(comm):
        values = np.frombuffer(comm.shared_buffer(40_000), np.float32)
        values[1:] = comm.rank + 1
        comm.all_reduce(values)
        with pytest.raises(anyccl.InvalidArgument, match="size"):
            comm.shared_buffer(-1)
        return values

    assert [values.tolist() for values in on_threads(2, body, backend=backend)] == [[0] + [3] * 9_999] * 2


@pytest.mark.parametrize(
    "name", ["float8_e3m4", "float8_e4m3fn", "float8_e4m3b11fnuz", "float8_e5m2", "float8_e8m0fnu"]
)
def test_numpys_8_bit_floats_keep_their_type(name):
    def body(comm):
        gathered = np.ones(2, getattr(ml_dtypes, name))
        comm.all_gather(np.array([2 << comm.rank], gathered.dtype), gathered)
        assert gathered.astype(float).tolist() == [2, 4]
        other = gathered.view(np.uint8) if comm.rank else gathered
        with pytest.raises(anyccl.Mismatch, match={"float8_e4m3fn": "f8e4m3", "float8_e5m2": "f8e5m2"}.get(name, name)):
            comm.all_gather(other[:1].copy(), other)

    on_threads(2, body)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_numpys_8_bit_floats_are_reduced(name):
    def body(comm):
        comm.all_reduce(values := np.array([comm.rank + 0.5, -3], getattr(ml_dtypes, name)))
        return values.astype(float).tolist()

    assert on_threads(2, body) == [[2, -6]] * 2


@pytest.mark.parametrize(("compress", "bound"), [("int8", 1 / 124), ("bf16", 1 / 127)])
def test_compression(compress, bound):
    inputs = np.random.default_rng(0).uniform(-1, 1, (2, 10_000)).astype(np.float32)

    def body(rank, folder):
        with anyccl.connect(rank=rank, world_size=2, rendezvous=f"file://{folder}", host_id=rank, interface="lo") as comm:
            own, total, residual = inputs[rank], inputs.sum(0), np.zeros(10_000, np.float32)
            comm.all_reduce(own, everywhere := np.empty_like(own), compress=compress, residual=residual)
            comm.reduce(on_root := own.copy(), root=1, compress=compress)
            comm.reduce_scatter(own, half := np.empty(5_000, np.float32), compress=compress)
            comm.all_gather(own, gathered := np.empty_like(inputs), compress=compress)
            pairs = [(everywhere, total), (half, total.reshape(2, -1)[rank]), (gathered, inputs)]
            for got, exact in pairs + [(on_root, total)] * rank:
                assert bound / 20 < abs(got - exact).max() < 2 * bound
            assert residual.any()
            for wrong, words in ({"compress": "zip"}, "one of bf16, int8"), ({"residual": residual}, "allows compression"):
                with pytest.raises(anyccl.InvalidArgument, match=words):
                    comm.all_reduce(everywhere, **wrong)

    in_processes(2, body)


def test_other_objects():
    def body(comm):
        doubles, shorts, scalar = array.array("d", [0.5, 1]), (ctypes.c_int16 * 2)(-1, 2), np.array(3.0)
        halves, text, capsule_of = np.array([1.5], ml_dtypes.bfloat16), bytearray(4), np.ones(2)
        for values in doubles, shorts, scalar, halves, capsule_of.__dlpack__(), np.zeros((0, 3))[:, ::2]:
            comm.all_reduce(values)
        comm.all_gather([b"ab", b"cd"][comm.rank], text)
        assert (list(doubles), list(shorts), scalar, float(halves[0])) == ([1, 2], [-2, 4], 6, 3)
        assert (text, capsule_of.tolist()) == (b"abcd", [2, 2])
        comm.broadcast(text if comm.rank else b"wxyz", root=0)
        assert text == [b"abcd", b"wxyz"][comm.rank]
        text.extend(b"no longer held")

    on_threads(2, body)


@both_protocols
@pytest.mark.parametrize("view", [lambda a: a[:, 0], lambda a: a.T[::2], lambda a: a[::-1], lambda a: a[0, ::-1]])
def test_a_strided_array_is_refused_and_untouched(view, wrap):
    def body(comm):
        whole = np.arange(12.0).reshape(3, 4)
        for arguments in [wrap(view(whole))], [wrap(view(whole)), view(whole).copy()]:
            with pytest.raises(anyccl.InvalidArgument, match="contiguous"):
                comm.all_reduce(*arguments)
        comm.all_reduce(wrap(whole[1:2, 1:3]))
        assert whole.ravel().tolist() == [0, 1, 2, 3, 4, 10, 12, 7, 8, 9, 10, 11]

    on_threads(2, body)


@both_protocols
def test_a_read_only_array_can_only_be_read(single_rank, wrap):
    frozen, output = np.ones(2), np.zeros(2)
    frozen.flags.writeable = False
    for call in lambda: single_rank.all_reduce(output, wrap(frozen)), lambda: single_rank.recv(wrap(frozen), 0):
        with pytest.raises(anyccl.InvalidArgument, match="read-only"):
            call()
    single_rank.all_reduce(wrap(frozen), output)
    assert output.tolist() == frozen.tolist() == [1, 1]


class Either(ctypes.Union):
    _fields_ = (("real", ctypes.c_double), ("whole", ctypes.c_int64))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda comm: comm.all_reduce([1.0]), "is a list"),
        (lambda comm: comm.all_reduce(None), "None"),
        (lambda comm: comm.broadcast(np.array([object()]), root=0), "format"),
        (lambda comm: comm.all_reduce((Either * 2)()), "format"),
        (
            lambda comm: comm.batch([anyccl.Transfer.send(a := np.ones(2), 0), anyccl.Transfer.recv(a, 0)]),
            "a buffer that is filled overlaps another",
        ),
        (lambda comm: comm.all_reduce(np.ones(2, ">f4")), "byte order"),
        (lambda comm: comm.all_reduce(np.ones(2, "f4,i4")), "format"),
        (lambda comm: comm.all_reduce(np.zeros(2, "M8[s]")), "cannot be used"),
        (lambda comm: comm.all_reduce(np.frombuffer(bytearray(9), "f4", offset=1)), "aligned"),
        (lambda comm: comm.all_reduce(np.ones(2, "c8"), op="max"), "complex"),
        (lambda comm: comm.all_reduce(np.ones(2, "?"), op="avg"), "bools"),
        (lambda comm: comm.all_reduce(np.ones(2), op="bit_or"), "integer"),
        (lambda comm: comm.all_reduce(np.ones(2), op="mean"), "avg"),
        (lambda comm: comm.all_reduce(np.ones(2), op=None), "sum"),
        (lambda comm: comm.scan(np.ones(2), op=None), "sum"),
        (lambda comm: comm.exclusive_scan(np.ones(2), op=None), "sum"),
        (lambda comm: comm.scan(np.ones(2), np.ones(3)), "3 elements"),
        (lambda comm: comm.all_reduce(np.ones(2), np.ones(2, "i8")), "i64"),
        (lambda comm: comm.all_reduce(np.ones(2, "u1"), np.ones(2, "?")), "bool"),
        (lambda comm: comm.all_gather(np.ones(2, "f4"), np.ones(1, "c8")), "complex"),
        (lambda comm: comm.all_reduce(np.ones(2), timeout=float("nan")), "timeout"),
        (lambda comm: comm.broadcast(np.ones(2), root=-1), "root"),
        (lambda comm: comm.gather(np.ones(2), None, root=0), "0 elements"),
        (lambda comm: comm.all_gather_v(np.ones(2), np.ones(2), [-2]), "count"),
        (lambda comm: comm.send(np.ones(2), 0, tag=2**32), "tag"),
        (lambda comm: comm.split(-1), "color"),
        (lambda comm: comm.shrink([1]), "exclude"),
    ],
)
def test_bad_input_is_refused(single_rank, call, words):
    with pytest.raises(anyccl.InvalidArgument, match=words):
        call(single_rank)
    single_rank.barrier()


def test_a_capsule_that_was_consumed_is_refused(single_rank):
    class Once:
        capsule = np.ones(2).__dlpack__()

        def __dlpack__(self, **_):
            return self.capsule

    np.from_dlpack(Once())
    with pytest.raises(anyccl.InvalidArgument, match="a used one"):
        single_rank.all_reduce(Once.capsule)


@pytest.mark.parametrize(("backend", "vendor"), [("nccl", "cuda"), ("rccl", "rocm"), ("shm", "cuda")])
def test_device_arrays(backend, vendor):
    library_of(vendor)

    def body(rank, folder):
        place = {"rank": rank, "world_size": 2, "rendezvous": f"file://{folder}", "interface": "lo"}
        with anyccl.connect(backend=backend, device=vendor, **place) as comm:
            gpu = Gpu(vendor, rank)
            own, both = DeviceArray(gpu, [rank + 1, 10]), DeviceArray(gpu, [0] * 4)
            comm.all_gather(own, both, stream=gpu.stream)
            comm.all_reduce(both, stream=gpu.stream)
            comm.synchronize()
            assert both.tolist() == [2, 20, 4, 20]
            below = DeviceArray(gpu, [-1] * 4)
            comm.scan(both, stream=gpu.stream)
            comm.exclusive_scan(both, below, stream=gpu.stream)
            comm.synchronize()
            assert both.tolist() == [[2, 20, 4, 20], [4, 40, 8, 40]][rank]
            assert below.tolist() == [[-1] * 4, [2, 20, 4, 20]][rank]
            comm.all_reduce(own)
            comm.synchronize()
            assert own.streams_asked_for == [gpu.stream, None, None]
            with pytest.raises(anyccl.InvalidArgument, match="on device 5"):
                comm.all_reduce(DeviceArray(Gpu(vendor, 5), [1]))

    in_processes(2, body)


def on_a_gpu(vendor, index, body):
    library_of(vendor)

    def rank_main(_rank, _folder):
        with anyccl.connect(backend="shm", device=f"{vendor}:{index}") as comm:
            body(comm, Gpu(vendor, index))

    in_processes(1, rank_main)


class ManagedArray(DeviceArray):
    def __dlpack_device__(self):
        """In DLPack, managed memory has the id 0 whichever GPU uses it."""
        return 13, 0


def test_managed_memory_can_be_used_on_any_gpu():
    def body(comm, gpu):
        input, output = ManagedArray(gpu, [1, 2]), ManagedArray(gpu, [0, 0])
        comm.all_reduce(input, output, stream=gpu.stream)
        comm.synchronize()
        assert output.tolist() == [1, 2]
        assert input.streams_asked_for == output.streams_asked_for == [gpu.stream]

    on_a_gpu("cuda", 3, body)


@pytest.mark.parametrize(("vendor", "stream"), [("cuda", 0), ("rocm", 0), ("rocm", 1)])
def test_the_default_stream_is_asked_for_as_dlpack_allows(vendor, stream):
    def body(comm, gpu):
        input, output = DeviceArray(gpu, [1, 2]), DeviceArray(gpu, [0, 0])
        # The default stream does not wait for the one that fills them.
        output.tolist()
        comm.all_reduce(input, output, stream=stream)
        comm.synchronize()
        assert output.tolist() == [1, 2]
        assert input.streams_asked_for == output.streams_asked_for == [None]

    on_a_gpu(vendor, 0, body)


@pytest.mark.parametrize(("vendor", "stream", "words"), [("rocm", 2, "per-thread"), ("cuda", -1, "the stream")])
def test_a_stream_that_dlpack_cannot_order_is_refused(vendor, stream, words):
    def body(comm, gpu):
        values = DeviceArray(gpu, [1])
        with pytest.raises(anyccl.InvalidArgument, match=words):
            comm.all_reduce(values, stream=stream)
        assert values.streams_asked_for == []

    on_a_gpu(vendor, 0, body)
