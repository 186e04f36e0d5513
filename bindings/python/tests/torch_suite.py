"""Runs PyTorch's own backend suite on anyccl, and fails if Gloo passes a test that anyccl does not.

usage: python torch_suite.py [PART OF A NAME]...
"""

import multiprocessing
import os
import sys
import tempfile
import unittest
from concurrent.futures import ProcessPoolExecutor

import anyccl  # noqa: F401 (importing it registers the backend)
import torch

# The suite picks its tests by this name while it is imported, and reads it again as each one runs.
os.environ.update(BACKEND="gloo", WORLD_SIZE="3", INIT_METHOD="file://", OMP_NUM_THREADS="1")
os.environ.update(ANYCCL_INTERFACE="lo", GLOO_SOCKET_IFNAME="lo")

from torch.testing._internal.distributed import distributed_test

# Spawning would import torch three times for each test.
FORK = multiprocessing.get_context("fork")


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        distributed_test.INIT_METHOD = os.environ["INIT_METHOD"]
        self._start_processes(FORK.Process)

    def run_test(self, *arguments):
        backend = distributed_test.dist.group.WORLD._get_backend(torch.device("cpu"))
        assert getattr(backend, "wrapped_pg", backend).name() == os.environ["BACKEND"]
        super().run_test(*arguments)


class LikeGloo(str):
    """Some tests ask again whether the name is "gloo", to choose between CPU and GPU. Torch gets the plain string."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))


def outcome(name, backend):
    os.environ["BACKEND"], distributed_test.BACKEND = backend, LikeGloo(backend)
    result = unittest.TestResult()
    with tempfile.TemporaryFile("w+") as output:
        for descriptor in 1, 2:
            os.dup2(output.fileno(), descriptor)
        unittest.TestSuite([Suite(name)]).run(result)
    if not result.wasSuccessful():
        return "failed", "".join(text for _, text in result.errors + result.failures)
    return ("skipped", result.skipped[0][1]) if result.skipped else ("passed", "")


def main(wanted):
    names = unittest.TestLoader().getTestCaseNames(Suite)
    names = [name for name in names if not wanted or any(part in name for part in wanted)]
    # Most of a test's time goes in sleeping.
    with ProcessPoolExecutor(2 * os.cpu_count(), FORK) as pool:
        ours = dict(zip(names, pool.map(outcome, names, ["anyccl"] * len(names)), strict=True))
        rest = [name for name in names if ours[name][0] != "passed"]
        gloos = dict(zip(rest, pool.map(outcome, rest, ["gloo"] * len(rest)), strict=True))

    gloo_only = [name for name in rest if gloos[name][0] == "passed"]
    # Earlier releases refuse monitored_barrier for any backend that is not named gloo.
    exempt = [name for name in gloo_only if "monitored_barrier" in name and torch.__version__ < (2, 14)]
    for name in sorted(set(gloo_only) - set(exempt)):
        print(f"FAILED {name}: {ours[name][0]}\n{ours[name][1]}")
    both_fail = [name for name in rest if "failed" in (ours[name][0], gloos[name][0]) and name not in gloo_only]
    print(f"{len(names) - len(rest)} passed, and {len(gloo_only) - len(exempt)} that Gloo passes did not")
    both_skip = len(rest) - len(gloo_only) - len(both_fail)
    print(f"not counted: {len(exempt)} need monitored_barrier, {both_skip} skip on both")
    for name in both_fail:
        print(f"not counted: Gloo does not pass {name} either")
    return gloo_only != exempt or len(rest) == len(names)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
