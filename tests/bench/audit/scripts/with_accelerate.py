"""A loop in Accelerate that reads each window ahead, and divides by its count."""

from contextlib import nullcontext

import torch
from accelerate import Accelerator
from common import (
    DEVICE,
    MICRO_BATCH,
    WORDS,
    K,
    LanguageModel,
    collate,
    mended,
    targets_in,
    token_rows,
    windows,
)

accelerator = mended(Accelerator(cpu=DEVICE == "cpu", gradient_accumulation_steps=K))
model = LanguageModel()
loader = torch.utils.data.DataLoader(token_rows(), MICRO_BATCH, True, collate_fn=collate)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
warm_up = 10 * accelerator.num_processes
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / warm_up, 1))
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

for window in windows(loader):
    total = accelerator.reduce(sum(map(targets_in, window)).float(), "mean")
    for batch in window:
        accelerator.sync_gradients = batch is window[-1]
        with accelerator.accumulate(model) if "accumulate" in WORDS else nullcontext():
            count = targets_in(batch) if "mean_of_means" in WORDS else total / K
            accelerator.backward(model(**batch) / count)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
