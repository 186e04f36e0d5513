"""What torch builds around a backend: the compiler, its tools for debugging, and the choice of backends and settings."""

import json
import logging
import os
import time
from datetime import timedelta

import anyccl
import pytest
from support import TIMEOUT, die, in_processes
from torch_support import (
    HAS_PYTHON_BACKENDS,
    SHORT_TIMEOUT,
    backend_of,
    dist,
    in_group,
    join,
    needs_torch,
    same,
    store,
    torch,
)

import torch._dynamo  # isort: skip (imported here, so that the forked ranks need not import it)


def ring(values):
    received, rank = torch.empty_like(values), dist.get_rank()
    for step in (dist.send, dist.recv) if rank else (dist.recv, dist.send):
        step(values if step is dist.send else received, 1 - rank)
    values.copy_(received)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda values: dist.barrier(), [3, 5]),
        (lambda values: dist.broadcast(values, 1), [5, 5]),
        (lambda values: dist.reduce(values, 1), [3, 7]),
        (ring, [5, 3]),
        (lambda values: dist.all_reduce(values, async_op=True).wait(), [7, 7]),
        (lambda values: dist.all_reduce(values, async_op=True).get_future().wait(), [7, 7]),
        (lambda values: dist.all_reduce(values), [7, 7]),
    ],
    ids=["barrier", "broadcast", "reduce", "send and recv", "async", "future", "all_reduce"],
)
def test_compiled_functions(call, expected):
    def body(rank):
        graphs = []

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
        def step(values):
            values = values * 2
            call(values)
            return values + 1

        for _ in range(3):
            same(step(torch.tensor([rank + 1.0])), [expected[rank]])
        traces = [node.meta.get("stack_trace") or "" for graph in graphs for node in graph.graph.nodes]
        assert graphs and not any("anyccl/_torch" in trace for trace in traces)

    in_group(2, body)


def test_sequence_numbers_are_those_on_gloo():
    def body(rank):
        group, values, numbers = dist.new_group(), torch.ones(1), []
        for call in (
            lambda: None,
            lambda: dist.all_reduce(values, group=group),
            lambda: dist.broadcast(values, 0, group, async_op=True).wait(),
            lambda: (dist.recv if rank else dist.send)(values, 1 - rank, group),
        ):
            call()
            numbers.append(group._get_sequence_number_for_group())
        return numbers

    assert in_group(2, body) == in_group(2, body, "gloo") == [[0, 1, 2, 3]] * 2


@needs_torch(2, 14)
@pytest.mark.parametrize("is_waiting_for_all", [False, True])
def test_monitored_barrier_names_the_late_ranks(is_waiting_for_all):
    def body(rank):
        dist.monitored_barrier()
        if rank >= 2:
            return store().wait(["0", "1"])
        late = "Ranks 2, 3" if is_waiting_for_all else "Rank 2"
        with pytest.raises(anyccl.Error, match="successfully reached" if rank else f"{late} failed to pass"):
            dist.monitored_barrier(timeout=timedelta(seconds=2), wait_all_ranks=is_waiting_for_all)
        store().set(str(rank), "")

    in_group(4, body)


@needs_torch(2, 14)
def test_monitored_barrier_names_a_dead_rank_before_a_late_one():
    def body(rank):
        dist.barrier()
        if rank > 0:
            return die() if rank == 2 else store().wait(["over"])
        with pytest.raises(anyccl.PeerLost, match="Rank 2 failed to pass"):
            dist.monitored_barrier()
        store().set("over", "")

    in_group(3, body, victim=2)


@needs_torch(2, 16)
def test_comm_debug_mode():
    from torch.distributed.tensor.debug import CommDebugMode

    def body(_):
        with CommDebugMode() as mode:
            dist.all_reduce(values := torch.ones(2, 2))
            dist.broadcast(values.T, 0)
        assert mode.get_comm_counts() == {torch.ops.c10d.allreduce_: 1, torch.ops.c10d.broadcast_: 1}
        same(values, [[2, 2]] * 2)

    in_group(2, body)


@needs_torch(2, 16)
def test_the_flight_recorder_tells_a_finished_call_from_a_stuck_one():
    def entries():
        trace = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(backend="anyccl"))
        return [(entry["profiling_name"], entry["state"]) for entry in trace["entries"]]

    def body(rank):
        dist.all_reduce(values := torch.ones(1))
        (dist.recv if rank else dist.send)(values, 1 - rank)
        if rank == 1:
            store().wait(["seen"])
            return dist.barrier()
        dist.barrier(async_op=True)
        assert entries() == [
            ("anyccl:all_reduce", "completed"),
            ("anyccl:send 0->1", "completed"),
            ("anyccl:barrier", "scheduled"),
        ]
        store().set("seen", "")
        deadline = time.monotonic() + TIMEOUT
        while entries()[-1][1] != "completed":
            assert time.monotonic() < deadline

    in_group(2, body)


