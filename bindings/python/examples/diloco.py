"""Training at several sites that synchronise rarely, in the manner of DiLoCo (Douillard et al., arXiv:2311.08105).

Each rank is a site, and trains alone for many steps. The sites then average how far their weights have moved, and an
outer optimiser takes that for a gradient. With int8, the links carry a quarter of the model once in STEPS_ALONE steps.

usage: torchrun --nnodes 2 --rdzv-endpoint HOST:29400 --rdzv-backend c10d diloco.py
"""

import anyccl.torch
import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector, vector_to_parameters

ROUNDS, STEPS_ALONE = 12, 25

dist.init_process_group("anyccl")
# All sites start from the same weights, and then draw their own data.
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
truth = torch.randn(32, 1) / 4
torch.manual_seed(1 + dist.get_rank())

shared = parameters_to_vector(model.parameters()).detach()
residual = torch.zeros_like(shared)
inner = torch.optim.AdamW(model.parameters(), lr=1e-3)
outer = torch.optim.SGD([shared], lr=0.7, momentum=0.5, nesterov=True)

for round_number in range(ROUNDS):
    for _ in range(STEPS_ALONE):
        inputs = torch.randn(64, 32)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs @ truth)
        inner.zero_grad()
        loss.backward()
        inner.step()

    shared.grad = shared - parameters_to_vector(model.parameters()).detach()
    # All sites get the same bits, so their shared weights never drift apart.
    anyccl.torch.all_reduce(shared.grad, dist.ReduceOp.AVG, compress="int8", residual=residual)
    outer.step()
    vector_to_parameters(shared.clone(), model.parameters())
    if dist.get_rank() == 0:
        print(f"round {round_number}: loss {loss.item():.4f}")

dist.destroy_process_group()
