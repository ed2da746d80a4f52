"""Exact accumulation under FSDP2: `torchrun --standalone --nproc-per-node 2 sharded.py`.

The ranks hold different numbers of rows, and so of micro-batches.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

from accum_impls import Objective, split, token_normalized


def summed_loss(model, batch):
    return F.mse_loss(model(batch), batch.flip(1), reduction="sum")


on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
rank = dist.get_rank()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)).to(device)
for unit in (model[0], model[2], model):
    fully_shard(unit)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
objective = Objective(summed_loss, torch.numel)

torch.manual_seed(1 + rank)
for _ in range(10):
    batch = torch.randn(10 + 7 * rank, 16, device=device)
    # With sync_each only a shard of the gradient is kept, and k times as much is sent.
    result = token_normalized(model, split(batch, 4), objective, sync_each=True)
    optimizer.step()
    optimizer.zero_grad()  # once a window, never between micro-batches
    if rank == 0:
        print(f"loss {result.loss:.3f}")
dist.destroy_process_group()
