"""The way of a CUDA or ROCm tensor, on the stand-in GPUs."""

import gc
import os
import time
import weakref
from types import SimpleNamespace

import anyccl
import pytest
from gpu import Gpu, library_of
from posing import Poser, Posing
from support import die
from torch_support import MOMENT, backend_of, dist, in_group, needs_torch, store, torch

BLOCKING = SimpleNamespace(asyncOp=False, timeout=0 * MOMENT, reduceOp=dist.ReduceOp.SUM)
ANY_BACKEND = pytest.mark.parametrize(("vendor", "backend"), [("cuda", "nccl"), ("rocm", "rccl"), ("cuda", "shm")])


def on_gpus(ranks, body, vendor="cuda", backend="nccl", victim=None, **variables):
    library_of(vendor)

    def rank_main(rank):
        os.environ.update(variables)
        if backend == "shm":
            os.environ["ANYCCL_NCCL_LIBRARY"] = "/nowhere"
        return body(rank, Posing(vendor, ranks - rank))

    return in_group(ranks, rank_main, victim=victim)


def wait_for(works):
    for work in works:
        work.wait()


@ANY_BACKEND
def test_a_blocking_collective_goes_to_the_current_stream(vendor, backend, capfd):
    def body(rank, on):
        own, both = on.tensor(rank + 1, 10), on.tensor(0, 0, 0, 0)
        on.backend.all_gather_single(both, own, BLOCKING)
        on.backend.allreduce([both], BLOCKING)
        assert both.twin.tolist() == [2, 20, 4, 20] and not on.side_streams
        on.backend.allreduce([both]).wait()
        dist.barrier()
        assert both.twin.tolist() == [4, 40, 8, 40] and on.backend._links.device.handle.backend == backend
        with pytest.raises(anyccl.InvalidArgument, match="cuda:5"):
            on.backend.allreduce([Poser(Gpu(vendor, 5), [1])])

    on_gpus(2, body, vendor, backend)
    assert capfd.readouterr().err.count("staged through the host") == (backend == "shm")


def test_an_asynchronous_collective_runs_beside_the_current_stream_and_holds_its_tensors():
    def body(rank, on):
        output = on.tensor(0)
        on.backend.reduce_scatter_single(output, on.tensor(0, 0), BLOCKING)
        if rank == 1:
            store().wait(["looked"])
        input = on.tensor(1, 2)
        work, input = on.backend.reduce_scatter_single(output, input), weakref.ref(input.twin.host)
        if rank == 0:
            (side,) = on.side_streams
            assert work.get_future().done() and on.streams_of_futures == [side] and side.priority < 0
            gc.collect()
            assert on.main.is_idle() and not work.is_completed() and input() is not None
            with pytest.raises(anyccl.Timeout):
                work.wait(MOMENT)
            work.wait()
            assert not on.main.is_idle()
            store().set("looked", "")
        work.wait()
        assert output.twin.tolist() == [2 * rank + 2] and input() is None

        # A work that nobody waits for holds them until a later call finds it finished.
        input = on.tensor(1, 2)
        on.backend.reduce_scatter_single(output, input)
        input = weakref.ref(input.twin.host)
        assert input() is not None
        dist.barrier()
        on.side_streams[0].record_event().synchronize()
        on.backend.allreduce([output]).wait()
        assert input() is None

    on_gpus(2, body)


def test_coalesced_calls_are_one_launch_with_no_copy():
    def body(rank, on):
        tensors = [on.tensor(1, 2), on.tensor(3), on.tensor(rank)]
        on.backend.allreduce_coalesced(tensors).wait()
        assert [tensor.twin.tolist() for tensor in tensors] == [[2, 4], [6], [1]] and on.count("launches") == 1
        on.backend.start_coalescing()
        on.backend.allreduce([tensors[1]])
        on.backend.all_gather_single(tensors[0], tensors[2])
        on.backend.end_coalescing().wait()
        assert [tensor.twin.tolist() for tensor in tensors] == [[1, 1], [12], [1]] and on.count("launches") == 2
        # As after an exception, with which torch never ends the coalescing.
        on.backend.start_coalescing()
        on.backend.allreduce([tensors[1]]).wait()
        assert tensors[1].twin.tolist() == [24]

    on_gpus(2, body)


def test_premul_sum_is_the_vendors():
    def body(rank, on):
        input, output = on.tensor(2, 4), on.tensor(0)
        op = dist._make_nccl_premul_sum(0.5 + rank)
        on.backend.reduce_scatter_single(output, input, op).wait()
        assert (input.twin.tolist(), output.twin.tolist(), on.count("premultiplied")) == ([2, 4], [4 * rank + 4], 1)

    on_gpus(2, body)


