"""Calls on CUDA and ROCm tensors, on the stand-in GPUs."""

import gc
import os
import time
import weakref
from types import SimpleNamespace

import anyccl
import pytest
from fake_cuda import FakeCuda, FakeCudaTensor
from gpu import Gpu, library_of
from support import die
from torch_support import SHORT_TIMEOUT, backend_of, dist, in_group, needs_torch, store, torch

BLOCKING = SimpleNamespace(asyncOp=False, timeout=0 * SHORT_TIMEOUT, reduceOp=dist.ReduceOp.SUM)
ANY_BACKEND = pytest.mark.parametrize(("vendor", "backend"), [("cuda", "nccl"), ("rocm", "rccl"), ("cuda", "shm")])


def on_gpus(ranks, body, vendor="cuda", backend="nccl", victim=None, **variables):
    library_of(vendor)

    def rank_main(rank):
        os.environ.update(variables)
        if backend == "shm":
            os.environ["ANYCCL_NCCL_LIBRARY"] = "/nowhere"
        return body(rank, FakeCuda(vendor, ranks - rank))

    return in_group(ranks, rank_main, victim=victim)


def wait_for(works):
    for work in works:
        work.wait()


@ANY_BACKEND
def test_a_blocking_collective_goes_to_the_current_stream(vendor, backend, capfd):
    def body(rank, cuda):
        own, both = cuda.tensor(rank + 1, 10), cuda.tensor(0, 0, 0, 0)
        cuda.backend.all_gather_single(both, own, BLOCKING)
        cuda.backend.allreduce([both], BLOCKING)
        assert both.on_device.tolist() == [2, 20, 4, 20] and not cuda.side_streams
        cuda.backend.allreduce([both]).wait()
        dist.barrier()
        assert both.on_device.tolist() == [4, 40, 8, 40] and cuda.backend._links.device.handle.backend == backend
        with pytest.raises(anyccl.InvalidArgument, match="cuda:5"):
            cuda.backend.allreduce([FakeCudaTensor(Gpu(vendor, 5), [1])])

    on_gpus(2, body, vendor, backend)
    assert capfd.readouterr().err.count("staged through the host") == (backend == "shm")


def test_an_asynchronous_collective_runs_beside_the_current_stream_and_holds_its_tensors():
    def body(rank, cuda):
        output = cuda.tensor(0)
        cuda.backend.reduce_scatter_single(output, cuda.tensor(0, 0), BLOCKING)
        if rank == 1:
            store().wait(["looked"])
        input = cuda.tensor(1, 2)
        work, input = cuda.backend.reduce_scatter_single(output, input), weakref.ref(input.on_device.host)
        if rank == 0:
            (side,) = cuda.side_streams
            assert work.get_future().done() and cuda.streams_of_futures == [side] and side.priority < 0
            gc.collect()
            assert cuda.main.is_idle() and not work.is_completed() and input() is not None
            with pytest.raises(anyccl.Timeout):
                work.wait(SHORT_TIMEOUT)
            work.wait()
            assert not cuda.main.is_idle()
            store().set("looked", "")
        work.wait()
        assert output.on_device.tolist() == [2 * rank + 2] and input() is None

        # A work that nobody waits for holds its tensors until a later call finds it finished.
        input = cuda.tensor(1, 2)
        cuda.backend.reduce_scatter_single(output, input)
        input = weakref.ref(input.on_device.host)
        assert input() is not None
        dist.barrier()
        cuda.side_streams[0].record_event().synchronize()
        cuda.backend.allreduce([output]).wait()
        assert input() is None

    on_gpus(2, body)


def test_coalesced_calls_are_one_launch_with_no_copy():
    def body(rank, cuda):
        tensors = [cuda.tensor(1, 2), cuda.tensor(3), cuda.tensor(rank)]
        cuda.backend.allreduce_coalesced(tensors).wait()
        assert [tensor.on_device.tolist() for tensor in tensors] == [[2, 4], [6], [1]] and cuda.count("launches") == 1
        cuda.backend.start_coalescing()
        cuda.backend.allreduce([tensors[1]])
        cuda.backend.all_gather_single(tensors[0], tensors[2])
        cuda.backend.end_coalescing().wait()
        assert [tensor.on_device.tolist() for tensor in tensors] == [[1, 1], [12], [1]] and cuda.count("launches") == 2
        # After an exception torch never ends the coalescing, and later calls still have to run.
        cuda.backend.start_coalescing()
        cuda.backend.allreduce([tensors[1]]).wait()
        assert tensors[1].on_device.tolist() == [24]

    on_gpus(2, body)


