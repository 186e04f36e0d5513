"""Every call of torch.distributed, with its result checked."""

import functools
import operator
import time
from datetime import timedelta

import anyccl
import pytest
from support import in_processes, on_threads
from torch_support import HAS_PYTHON_BACKENDS, dist, in_group, same, torch

Op = dist.ReduceOp
FORMS = {
    "contiguous": lambda values: values.clone(),
    "transposed": lambda values: values.T.contiguous().T,
    "every other": lambda values: torch.stack([values, -values], dim=-1)[..., 0],
    "conjugate": lambda values: values.conj().resolve_conj().conj(),
    "parameter": lambda values: torch.nn.Parameter(values.T.contiguous().T),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_collective(form, is_async):
    dtype = torch.cfloat if form == "conjugate" else torch.float
    # Torch itself refuses conjugate views in the calls that view complex tensors as real ones.
    plain = FORMS["contiguous" if form == "conjugate" else form]

    def of(rank, rows=6):
        values = torch.arange(rows * 2).view(rows, 2) + 100 * rank
        return (values * (1 + 2j) if dtype.is_complex else values).to(dtype)

    def call(function, *arguments, **options):
        work = function(*arguments, async_op=is_async, **options)
        if is_async:
            work.wait()

    def body(r):
        ranks, total, mine = range(3), of(0) + of(1) + of(2), slice(2 * r, 2 * r + 2)

        def room(rows, make=plain):
            return make(torch.zeros(rows, 2, dtype=dtype))

        call(dist.all_reduce, values := plain(of(r)))
        same(values, total)
        if form == "every other":
            same(values._base[..., 1], -of(r))
        call(dist.broadcast, values := plain(of(r)), 1)
        same(values, of(1))
        call(dist.reduce, values := FORMS[form](of(r)), 2, op=Op.AVG)
        same(values, total / 3 if r == 2 else of(r))
        call(dist.all_reduce_coalesced, pair := [plain(of(r)), plain(of(r, 1))])
        same(torch.cat(pair), torch.cat([total, total[:1]]))

        for rows in [2, 2, 2], [1, 0, 3]:
            call(dist.all_gather, outputs := [room(count) for count in rows], plain(of(r, rows[r])))
            same(torch.cat(outputs), torch.cat([of(peer, rows[peer]) for peer in ranks]))
            inputs = [FORMS[form](of(r, count)) for count in rows]
            call(dist.reduce_scatter, output := room(rows[r], FORMS[form]), inputs)
            same(output, total[: rows[r]])
            call(dist.all_to_all, outputs := [room(rows[r]) for _ in ranks], [plain(of(r, count)) for count in rows])
            same(torch.cat(outputs), torch.cat([of(peer, rows[r]) for peer in ranks]))
            call(dist.all_to_all_single, output := room(3 * rows[r]), plain(of(r, sum(rows))), None, rows)
            same(output, torch.cat([of(peer)[sum(rows[:r]) :][: rows[r]] for peer in ranks]))

        everyones = torch.cat([of(peer) for peer in ranks])
        call(dist.all_gather_into_tensor, output := room(18), plain(of(r)))
        same(output, everyones)
        call(dist.reduce_scatter_tensor, output := room(2, FORMS[form]), FORMS[form](of(r)))
        same(output, total[mine])
        lists = [[room(6), room(1)] for _ in ranks]
        call(dist.all_gather_coalesced, lists, [plain(of(r)), plain(of(r + 5, 1))])
        same(torch.cat(lists[2]), torch.cat([of(2), of(7, 1)]))
        outputs = [room(6, FORMS[form]) for _ in ranks] if r == 1 else None
        call(dist.gather, FORMS[form](of(r)), outputs, 1)
        same(torch.cat(outputs) if outputs else everyones, everyones)
        call(dist.scatter, output := room(6), [plain(of(peer)) for peer in ranks] if r == 2 else None, 2)
        same(output, of(r))

        gathered, scattered = [room(18), room(3)], [room(2), room(1)]
        with dist._coalescing_manager():
            for output in gathered:
                dist.all_gather_into_tensor(output, plain(of(r, len(output) // 3)))
        with dist._coalescing_manager():
            for output in scattered:
                dist.reduce_scatter_tensor(output, plain(of(r, 3 * len(output))))
        same(torch.cat(gathered), torch.cat([everyones, everyones[::6]]))
        same(torch.cat(scattered), torch.cat([total[mine], total[r : r + 1]]))

        ring = [dist.P2POp(dist.isend, plain(of(r)), (r + 1) % 3), dist.P2POp(dist.irecv, room(6), (r + 2) % 3)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        same(ring[1].tensor, of((r + 2) % 3))
        call(dist.barrier)

    in_group(3, body)


def test_every_type_and_op():
    arithmetic = {Op.SUM: operator.add, Op.PRODUCT: operator.mul, Op.MIN: torch.minimum, Op.MAX: torch.maximum}
    bitwise = {Op.BAND: operator.and_, Op.BOR: operator.or_, Op.BXOR: operator.xor}
    integers = torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64

    def body(rank):
        inputs = torch.tensor([[0, 0, 5, -3, 6], [0, 7, 0, 2, 3], [0, 1, 1, 4, 3]])
        for dtype in *integers, torch.half, torch.bfloat16, torch.float, torch.double:
            for op, fold in (arithmetic | (bitwise if dtype in integers else {})).items():
                dist.all_reduce(values := inputs[rank].to(dtype, copy=True), op)
                same(values, functools.reduce(fold, inputs.to(dtype)))
        dist.all_reduce(values := torch.tensor(60000.0, dtype=torch.half), Op.AVG)
        same(values, 60000)
        # Earlier releases cannot export an 8-bit float through DLPack.
        if torch.__version__ >= (2, 9):
            dist.broadcast(values := torch.tensor([rank + 0.5]).to(torch.float8_e4m3fn), 1)
            same(values.float(), [1.5])
        dist.all_reduce(values := torch.tensor([1j * rank]).conj().imag)
        same(values, [-3])
        dist.all_reduce(torch.empty(0))
        with torch.inference_mode():
            dist.all_reduce(values := torch.ones(2, 3).T, async_op=True).get_future().wait()
        same(values, [[3, 3]] * 3)

    in_group(3, body)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("kind", [float, lambda factor: torch.tensor([factor])], ids=["number", "tensor"])
def test_premul_sum(kind, is_async):
    def body(rank):
        op = dist._make_nccl_premul_sum(kind(0.5 + rank))

        def call(function, *arguments):
            if work := function(*arguments, op=op, async_op=is_async):
                work.wait()

        own, total = torch.tensor([2.0, 4]) * (rank + 1), torch.tensor([7.0, 14])
        call(dist.all_reduce, values := own.clone())
        same(values, total)
        call(dist.reduce, values := own.clone(), 1)
        same(values, total if rank else own)
        call(dist.all_reduce_coalesced, parts := list(own.clone().split(1)))
        same(torch.cat(parts), total)
        for function, input in (dist.reduce_scatter_tensor, own), (dist.reduce_scatter, list(own.split(1))):
            call(function, output := torch.zeros(1), input)
            same(torch.cat([output, own]), [total[rank], 2 * rank + 2, 4 * rank + 4])
        with pytest.raises(anyccl.InvalidArgument, match="PREMUL_SUM"):
            call(dist.all_reduce, torch.arange(2))

    in_group(2, body)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("device", [None, torch.device("cpu")])
def test_the_coalescing_manager(device, is_async):
    def body(rank):
        tensors = [torch.ones(2), torch.full([3], rank + 1.0)]
        if rank == 1:
            time.sleep(0.2)
        with dist._coalescing_manager(device=device, async_ops=is_async) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor)
        manager.wait()
        same(torch.cat(tensors), [2, 2, 3, 3, 3])

    in_group(2, body)


def test_sparse_all_reduce():
    def dense(rank):
        values = torch.zeros(5, 2)
        values[: 2 * rank] = rank
        return values

    def body(rank):
        for sparse_dimensions in 1, 2:
            result = dist.all_reduce(values := dense(rank).to_sparse(sparse_dimensions), async_op=True).get_future()
            same(result.wait()[0].to_dense(), dense(1) + dense(2))
            same(values.to_dense(), dense(1) + dense(2))
        with pytest.raises((anyccl.Mismatch, anyccl.Aborted)):
            dist.all_reduce(torch.ones(2 + rank).to_sparse())

    in_group(3, body)


def test_objects_and_sub_groups():
    def body(rank):
        dist.all_gather_object(everyones := [None] * 3, {"rank": "x" * rank})
        assert everyones == [{"rank": "x" * peer} for peer in range(3)]
        dist.broadcast_object_list(told := [rank, {rank}], 2)
        dist.scatter_object_list(own := [None], ["a", "bb", "ccc"], 1)
        dist.gather_object(own[0], gathered := [None] * 3 if rank == 0 else None)
        assert told == [2, {2}] and gathered == (["a", "bb", "ccc"] if rank == 0 else None)

        pair = dist.new_group([1, 2])
        if rank == 1:
            dist.send_object_list(["hello"], 2, pair)
        if rank == 2:
            assert dist.recv_object_list(heard := [None], 1, pair) == 1 and heard == ["hello"]
        if rank > 0:
            dist.all_reduce(values := torch.tensor([rank]), group=pair)
            same(values, [3])
            dist.destroy_process_group(pair)
        dist.barrier()

    in_group(3, body)


def test_transfers_match_by_tag_and_progress_beside_collectives():
    def body(rank):
        if rank > 0:
            sends = [dist.isend(torch.full([1 << 20], 10 * rank + tag), 0, tag=tag) for tag in range(3)]
            dist.barrier()
            return all(send.wait() for send in sends)
        inbox = torch.zeros(1 << 20, dtype=torch.long)
        posted = dist.irecv(last := inbox.clone(), 2, tag=2)
        dist.barrier()
        sources = []
        for source, tag in (1, 2), (None, 1), (None, 1), (2, 0), (1, 0):
            sources.append(dist.recv(inbox, source, tag=tag))
            assert (inbox == 10 * sources[-1] + tag).all()
        assert posted.get_future().wait()[0] is last and posted.is_completed() and (last == 22).all()
        return sorted(sources) == [1, 1, 1, 2, 2]

    assert all(in_group(3, body))


def test_functional_collectives():
    from torch.distributed import _functional_collectives as functional

    def body(rank):
        world, values = dist.group.WORLD, torch.tensor([rank + 1.0, 10 * rank])
        same(functional.all_gather_tensor(values, 0, world) + 0, [1, 0, 2, 10])
        same(functional.reduce_scatter_tensor(values, "sum", 0, world) + 0, [[3], [10]][rank])
        same(functional.all_to_all_single(values, None, None, world) + 0, [[1, 2], [0, 10]][rank])
        same(functional.broadcast(values, 1, world) + 0, [2, 10])
        dist.all_reduce(pending := functional.all_reduce(values, "avg", world))
        same(pending + 0, [3, 10])

    in_group(2, body)


def test_calls_show_in_the_profiler():
    def body(rank):
        with torch.profiler.profile() as profile:
            dist.all_reduce(values := torch.ones(1))
            dist.broadcast(values, 0, async_op=True).wait()
            if rank == 0:
                time.sleep(0.3)
            (dist.recv if rank else dist.send)(values, 1 - rank)
        ours = {event.name: event.cpu_time_total for event in profile.events() if event.name.startswith("anyccl:")}
        assert list(ours) == ["anyccl:all_reduce", "anyccl:broadcast", "anyccl:recv" if rank else "anyccl:send"]
        # The event lasts until the message has come.
        assert rank == 0 or ours["anyccl:recv"] > 10_000

    in_group(2, body)


def test_what_surrounds_a_call_does_not_change_it():
    def body(rank):
        saved = torch.ones(2, 3).T.requires_grad_() * 1
        loss = saved.square().sum()
        dist.all_reduce(saved)
        loss.backward()

        with torch.autocast("cpu"):
            dist.scatter(half := torch.zeros(1).half(), None if rank else [half + 1, half + 2])
        same(half, [rank + 1])

        dist.reduce_scatter_tensor((whole := torch.arange(4.0))[:2], whole)
        same(whole[:2], [[0, 2], [4, 6]][rank])
        dist.all_gather_into_tensor(whole, whole[:2])
        same(whole, [0, 2, 4, 6])

        if rank == 1:
            dist.recv(half, 0)
        dist.barrier(async_op=True)
        work = dist.all_reduce(swapped := torch.ones(1), async_op=True)
        first, swapped.data = swapped.data, torch.zeros(1)
        if rank == 0:
            dist.send(half, 1)
        work.wait()
        same(first, [2])

    in_group(2, body)


def test_the_shorthand_methods_of_a_group():
    def body(rank):
        group, values = dist.group.WORLD, torch.tensor([rank + 2.0])
        group.reduce(values, root=1, op=Op.PRODUCT, timeout=timedelta(minutes=1)).wait()
        group.broadcast(values, 1).wait()
        group.allreduce([values]).wait()
        group.allreduce(values, Op.MAX).wait()
        same(values, [12])

    in_group(2, body)


def test_tensors_that_have_no_memory():
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.testing._internal.two_tensor import TwoTensor

    def body(_):
        dist.all_reduce(torch.ones(8, device="meta"))
        with torch._subclasses.FakeTensorMode():
            dist.all_reduce(torch.ones(8)[4:])
        two, trace = TwoTensor(torch.ones(2), torch.full([2], 2.0)), make_fx(lambda values: dist.all_reduce(values))
        if HAS_PYTHON_BACKENDS:
            dist.all_reduce(two)
            same(torch.cat([two.a, two.b]), [2, 2, 4, 4])
            assert "c10d.allreduce_" in trace(torch.ones(1)).code
            return
        with pytest.raises(anyccl.InvalidArgument, match="TwoTensor"):
            dist.all_reduce(two)
        with pytest.raises(anyccl.Unsupported, match="trace"):
            trace(torch.ones(1))

    in_group(2, body)


def test_the_array_api_takes_tensors():
    def body(comm):
        comm.all_reduce(values := torch.tensor([1.5, comm.rank], dtype=torch.bfloat16))
        same(values, [3, 1])
        with pytest.raises(anyccl.InvalidArgument, match="negated"):
            comm.all_reduce(torch.tensor([1 + 2j]).conj().imag)

    in_processes(1, lambda *_: on_threads(2, body))