@needs_torch(2, 16)
def test_a_split_is_the_vendors():
    def body(rank, on):
        on.backend.eager_connect_single_device(torch.device("cuda", on.gpu.index))
        child = on.backend.split(dist.PrefixStore("child", store()), [2, 0], on.backend.options)
        assert on.count("splits") == 1 and (child is None) == (rank == 1)
        if child is not None:
            both = on.tensor(0, 0)
            child.all_gather_single(both, on.tensor(rank)).wait()
            assert both.twin.tolist() == [2, 0]
            child.shutdown()

    on_gpus(3, body)


@ANY_BACKEND
def test_sends_and_receives_need_only_their_two_ranks_and_never_block(vendor, backend):
    def body(rank, on):
        if rank == 3:
            return
        # Round a ring, every rank starts with the same half.
        for turn, names in enumerate([("send", "recv"), ("recv", "send")]):
            ends = {"send": (on.tensor(rank, turn), (rank + 1) % 3), "recv": (on.tensor(9, 9), (rank - 1) % 3)}
            for work in [getattr(on.backend, name)([ends[name][0]], ends[name][1], 0) for name in names]:
                work.wait()
            assert ends["recv"][0].twin.tolist() == [(rank - 1) % 3, turn]
        # Two of them connect the pairs.
        assert backend == "shm" or on.count("sends") == 4

    on_gpus(4, body, vendor, backend)


@ANY_BACKEND
def test_a_batch_is_one_launch(vendor, backend):
    def body(rank, on):
        after, before, got = (rank + 1) % 3, (rank - 1) % 3, [on.tensor(9), on.tensor(9)]
        sends = [("send", on.tensor(rank), peer) for peer in (after, before)]
        on.backend.allreduce([on.tensor(0)]).wait()
        gc.disable()
        wait_for(on.batch(*sends, ("recv", got[0], before), ("recv", got[1], after)))
        assert [tensor.twin.tolist() for tensor in got] == [[before], [after]]
        assert backend == "shm" or on.count("launches") == 2
        filled = weakref.ref(got.pop())
        assert filled() is None
        # A batch on the CPU has a work for each call, as on Gloo.
        sent, received = on.batch(("send", torch.ones(1), after), ("recv", torch.ones(1), before))
        wait_for([sent, received])

    on_gpus(3, body, vendor, backend)


def test_a_first_batch_needs_no_other_rank():
    def body(rank, on):
        values = on.tensor(rank + 7)
        if 0 < rank < 3:
            wait_for(on.batch(("recv", values, rank - 1)))
        if rank < 2:
            wait_for(on.batch(("send", values, rank + 1)))
        assert rank == 3 or (values.twin.tolist() == [7] and on.threads_with_device)

    on_gpus(4, body)


@pytest.mark.parametrize("mode", ["0", "1"])
def test_the_future_of_a_receive_holds_up_neither_the_caller_nor_its_stream(mode):
    def body(rank, on):
        for _ in "connecting", "connected":
            got = [on.tensor(9), on.tensor(9)]
            futures = [work.get_future() for work in [on.backend.recv([tensor], 1 - rank, 0) for tensor in got]]
            futures.append(on.batch(("recv", on.tensor(9), 1 - rank))[0].get_future())
            assert on.main.is_idle() and on.main not in on.streams_of_futures
            wait_for([on.backend.send([on.tensor(value)], 1 - rank, 0) for value in range(3)])
            torch.futures.wait_all(futures)
            for stream in on.streams_of_futures:
                stream.record_event().synchronize()
            assert [tensor.twin.tolist() for tensor in got] == [[0], [1]]
            on.streams_of_futures.clear()

    on_gpus(2, body, TORCH_NCCL_ASYNC_ERROR_HANDLING=mode)


def test_the_callback_of_a_collective_runs_in_its_turn_when_errors_are_handled():
    def body(rank, on):
        values, order = on.tensor(1), []
        for turn in range(2):
            time.sleep(0.2 * rank)
            on.backend.allreduce([values]).get_future().then(lambda _, turn=turn: order.append(turn))
            assert order == list(range(turn + 1))

    on_gpus(2, body, TORCH_NCCL_ASYNC_ERROR_HANDLING="0")


