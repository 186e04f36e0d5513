import os
from datetime import timedelta

import pytest
from support import PATIENCE, in_processes

torch = pytest.importorskip("torch")
dist = torch.distributed


def in_group(ranks, body, backend="anyccl", victim=None):
    """Calls body(rank) in a process for each rank of a default group."""

    def rank_main(rank, folder):
        os.environ.update(ANYCCL_INTERFACE="lo", GLOO_SOCKET_IFNAME="lo")
        torch.set_num_threads(1)
        place = {"init_method": f"file://{folder}/store", "rank": rank, "world_size": ranks}
        dist.init_process_group(backend, timeout=timedelta(seconds=PATIENCE), **place)
        result = body(rank)
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    return in_processes(ranks, rank_main, victim)


def same(tensor, expected):
    torch.testing.assert_close(tensor, torch.as_tensor(expected, dtype=tensor.dtype), rtol=0, atol=0)
