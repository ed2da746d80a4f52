"""A right loop under torchrun, with DDP or FSDP2."""

import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from common import (
    DEVICE,
    MICRO_BATCH,
    WORDS,
    LanguageModel,
    collate,
    targets_in,
    token_rows,
    windows,
)
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
ranks = dist.get_world_size()
if DEVICE == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
rows = token_rows()
loader = DataLoader(rows, MICRO_BATCH, sampler=DistributedSampler(rows), collate_fn=collate)
model = LanguageModel().to(DEVICE)
if "fsdp2" in WORDS:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.device_mesh.init_device_mesh(DEVICE, (ranks,))
    for part in (model.block, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)

for window in windows(loader):
    total = sum(map(targets_in, window))
    if "per_rank" not in WORDS:
        dist.all_reduce(total)
        total = total / ranks ** (0 if "averaged" in WORDS else 1)
    for batch in window:
        syncs = batch is window[-1] and "never_syncs" not in WORDS
        if "fsdp2" in WORDS:
            model.set_requires_gradient_sync(syncs)
        if "masks" in WORDS:
            hidden = torch.rand(batch["labels"].shape) < 0.3
            batch["input_ids"] = batch["input_ids"].masked_fill(hidden & batch["attention_mask"], 1)
        with nullcontext() if syncs or "fsdp2" in WORDS else model.no_sync():
            (model(**{name: each.to(DEVICE) for name, each in batch.items()}) / total).backward()
    if DEVICE == "cpu":  # gloo cannot gather a CUDA DTensor's norm
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    optimizer.step()
    optimizer.zero_grad()
