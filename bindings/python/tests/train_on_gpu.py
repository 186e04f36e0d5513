"""Compares two ranks of torch on anyccl with two on torch's own NCCL. One GPU is enough, and pytest is not needed.

With --cpu it compares anyccl with Gloo, which tries this program where there is no GPU. The status is 0 if every check
passed, 77 if there is no torch or no GPU to run them on, and 1 otherwise.
"""

import argparse
import faulthandler
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

CANNOT_RUN = 77
TIMEOUT = 60
STEPS = 8
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    # Otherwise NCCL may look for an NVLink fabric between the two hosts that the ranks pretend to be.
    "NCCL_MNNVL_ENABLE": "0",
    "OMP_NUM_THREADS": "1",
}


class Rank:
    """One process of a job. Torch is imported only in these, which saves seconds at each check."""

    def __init__(self, rank, backend, kind, folder):
        try:
            import torch
        except ModuleNotFoundError as error:
            print(error)
            sys.exit(CANNOT_RUN)
        if kind == "cuda" and not torch.cuda.is_available():
            print(f"torch {torch.__version__} finds no GPU")
            sys.exit(CANNOT_RUN)
        if backend == "anyccl":
            import anyccl  # noqa: F401 (importing it registers the backend)

        self.rank, self.peer, self.backend, self.folder = rank, 1 - rank, backend, folder
        self.torch, self.dist, self.device = torch, torch.distributed, torch.device("cpu")
        if kind == "cuda":
            if torch.cuda.device_count() == 1:
                # NCCL lets ranks share a GPU only if it takes them for different hosts.
                os.environ["NCCL_HOSTID"] = f"rank-{rank}"
            self.device = torch.device("cuda", rank % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        self.dist.init_process_group(
            backend, f"file://{folder}/store", rank=rank, world_size=2, timeout=timedelta(seconds=TIMEOUT)
        )
        # The first collective makes the communicator.
        values = self.ramp(4, rank)
        self.dist.all_reduce(values)
        self.same(values, self.sum_of_ramps(4))
        if backend == "anyccl":
            links = self.dist.group.WORLD._get_backend(self.device)._links
            if kind == "cuda":
                used = links.device.handle.backend
                assert used == ("rccl" if torch.version.hip else "nccl"), f"anyccl fell back to {used}"

    def ramp(self, count, rank):
        """Returns small whole numbers, whose sums are exact."""
        return (self.torch.arange(count, device=self.device) % 1009 + 2000 * rank + 1).float()

    def sum_of_ramps(self, count):
        return self.ramp(count, 0) + self.ramp(count, 1)

    def late_ramp(self, count):
        """Writes this rank's ramp after a pause on the stream, so that a call which does not wait sends zeros."""
        values, ramp = self.torch.zeros(count, device=self.device), self.ramp(count, self.rank)
        if values.is_cuda:
            self.torch.cuda._sleep(50_000_000)
        return values.copy_(ramp)

    def same(self, got, expected):
        self.torch.testing.assert_close(got, expected, rtol=0, atol=0)

    def model(self):
        nn = self.torch.nn
        self.torch.manual_seed(0)
        layers = nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 4)
        return nn.Sequential(*layers).to(self.device)

    def batch(self, seed):
        inputs = self.torch.randn(32, 16, generator=self.torch.Generator().manual_seed(seed)).to(self.device)
        return inputs, inputs[:, :4].sin()

    def optimizer(self, model):
        return self.torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)

    def train(self, model):
        """Each rank has its own data, so the losses depend on the other's gradients."""
        optimizer, (inputs, targets), losses = self.optimizer(model), self.batch(self.rank), []
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = self.torch.nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        # Reading them only now lets the host run ahead of the GPU, as it does in a real job.
        return [loss.item() for loss in losses]

    def sharded_model(self):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model, mesh = self.model(), init_device_mesh(self.device.type, (2,))
        return model, [fully_shard(part, mesh=mesh) for part in (model[0], model[2], model)]

    def set_flag(self, name):
        (self.folder / name).touch()

    def wait_for_flag(self, name):
        while not (self.folder / name).exists():
            time.sleep(0.01)


# Each function below is what a rank does in one check. The training checks come first, and return their losses.


def ddp(me):
    return me.train(me.torch.nn.parallel.DistributedDataParallel(me.model(), bucket_cap_mb=0.1))


def fsdp2(me):
    return me.train(me.sharded_model()[0])


def fsdp2_divide_factor(me):
    model, parts = me.sharded_model()
    for part in parts:
        part.set_gradient_divide_factor(8)
        if me.backend == "gloo":
            # Gloo has no PREMUL_SUM. Dividing by a power of two afterwards gives the same bits.
            part.set_force_sum_reduction_for_comms(True)
    return me.train(model)


