"""All 64 rows are trained on, although only some of them fit in memory at once."""

import resource
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from accum_impls import Objective, token_normalized, with_oom_backoff


def summed_loss(model, batch):
    return F.mse_loss(model(batch), batch.sin(), reduction="sum")


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 512), nn.Tanh(), nn.Linear(512, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
objective = Objective(summed_loss, torch.numel)
batch = torch.randn(64, 2048, 1)  # its activations take 1 GiB
accumulate = with_oom_backoff(token_normalized)

accumulate(model, [batch[:1]], objective)  # torch starts its threads before memory gets short
optimizer.zero_grad()
in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, resource.RLIM_INFINITY))

for _ in range(3):
    result = accumulate(model, [batch], objective)
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {result.loss:.3f}")
print(f"{accumulate.rows} rows at a time")
