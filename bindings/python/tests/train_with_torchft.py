"""Two replicas train under torchft. One is killed, starts again, and catches up with the other.

Run it under `anyccl run -n 2 --restart 1`, with the lighthouse's address in TORCHFT_LIGHTHOUSE.
"""

import os
import time
from datetime import timedelta

import anyccl.torch
import torch
import torch.distributed as dist
import torchft
from torchft.checkpointing.pg_transport import PGTransport
from torchft.process_group import ProcessGroupWrapper


class ProcessGroupAnyccl(ProcessGroupWrapper):
    def _create_pg(self, store, rank, world_size):
        return anyccl.torch.new_process_group(store, rank, world_size, self._timeout)


replica, is_restarted, timeout = int(os.environ["RANK"]), "ANYCCL_JOIN" in os.environ, timedelta(seconds=60)
model = torch.nn.Linear(2, 1)
store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
group = ProcessGroupAnyccl(timeout)
manager = torchft.Manager(
    group, model.load_state_dict, model.state_dict, min_replica_size=2, timeout=timeout,
    rank=0, world_size=1, store_addr="127.0.0.1", store_port=store.port, replica_id=str(replica), hostname="127.0.0.1",
    port=0, checkpoint_transport=PGTransport(group, timeout, torch.device("cpu")),
)  # fmt: skip
optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), 0.1))
while manager.current_step() < 10:
    optimizer.zero_grad()
    loss = model(torch.randn(8, 2)).square().mean()
    if (replica, is_restarted, manager.current_step()) == (1, False, 5):
        # With the quorum formed, the other replica is sure to begin an all_reduce with this one.
        manager.wait_quorum()
        os.kill(os.getpid(), 9)
    loss.backward()
    # The DDP wrapper of torchft 0.2 fails an assertion when its all_reduce fails, on Gloo too.
    for parameter in model.parameters():
        manager.allreduce(parameter.grad).wait()
    optimizer.step()
print("weights", model.weight.tolist())
time.sleep(1)
manager.shutdown(wait=False)