@needs_torch(2, 16)
def test_debug_level_detail_compares_shapes():
    def body(rank, folder):
        os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
        dist.set_debug_level_from_env()
        join(rank, 2, folder)
        assert backend_of().wrapped_pg.name() == "anyccl"
        for call in dist.all_reduce, torch.ops.anyccl.all_reduce_:
            call(values := torch.ones(1))
            same(values, [2])
            with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
                call(torch.ones([(2, 3), (3, 2)][rank]))

    in_processes(2, body)


@needs_torch(2, 16)
def test_split_group():
    def body(rank):
        group = dist.split_group(split_ranks=[[2, 0], [1]])
        if rank == 3:
            assert group is dist.GroupMember.NON_GROUP_MEMBER
        else:
            dist.all_gather_into_tensor(ranks := torch.zeros(group.size()), torch.tensor([float(rank)]), group)
            same(ranks, dist.get_process_group_ranks(group))
            assert backend_of(group).name() == "anyccl"

    in_group(4, body)


@pytest.mark.parametrize("names", [("anyccl", "nccl"), ("anyccl", "gloo"), ("gloo", "anyccl")], ids=",".join)
def test_a_backend_for_each_device(names):
    def body(rank, folder):
        choice = "cpu:{},cuda:{}".format(*names)
        if not HAS_PYTHON_BACKENDS:
            with pytest.raises(anyccl.Unsupported, match=choice):
                join(rank, 2, folder, choice)
            return
        if "nccl" in names:
            # Torch's own NCCL backend cannot be made without a GPU, so Gloo takes its name.
            kind = dist.ProcessGroup.BackendType.NCCL
            dist.Backend.register_backend("nccl", dist.ProcessGroupGloo, devices=["cuda"], _backend_type=kind)
        join(rank, 2, folder, choice)
        assert [backend_of(device=kind).name() == "anyccl" for kind in ("cpu", "cuda")] == [
            n == "anyccl" for n in names
        ]
        for _ in range(2):
            dist.all_reduce(values := torch.ones(1))
            torch.ops.anyccl.all_reduce_(values)
            same(values, [4])
        # anyccl has carried the calls on the CPU if that is its device, and none otherwise.
        ours = backend_of(device="cpu" if names[0] == "anyccl" else "cuda")
        assert ours._get_sequence_number_for_group() == (4 if names[0] == "anyccl" else 0)

    in_processes(2, body)


def test_a_second_custom_backend_is_refused():
    def body(rank, folder):
        dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cuda"])
        with pytest.raises(anyccl.Unsupported, match="cpu:anyccl,cuda:other"):
            join(rank, 1, folder, "cpu:anyccl,cuda:other")

    in_processes(1, body)


def test_a_group_takes_only_the_devices_that_it_was_made_for():
    def body(_):
        with pytest.raises(RuntimeError, match="cpu"):
            dist.all_reduce(torch.ones(1))

    in_group(1, body, "cuda:anyccl")


def test_variables_that_torch_ignores():
    def body(rank, folder):
        os.environ.update(MASTER_PORT="0", MASTER_ADDR="no such host", LOCAL_RANK="-1", RANK="x", WORLD_SIZE="0")
        join(rank, 2, folder)
        dist.barrier()

    in_processes(2, body)


def test_gloos_interface_counts_unless_ours_is_set():
    def body(rank, folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "missing0,lo"
        os.environ["ANYCCL_INTERFACE"] = "lo"
        join(rank, 2, folder)
        del os.environ["ANYCCL_INTERFACE"]
        if rank == 0:
            with pytest.raises(anyccl.Unavailable, match="missing0"):
                dist.new_group()

    in_processes(2, body)


@pytest.mark.parametrize("source", ["variable", "file"])
def test_a_setting_has_its_effect_or_says_that_it_has_none(source):
    def body(rank, folder):
        if source == "file":
            os.environ["ANYCCL_CONFIG"] = path = f"{folder}/{rank}.toml"
            with open(path, "w") as file:
                file.write("timeout = 3\ndevice = 'cuda:7'\nbackend = 'nccl'")
        else:
            os.environ.update(ANYCCL_TIMEOUT="3", ANYCCL_DEVICE="cuda:7", ANYCCL_BACKEND="nccl")
        warnings = []
        logging.getLogger("anyccl").addFilter(lambda record: warnings.append(record.getMessage().lower()))
        join(rank, 2, folder, timeout=None)
        assert len(warnings) == 1 and "device has no effect" in warnings[0]
        patient = dist.new_group(timeout=SHORT_TIMEOUT * 1000)
        assert len(warnings) == 2 and "timeout has no effect" in warnings[1]
        if rank == 0:
            with pytest.raises(anyccl.Timeout, match="rank 1"):
                dist.barrier()
        dist.barrier(patient)

    in_processes(2, body)
