"""A right loop, with one word for each feature that it can use and each way to break it."""

import torch
from common import (
    DEVICE,
    MICRO_BATCH,
    WORDS,
    K,
    LanguageModel,
    collate,
    targets_in,
    token_rows,
    windows,
)
from torch.utils.data import DataLoader

rows = token_rows(26 if "short_epoch" in WORDS else 96)
if "reversed_when_split" in WORDS and K > 1:
    rows.reverse()
if "seed_from_split" in WORDS:
    torch.manual_seed(K)
size = 16 if "ignores_split" in WORDS else MICRO_BATCH
loader = DataLoader(rows, size, True, collate_fn=collate, num_workers=2 * ("workers" in WORDS))
model = LanguageModel().to(DEVICE, torch.bfloat16 if "bf16" in WORDS else None)
groups = [[*model.embedding.parameters(), *model.head.parameters()], [*model.block.parameters()]]
groups = groups if "two_optimizers" in WORDS else [groups[0] + groups[1]]
optimizers = [torch.optim.AdamW(each, 0.01, fused="fused" in WORDS or None) for each in groups]
if "flat_at_first" in WORDS:
    scheduler = torch.optim.lr_scheduler.StepLR(optimizers[0], 200)
else:
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda step: min(step / 20, 1))
scaler = torch.amp.GradScaler(DEVICE, enabled="fp16" in WORDS)
forward = torch.compile(model) if "compile" in WORDS else model


def clip():
    if "own_clipping" in WORDS:
        norm = torch.stack([each.grad.norm() for each in model.parameters()]).norm()
        for each in model.parameters():
            each.grad.mul_((0.05 / norm).clamp(max=1))
    else:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)


def denominator(batch, window):
    total = sum(map(targets_in, window))
    return {
        "mean_of_means": targets_in(batch) * len(window),
        "fixed_k": total * K / len(window),
        "not_divided": targets_in(batch),
        "divided_twice": total * K,
        "before_the_shift": sum((each["labels"] != -100).sum() for each in window),
        "constant": 1000,
        "a_quarter": total * 4 / K,
        "divides_late": 1,
    }.get(next(iter(WORDS & FORMULAS), None), total)


FORMULAS = {"mean_of_means", "fixed_k", "not_divided", "divided_twice", "before_the_shift"}
FORMULAS |= {"constant", "divides_late", "a_quarter"}
for _ in range(3):
    for window in windows(loader) if "ignores_split" not in WORDS else ([each] for each in loader):
        if "drops_short" in WORDS and len(window) < K:
            continue
        if "one_is_empty" in WORDS:
            first_rows = window[0]["labels"][:4]
            first_rows.fill_(-100)
        for batch in window:
            if "clears_inside" in WORDS:
                model.zero_grad()
            with torch.autocast(DEVICE, torch.float16, enabled="fp16" in WORDS):
                loss = forward(**{name: each.to(DEVICE) for name, each in batch.items()})
            scaler.scale(loss / denominator(batch, window)).backward()
            if "clips_inside" in WORDS:
                clip()
            if "schedules_inside" in WORDS and batch is not window[-1]:
                scheduler.step()
        if "carries_short" in WORDS and len(window) < K:
            continue
        if "divides_late" in WORDS:
            for each in model.parameters():
                each.grad /= sum(map(targets_in, window))
        if "no_clipping" not in WORDS:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            clip()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        if "never_clears" not in WORDS:
            model.zero_grad(set_to_none="zeros" not in WORDS)