def test_premul_sum_is_the_vendors():
    def body(rank, cuda):
        input, output = cuda.tensor(2, 4), cuda.tensor(0)
        op = dist._make_nccl_premul_sum(0.5 + rank)
        cuda.backend.reduce_scatter_single(output, input, op).wait()
        assert (input.on_device.tolist(), output.on_device.tolist()) == ([2, 4], [4 * rank + 4])
        assert cuda.count("premultiplied") == 1

    on_gpus(2, body)


@needs_torch(2, 16)
def test_a_split_is_the_vendors():
    def body(rank, cuda):
        cuda.backend.eager_connect_single_device(torch.device("cuda", cuda.gpu.index))
        child = cuda.backend.split(dist.PrefixStore("child", store()), [2, 0], cuda.backend.options)
        assert cuda.count("splits") == 1 and (child is None) == (rank == 1)
        if child is not None:
            both = cuda.tensor(0, 0)
            child.all_gather_single(both, cuda.tensor(rank)).wait()
            assert both.on_device.tolist() == [2, 0]
            child.shutdown()

    on_gpus(3, body)


@ANY_BACKEND
def test_sends_and_receives_need_only_their_two_ranks_and_never_block(vendor, backend):
    def body(rank, cuda):
        if rank == 3:
            return
        # In a ring, all ranks send first, and in the second turn all receive first.
        for turn, names in enumerate([("send", "recv"), ("recv", "send")]):
            ends = {"send": (cuda.tensor(rank, turn), (rank + 1) % 3), "recv": (cuda.tensor(9, 9), (rank - 1) % 3)}
            for work in [getattr(cuda.backend, name)([ends[name][0]], ends[name][1], 0) for name in names]:
                work.wait()
            assert ends["recv"][0].on_device.tolist() == [(rank - 1) % 3, turn]
        # Two of the four sends only connect the pairs of ranks.
        assert backend == "shm" or cuda.count("sends") == 4

    on_gpus(4, body, vendor, backend)


@ANY_BACKEND
def test_a_batch_is_one_launch(vendor, backend):
    def body(rank, cuda):
        after, before, got = (rank + 1) % 3, (rank - 1) % 3, [cuda.tensor(9), cuda.tensor(9)]
        sends = [("send", cuda.tensor(rank), peer) for peer in (after, before)]
        cuda.backend.allreduce([cuda.tensor(0)]).wait()
        gc.disable()
        wait_for(cuda.batch(*sends, ("recv", got[0], before), ("recv", got[1], after)))
        assert [tensor.on_device.tolist() for tensor in got] == [[before], [after]]
        assert backend == "shm" or cuda.count("launches") == 2
        filled = weakref.ref(got.pop())
        assert filled() is None
        # A batch on the CPU has a work for each call, as on Gloo.
        sent, received = cuda.batch(("send", torch.ones(1), after), ("recv", torch.ones(1), before))
        wait_for([sent, received])

    on_gpus(3, body, vendor, backend)


def test_a_first_batch_needs_no_other_rank():
    def body(rank, cuda):
        values = cuda.tensor(rank + 7)
        if 0 < rank < 3:
            wait_for(cuda.batch(("recv", values, rank - 1)))
        if rank < 2:
            wait_for(cuda.batch(("send", values, rank + 1)))
        assert rank == 3 or (values.on_device.tolist() == [7] and cuda.threads_with_device)

    on_gpus(4, body)


@pytest.mark.parametrize("mode", ["0", "1"])
def test_the_future_of_a_receive_holds_up_neither_the_caller_nor_its_stream(mode):
    def body(rank, cuda):
        for _ in "connecting", "connected":
            got = [cuda.tensor(9), cuda.tensor(9)]
            futures = [work.get_future() for work in [cuda.backend.recv([tensor], 1 - rank, 0) for tensor in got]]
            futures.append(cuda.batch(("recv", cuda.tensor(9), 1 - rank))[0].get_future())
            assert cuda.main.is_idle() and cuda.main not in cuda.streams_of_futures
            wait_for([cuda.backend.send([cuda.tensor(value)], 1 - rank, 0) for value in range(3)])
            torch.futures.wait_all(futures)
            for stream in cuda.streams_of_futures:
                stream.record_event().synchronize()
            assert [tensor.on_device.tolist() for tensor in got] == [[0], [1]]
            cuda.streams_of_futures.clear()

    on_gpus(2, body, TORCH_NCCL_ASYNC_ERROR_HANDLING=mode)


def test_the_callback_of_a_collective_runs_in_its_turn_when_errors_are_handled():
    def body(rank, cuda):
        values, order = cuda.tensor(1), []
        for turn in range(2):
            time.sleep(0.2 * rank)
            cuda.backend.allreduce([values]).get_future().then(lambda _, turn=turn: order.append(turn))
            assert order == list(range(turn + 1))

    on_gpus(2, body, TORCH_NCCL_ASYNC_ERROR_HANDLING="0")