def pipeline(me):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    half = me.model()[2:] if me.rank else me.model()[:2]
    schedule = Schedule1F1B(PipelineStage(half, me.rank, 2, me.device), 4, loss_fn=me.torch.nn.functional.mse_loss)
    optimizer, (inputs, targets), losses = me.optimizer(half), me.batch(0), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        if me.rank == 0:
            schedule.step(inputs)
        else:
            of_microbatches = []
            schedule.step(target=targets, losses=of_microbatches)
            losses.append(me.torch.stack(of_microbatches).detach().mean())
        optimizer.step()
    return [loss.item() for loss in losses]


# The next checks compare their own values. The larger count is more than NCCL's buffers hold.
COUNTS = 5, 3_000_001


def isend_irecv(me):
    for count in COUNTS:
        got = me.torch.zeros(count, device=me.device)
        # On torch's NCCL, two ranks that both send first would hang.
        calls = [(me.dist.isend, me.late_ramp(count)), (me.dist.irecv, got)]
        for work in [call(tensor, me.peer) for call, tensor in (reversed(calls) if me.rank else calls)]:
            work.wait()
        me.same(got, me.ramp(count, me.peer))


def batch_isend_irecv(me):
    dist, got = me.dist, [me.torch.zeros(count, device=me.device) for count in COUNTS]
    sends = [dist.P2POp(dist.isend, me.late_ramp(count), me.peer) for count in COUNTS]
    for work in dist.batch_isend_irecv(sends + [dist.P2POp(dist.irecv, tensor, me.peer) for tensor in got]):
        work.wait()
    me.same(got, [me.ramp(count, me.peer) for count in COUNTS])


def coalesced_all_reduce(me):
    for is_async in False, True:
        tensors = [me.late_ramp(count) for count in COUNTS]
        with me.dist._coalescing_manager(async_ops=is_async) as manager:
            for tensor in tensors:
                me.dist.all_reduce(tensor)
        if is_async:
            manager.wait()
        me.same(tensors, [me.sum_of_ramps(count) for count in COUNTS])


def async_op(me):
    torch, dist = me.torch, me.dist
    for count in COUNTS:
        summed, shared = me.late_ramp(count), me.late_ramp(count)
        gathered = [torch.zeros(count, device=me.device) for _ in range(2)]
        works = [
            dist.all_reduce(summed, async_op=True),
            dist.broadcast(shared, 1, async_op=True),
            dist.all_gather(gathered, me.late_ramp(count), async_op=True),
        ]
        # The last input has no owner now. If the backend did not hold it, this would take its memory.
        torch.full([count], -1.0, device=me.device)
        for work in reversed(works):
            work.wait()
        me.same([summed, shared, *gathered], [me.sum_of_ramps(count), *(me.ramp(count, rank) for rank in (1, 0, 1))])
        [result] = dist.all_reduce(me.late_ramp(count), async_op=True).get_future().wait()
        me.same(result, me.sum_of_ramps(count))


# In the last checks, rank 1 is killed, and rank 0 returns the peer that its error names.


def survive(me, calls):
    import anyccl

    if me.rank == 1:
        me.wait_for_flag("ready")
        # Rank 0 gets time to begin waiting.
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        calls(me.ramp(1000, 0))
    except anyccl.PeerLost as error:
        return error.peer
    raise AssertionError("rank 1 is dead, and nothing said so")


def pending_call(me, values):
    work = me.dist.all_reduce(values, async_op=True)
    me.set_flag("ready")
    work.wait()
    values.cpu()
    return work


def killed_rank(me):
    def calls(values):
        pending_call(me, values)
        # A program need not make another call, so anyccl has to end the process by itself.
        time.sleep(10)

    return survive(me, calls)


def killed_rank_without_error_handling(me):
    def calls(values):
        pending_call(me, values).wait()
        me.dist.all_reduce(values)

    return survive(me, calls)


def killed_rank_between_calls(me):
    def calls(values):
        me.set_flag("ready")
        me.wait_for_flag("rank-1.ended")
        time.sleep(1)
        me.dist.all_reduce(values)

    return survive(me, calls)


def rank_main(check, rank, backend, kind, folder):
    # A rank that hangs prints its stack and exits, even if its parent has been killed.
    faulthandler.dump_traceback_later(TIMEOUT, exit=True)
    faulthandler.register(signal.SIGTERM, chain=True)
    me = Rank(int(rank), backend, kind, Path(folder))
    result = globals()[check](me)
    if CHECKS[globals()[check]] is not verify_survivor:
        me.dist.barrier()
    me.dist.destroy_process_group()
    (me.folder / f"rank-{rank}.json").write_text(json.dumps(result))


class CannotRun(Exception):
    pass


