"""DistributedDataParallel on anyccl: torchrun --standalone --nproc-per-node 2 ddp.py"""

import anyccl  # noqa: F401 (before torch 2.14, importing it registers the backend)
import torch
import torch.distributed as dist

dist.init_process_group("anyccl")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(200):
    inputs = torch.randn(32, 4)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs @ torch.tensor([[1.0], [2.0], [3.0], [4.0]]))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"rank {dist.get_rank()} learned", [round(weight, 2) for weight in model.module.weight[0].tolist()])
dist.destroy_process_group()
