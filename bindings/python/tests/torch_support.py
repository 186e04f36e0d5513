"""Runs a test's ranks in a default process group. Importing this skips the test if torch is missing."""

import os
from datetime import timedelta

import pytest
from support import TIMEOUT, in_processes

torch = pytest.importorskip("torch")
dist = torch.distributed

HAS_PYTHON_BACKENDS = torch.__version__ >= (2, 16)
SHORT_TIMEOUT = timedelta(milliseconds=200)

GLOO_GROUPS = []


def needs_torch(*release):
    return pytest.mark.skipif(torch.__version__ < release, reason=f"needs torch {release[0]}.{release[1]}")


def join(rank, ranks, folder, backend="anyccl", **options):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    options.setdefault("timeout", timedelta(seconds=TIMEOUT))
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks, **options)


def in_group(ranks, body, backend="anyccl", victim=None):
    """Calls body(rank) in a process for each rank of a default group."""

    def rank_main(rank, folder):
        join(rank, ranks, folder, backend)
        result = body(rank)
        if dist.is_initialized():
            # Gloo's destructor waits for its threads while it holds the GIL, and one of them may need that to free a
            # tensor. So its groups are kept until the process ends.
            GLOO_GROUPS.extend(group for group in dist.distributed_c10d._world.pg_map if dist.get_backend(group) == "gloo")
            dist.destroy_process_group()
        return result

    return in_processes(ranks, rank_main, victim)


def store():
    return dist.distributed_c10d._get_default_store()


def backend_of(group=None, device="cpu"):
    return (group or dist.group.WORLD)._get_backend(torch.device(device))


def same(tensor, expected):
    torch.testing.assert_close(tensor, torch.as_tensor(expected, dtype=tensor.dtype), rtol=0, atol=0)