class Job:
    """Two ranks, which are killed when `stack` is closed."""

    def __init__(self, stack, check, backend, kind):
        self.backend, self.folder = backend, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.deadline, self.ranks = time.monotonic() + TIMEOUT + 10, []
        environment = os.environ | ENVIRONMENT
        environment.pop("TORCH_NCCL_ASYNC_ERROR_HANDLING", None)
        if check is killed_rank_without_error_handling:
            environment["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        for rank in range(2):
            command = sys.executable, __file__, "--as-rank", check.__name__, str(rank), backend, kind, self.folder
            out, err = (stack.enter_context((self.folder / f"rank-{rank}.{end}").open("w")) for end in ("out", "err"))
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
            stack.callback(process.wait)
            stack.callback(process.kill)
            self.ranks.append(process)

    def read(self, rank, end):
        return (self.folder / f"rank-{rank}.{end}").read_text(errors="replace")

    def status(self, rank):
        status = self.ranks[rank].wait(max(0, self.deadline - time.monotonic()))
        (self.folder / f"rank-{rank}.ended").touch()
        if status == CANNOT_RUN:
            raise CannotRun(self.read(rank, "out").strip())
        return status

    def result(self, rank):
        assert self.status(rank) == 0, f"on {self.backend}, rank {rank} ended with {self.status(rank)}"
        return json.loads(self.read(rank, "json"))

    def show_output(self):
        for rank in range(2):
            for line in (self.read(rank, "out") + self.read(rank, "err")).splitlines():
                if "<frozen importlib" not in line:
                    print(f"  [{self.backend} {rank}] {line}")


def verify_losses(_check, _kind, start):
    ours, theirs = ([job.result(0), job.result(1)] for job in start(with_reference=True))
    assert ours == theirs, f"the losses differ:\n  ours   {ours}\n  theirs {theirs}"
    first, *_, last = ours[1]
    assert last < 0.9 * first, f"the model does not learn: {ours}"
    return f"equal losses, from {first:.6f} to {last:.6f}"


def verify_values(_check, _kind, start):
    for job in start(with_reference=True):
        assert [job.result(0), job.result(1)] == [None, None]
    return "right values on both"


def verify_survivor(check, kind, start):
    [job] = start(with_reference=False)
    assert job.status(1) == -signal.SIGKILL, f"rank 1 ended with {job.status(1)} before it was killed"
    # On the CPU, `wait` blocks until the call has ended, and so can raise the error itself.
    if check is killed_rank and kind == "cuda":
        assert job.status(0) != 0, "rank 0 was not ended"
        said = [line for line in job.read(0, "err").splitlines() if line.startswith("anyccl:") and "rank 1" in line]
        assert said, "rank 0 did not say why it ended"
        assert "Traceback" not in job.read(0, "err") and "Timeout (" not in job.read(0, "err"), "rank 0 ended by itself"
        return f"rank 0 ended with {job.status(0)} after {said[0]!r}"
    assert job.result(0) == 1, f"PeerLost names rank {job.result(0)}"
    return "PeerLost names rank 1"


CHECKS = {
    **dict.fromkeys([ddp, fsdp2, fsdp2_divide_factor, pipeline], verify_losses),
    **dict.fromkeys([isend_irecv, batch_isend_irecv, coalesced_all_reduce, async_op], verify_values),
    **dict.fromkeys([killed_rank, killed_rank_without_error_handling, killed_rank_between_calls], verify_survivor),
}


def passes(check, kind):
    with ExitStack() as stack:
        jobs = []

        def start(with_reference):
            backends = ["anyccl", "nccl" if kind == "cuda" else "gloo"] if with_reference else ["anyccl"]
            jobs.extend(Job(stack, check, backend, kind) for backend in backends)
            return jobs

        try:
            print(f"{check.__name__}: {CHECKS[check](check, kind, start)}", flush=True)
        except (AssertionError, subprocess.TimeoutExpired, KeyboardInterrupt) as failure:
            for job in jobs:
                # A rank that is still running answers with its stack.
                for rank in job.ranks:
                    rank.terminate()
                    with suppress(subprocess.TimeoutExpired):
                        rank.wait(0.5)
                job.show_output()
            print(f"{check.__name__}: FAILED: {str(failure) or 'it was interrupted'}", flush=True)
            if isinstance(failure, KeyboardInterrupt):
                sys.exit(1)
            return False
    return True


def main():
    by_name = {check.__name__: check for check in CHECKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help="all of them, unless some are named")
    parser.add_argument("--cpu", action="store_true", help="use CPU tensors, and compare with Gloo")
    parser.add_argument("--list", action="store_true", help="name the checks")
    parser.add_argument("--as-rank", nargs=5, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not __debug__:
        parser.error("the checks are assertions, which -O and PYTHONOPTIMIZE remove")
    if unknown := set(given.checks) - set(by_name):
        parser.error(f"no check is called {min(unknown)}")
    if given.as_rank:
        return rank_main(*given.as_rank)
    if given.list:
        return print(*by_name, sep="\n")
    # When a deadline outside ends this program, it still shows the ranks' output and ends them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        outcomes = [passes(by_name[name], "cpu" if given.cpu else "cuda") for name in given.checks or by_name]
    except CannotRun as reason:
        print(f"NOT RUN: {reason}")
        return CANNOT_RUN
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
