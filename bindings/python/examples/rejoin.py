"""DDP that loses a rank, gets it back, and ends as if nothing had happened.

    anyccl run -n 3 --restart 1 -- python rejoin.py 100    # rank 1 kills itself at step 100

An anyccl communicator keeps track of who is in the job, and each of its generations gets a new process group.
"""

import os
import sys

import anyccl.torch
import torch
import torch.distributed as dist

STEPS, RANKS = 200, int(os.environ["WORLD_SIZE"])
FATAL_STEP = int(sys.argv[1]) if sys.argv[1:] and os.environ["RANK"] == "1" and "ANYCCL_JOIN" not in os.environ else None

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).double()
optimizer, step = torch.optim.Adam(model.parameters(), lr=0.01), 0


def loss_on(module: torch.nn.Module, step: int, rank: int, ranks: int) -> torch.Tensor:
    """Each step has the same batch, however many ranks share it."""
    inputs = torch.randn(60, 4, generator=torch.Generator().manual_seed(step), dtype=torch.float64)[rank::ranks]
    return (module(inputs) - inputs.sum(1, keepdim=True).sin()).square().sum() * ranks / 60


def train(comm: anyccl.Communicator) -> anyccl.Communicator | None:
    """Trains until the last step, or until the job has grown."""
    global step
    # A failed step may have finished on some ranks only, and a newcomer knows nothing. DDP itself sends the weights.
    step, state = comm.broadcast_object((step, optimizer.state_dict()), root=0)
    optimizer.load_state_dict(state)
    anyccl.torch.init_process_group(comm)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    while step < STEPS:
        if step == FATAL_STEP:
            os.kill(os.getpid(), 9)
        optimizer.zero_grad()
        loss_on(parallel, step, comm.rank, comm.size).backward()
        optimizer.step()
        step += 1
        # These steps are far shorter than real ones, so a job that lacks a rank gives it time to start.
        if comm.size < RANKS and (grown := comm.grow(wait=0.5)):
            return grown
    return None


comm: anyccl.Communicator | None = anyccl.connect()
while comm is not None:
    if comm.rank == 0:
        print(f"step {step} on {comm.size} ranks")
    try:
        comm = train(comm)
    except RuntimeError as error:
        # DDP turns the backend's exception into a plain RuntimeError.
        failure = error if isinstance(error, anyccl.Error) else anyccl.torch.failure()
        if not isinstance(failure, anyccl.PeerLost | anyccl.Timeout):
            raise
        print(f"going on without rank {failure.peer}")
        comm = comm.shrink()
    if dist.is_initialized():
        dist.destroy_process_group()
print(f"final loss {loss_on(model, STEPS, 0, 1):.9f}")