@pytest.mark.parametrize("first_batched", [(), (0,), (0, 1)])
def test_a_batch_matches_single_calls_as_in_a_pipeline(first_batched):
    def body(rank, on):
        for turn, batched in enumerate([first_batched, (0,), (1,), (), (0, 1)]):
            got = on.tensor(9)
            transfers = [("send", on.tensor(turn), 1 - rank), ("recv", got, 1 - rank)][:: 1 - 2 * rank]
            if rank in batched:
                wait_for(on.batch(*transfers))
            else:
                for name, tensor, peer in transfers:
                    getattr(on.backend, name)([tensor], peer, 0).wait()
            assert got.twin.tolist() == [turn]

    on_gpus(2, body)


def test_tags_and_receives_from_any_rank_work():
    def body(rank, on):
        if rank > 0:
            for value, tag in [(rank, 0), (10 * rank, 0), (100 * rank, 7)][: 3 if rank == 1 else 1]:
                on.backend.send([on.tensor(value)], 0, tag).wait()
                if rank == 1:
                    store().wait(["one has come"])
            return
        first, second, third, tagged = (on.tensor(0) for _ in range(4))
        work = on.backend.recv_anysource([first], 0)
        work.wait()
        assert first.twin.tolist() == [work.source_rank()]
        works = [on.backend.recv_anysource([second], 0), on.backend.recv([third], 1, 0)]
        works[0].wait()
        store().set("one has come", "")
        works[1].wait()
        on.backend.recv([tagged], 1, 7).wait()
        assert [tensor.twin.tolist() for tensor in (second, third, tagged)] == [[3 - work.source_rank()], [10], [100]]

    on_gpus(3, body)


def test_a_gpu_tensor_that_meets_a_cpu_tensor_is_a_mismatch():
    def body(rank, on):
        with pytest.raises(anyccl.Mismatch):
            on.backend.send([on.tensor(1)], 1, 0).wait() if rank == 0 else dist.recv(torch.zeros(1), 0)

    on_gpus(2, body)


def test_a_send_that_nobody_waits_for_arrives():
    def body(rank, on):
        values = on.tensor(rank + 5)
        if rank == 0:
            on.backend.send([values], 1, 0)
        else:
            time.sleep(0.5)
            on.backend.recv([values], 0, 0).wait()
            assert values.twin.tolist() == [5]

    on_gpus(2, body)


def leave_a_call_pending(rank, on, group):
    """In `group`, whose other rank then dies. Returns the call's tensor and work."""
    values = on.tensor(1)
    group._devices = ["cpu", "cuda"]
    group.allreduce([values]).wait()
    values.twin.tolist()
    if rank == 2:
        store().wait(["pending"])
        die()
    work = group.allreduce([values])
    store().set("pending", "")
    return values, work


def test_a_failure_ends_the_process_before_it_can_use_garbage(tmp_path, capfd):
    def body(rank, on):
        group = dist.new_group([1, 2])
        if rank > 0:
            values, work = leave_a_call_pending(rank, on, backend_of(group))
            work.wait()
            (tmp_path / "checkpoint").write_text(str(values.twin.tolist()))

    with pytest.raises(AssertionError, match="^rank 1: it died"):
        on_gpus(3, body, victim=2)
    said = capfd.readouterr().err
    assert "global rank 1 ends" in said and "global rank 2 is at fault" in said and not list(tmp_path.iterdir())


@pytest.mark.parametrize("variable", ["TORCH_NCCL_ASYNC_ERROR_HANDLING=0", "TORCH_NCCL_BLOCKING_WAIT=1"])
def test_a_program_that_handles_errors_gets_them_from_every_group(variable):
    def body(rank, on):
        failing, alone = dist.new_group([1, 2]), dist.new_group([1])
        if rank == 0:
            return
        _, work = leave_a_call_pending(rank, on, backend_of(failing))
        with pytest.raises(RuntimeError, match="global rank 2"):
            work.get_future().wait()
        for call in (
            work.wait,
            lambda: dist.all_reduce(torch.ones(1), group=alone),
            lambda: dist.barrier(group=alone, async_op=True),
            lambda: dist.isend(torch.ones(1), 0),
        ):
            with pytest.raises(anyccl.PeerLost) as caught:
                call()
            assert caught.value.job_peer == 2
        dist.destroy_process_group(failing)
        dist.all_reduce(torch.ones(1), group=alone)

    on_gpus(3, body, victim=2, **dict([variable.split("=")]))


def test_a_mismatch_on_the_gpu_is_raised_by_a_blocking_call_that_handles_errors():
    def body(rank, on):
        values, options = on.tensor(1), SimpleNamespace(**vars(BLOCKING))
        on.backend.allreduce([values], options)
        options.reduceOp = [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank]
        with pytest.raises(anyccl.Mismatch, match="max"):
            on.backend.allreduce([values], options)

    on_gpus(2, body, TORCH_NCCL_ASYNC_ERROR_HANDLING="2")