@pytest.mark.parametrize("first_batched", [(), (0,), (0, 1)])
def test_a_batch_matches_single_calls_as_in_a_pipeline(first_batched):
    def body(rank, cuda):
        for turn, batched in enumerate([first_batched, (0,), (1,), (), (0, 1)]):
            got = cuda.tensor(9)
            transfers = [("send", cuda.tensor(turn), 1 - rank), ("recv", got, 1 - rank)][:: 1 - 2 * rank]
            if rank in batched:
                wait_for(cuda.batch(*transfers))
            else:
                for name, tensor, peer in transfers:
                    getattr(cuda.backend, name)([tensor], peer, 0).wait()
            assert got.on_device.tolist() == [turn]

    on_gpus(2, body)


def test_tags_and_receives_from_any_rank_work():
    def body(rank, cuda):
        if rank > 0:
            for value, tag in [(rank, 0), (10 * rank, 0), (100 * rank, 7)][: 3 if rank == 1 else 1]:
                cuda.backend.send([cuda.tensor(value)], 0, tag).wait()
                if rank == 1:
                    store().wait(["one has come"])
            return
        first, second, third, tagged = (cuda.tensor(0) for _ in range(4))
        work = cuda.backend.recv_anysource([first], 0)
        work.wait()
        assert first.on_device.tolist() == [work.source_rank()]
        works = [cuda.backend.recv_anysource([second], 0), cuda.backend.recv([third], 1, 0)]
        works[0].wait()
        store().set("one has come", "")
        works[1].wait()
        cuda.backend.recv([tagged], 1, 7).wait()
        received = [tensor.on_device.tolist() for tensor in (second, third, tagged)]
        assert received == [[3 - work.source_rank()], [10], [100]]

    on_gpus(3, body)


def test_a_gpu_tensor_that_meets_a_cpu_tensor_is_a_mismatch():
    def body(rank, cuda):
        with pytest.raises(anyccl.Mismatch):
            cuda.backend.send([cuda.tensor(1)], 1, 0).wait() if rank == 0 else dist.recv(torch.zeros(1), 0)

    on_gpus(2, body)


def test_a_send_that_nobody_waits_for_arrives():
    def body(rank, cuda):
        values = cuda.tensor(rank + 5)
        if rank == 0:
            cuda.backend.send([values], 1, 0)
        else:
            time.sleep(0.5)
            cuda.backend.recv([values], 0, 0).wait()
            assert values.on_device.tolist() == [5]

    on_gpus(2, body)


def leave_a_call_pending(rank, cuda, group):
    """Starts a call in `group`, whose other rank then dies. Returns the call's tensor and work."""
    values = cuda.tensor(1)
    group._devices = ["cpu", "cuda"]
    group.allreduce([values]).wait()
    values.on_device.tolist()
    if rank == 2:
        store().wait(["pending"])
        die()
    work = group.allreduce([values])
    store().set("pending", "")
    return values, work


def test_a_failure_ends_the_process_before_it_can_use_garbage(tmp_path, capfd):
    def body(rank, cuda):
        group = dist.new_group([1, 2])
        if rank > 0:
            values, work = leave_a_call_pending(rank, cuda, backend_of(group))
            work.wait()
            (tmp_path / "checkpoint").write_text(str(values.on_device.tolist()))

    with pytest.raises(AssertionError, match="^rank 1: it died"):
        on_gpus(3, body, victim=2)
    said = capfd.readouterr().err
    assert "global rank 1 ends" in said and "global rank 2 is at fault" in said and not list(tmp_path.iterdir())


@pytest.mark.parametrize("variable", ["TORCH_NCCL_ASYNC_ERROR_HANDLING=0", "TORCH_NCCL_BLOCKING_WAIT=1"])
def test_a_program_that_handles_errors_gets_them_from_every_group(variable):
    def body(rank, cuda):
        failing, alone = dist.new_group([1, 2]), dist.new_group([1])
        if rank == 0:
            return
        _, work = leave_a_call_pending(rank, cuda, backend_of(failing))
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
    def body(rank, cuda):
        values, options = cuda.tensor(1), SimpleNamespace(**vars(BLOCKING))
        cuda.backend.allreduce([values], options)
        options.reduceOp = [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank]
        with pytest.raises(anyccl.Mismatch, match="max"):
            cuda.backend.allreduce([values], options)

    on_gpus(2, body, TORCH_NCCL_ASYNC_ERROR_HANDLING="2")
