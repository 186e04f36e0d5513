"""Process groups that lose ranks and get them back."""

import sys
from datetime import timedelta

import anyccl
import pytest
from support import EXAMPLES, TIMEOUT, die, in_processes, program, run
from torch_support import dist, in_group, join, needs_torch, same, torch

import anyccl.torch  # isort: skip (it needs torch)
import torch._dynamo  # isort: skip (imported here, so that the forked ranks need not import it)


def total(value, group=None):
    dist.all_reduce(tensor := torch.tensor([value]), group=group)
    return tensor.item()


@needs_torch(2, 10)
@pytest.mark.parametrize("flags", [0, 1], ids=["default", "abort"])
@pytest.mark.parametrize("victim", [0, 2])
def test_ddp_goes_on_after_shrink_group(victim, flags):
    def body(rank):
        model, inputs = torch.nn.Linear(1, 1, bias=False), torch.tensor([[rank + 1.0]])
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        assert anyccl.torch.failure() is None
        loss = parallel(inputs).sum()
        dist.barrier()
        if rank == victim:
            die()
        with pytest.raises(RuntimeError, match=f"rank {victim}"):
            loss.backward()
        assert isinstance(failure := anyccl.torch.failure(), anyccl.PeerLost) and failure.peer == victim

        assert dist.shrink_group([failure.peer], shrink_flags=flags) is dist.group.WORLD
        assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (rank - (rank > victim), 3, "anyccl")
        model.zero_grad()
        shrunk = torch.nn.parallel.DistributedDataParallel(model)
        shrunk(inputs).sum().backward()
        torch.testing.assert_close(model.weight.grad.item(), (9 - victim) / 3)
        pair = dist.new_group([1, 2])
        assert dist.get_rank() == 0 or total(1, pair) == 2
        dist.barrier()

    in_group(4, body, victim=victim)


@needs_torch(2, 10)
def test_a_sub_group_shrinks_and_keeps_its_global_ranks():
    def body(rank):
        group = dist.new_group([1, 2, 3])
        if rank >= 2:
            shrunk = dist.shrink_group([0], group)
            assert dist.get_process_group_ranks(shrunk) == [2, 3]
            dist.broadcast(value := torch.tensor([rank]), 3, shrunk)
            same(value, [3])
        elif rank == 1:
            dist.destroy_process_group(group)
        assert total(1) == 4

    in_group(4, body)


@needs_torch(2, 16)
def test_reconfigure():
    def body(rank, folder):
        join(rank, 3, folder, enable_reconfigure=True)
        assert dist._supports_reconfigure()
        with pytest.raises(anyccl.InvalidArgument, match="reconfigure"):
            total(1)
        store = dist.FileStore(f"{folder}/handles")
        store.set(str(rank), dist._get_reconfigure_handle())
        handles = [store.get(str(each)).decode() for each in range(3)]
        for uuid, members in enumerate([[0, 1], [2, 1, 0], [1, 2]]):
            if rank in members:
                dist._reconfigure(uuid, [handles[each] for each in members]).wait()
                assert (dist.get_rank(), dist.get_world_size()) == (members.index(rank), len(members))
                model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
                model(torch.tensor([[float(rank)]])).sum().backward()
                assert model.module.weight.grad.item() == sum(members) / len(members)
            elif uuid == 2:
                die()
        dist._reconfigure(9, set(handles[1:])).wait()
        assert total(dist.get_rank()) == 1
        with pytest.raises(anyccl.InvalidArgument, match="uuid 9 has been used"):
            dist._reconfigure(9, handles)
        dist.destroy_process_group()

    in_processes(3, body, victim=0)


def test_a_process_group_from_a_communicator():
    def body(rank, folder):
        comm = anyccl.connect(rank=rank, world_size=3, rendezvous=f"file://{folder}", interface="lo", timeout=TIMEOUT)
        anyccl.torch.init_process_group(comm.split(0, -rank), timeout=timedelta(seconds=TIMEOUT))
        assert (dist.get_rank(), total(1)) == (2 - rank, 3)
        pair = dist.new_group([0, 2])
        assert rank == 1 or total(rank, pair) == 2
        comm.barrier()
        dist.destroy_process_group()

    in_processes(3, body)


def test_ddp_gets_a_killed_rank_back_and_reaches_the_same_loss():
    def train(*options):
        return run(program("anyccl"), "run", *options[:-1], "--", sys.executable, EXAMPLES / "rejoin.py", *options[-1])

    [undisturbed] = [line.split()[-1] for line in train("-n", "1", []).splitlines() if "final loss" in line]
    output = train("-n", "3", "--restart", "1", ["100"])
    assert output.count("going on without rank 1") == 2 and "step 100 on 2 ranks" in output, output
    assert output.count("on 3 ranks") == 2 and output.count(f"final loss {undisturbed}") == 3, output
