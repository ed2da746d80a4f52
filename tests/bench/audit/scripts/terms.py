"""A right loop whose loss has several terms, and whose adapter starts at zero."""

import copy

import torch
import torch.nn.functional as F
from common import MICRO_BATCH, WORDS, K
from torch import nn

ROWS, LENGTH = 64, 10
inputs, labels = torch.randn(ROWS, LENGTH, 8), torch.randint(6, (ROWS, LENGTH))
is_answer = torch.arange(LENGTH) >= torch.randint(1, 8, (ROWS, 1))
is_real = is_answer | (torch.rand(ROWS, LENGTH) < 0.5)
has_box = torch.rand(ROWS, LENGTH) < 0.3
rewards = torch.randint(2, (ROWS, 1)).float()


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 6).requires_grad_(False)
        self.down, self.up, self.box = nn.Linear(8, 4), nn.Linear(4, 6, False), nn.Linear(8, 4)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x).tanh()), self.box(x)


model = Policy()
anchor = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
warmth, made = 1.0, 0

for window in torch.arange(ROWS).split(MICRO_BATCH * K):
    model.down.requires_grad_("frozen_at_first" not in WORDS or made > 3)
    answers, boxes = is_answer[window].sum(), has_box[window].sum()
    if "counts_the_prompt" in WORDS:
        answers = is_real[window].sum()
    boxes = boxes + (K - 1 if "guards_each_count" in WORDS else 0)
    for rows in window.split(MICRO_BATCH):
        x, mask = inputs[rows], is_answer[rows]
        logits, box = model(x)
        chosen = logits.log_softmax(-1).gather(-1, labels[rows, :, None])[..., 0]
        policy = -(chosen * mask * rewards[rows]).sum() / answers
        if "own_shares" in WORDS:
            policy = -(chosen * rewards[rows] * (mask / mask.sum()) / K).sum()
        drift = (logits - anchor(x)[0]).square().mean()
        fit = F.smooth_l1_loss(box[has_box[rows]], x[has_box[rows]][:, :4], reduction="sum")
        fit = fit / (has_box[rows].sum() * K if "own_boxes" in WORDS else boxes)
        spread = (box - box.mean(0)).square().mean() if "spread" in WORDS else box.square().mean()
        if "floor" in WORDS:
            spread = spread.clamp(min=1e-3)
        spread = spread.sqrt() if "root" in WORDS else spread
        made += 1
        decay = model.box.weight.norm()
        loss = policy + 5 * fit + warmth * spread / K
        loss = loss + 1e-7 * drift / (1 if "whole_drift" in WORDS else K)
        if made > (2 if "starts_early" in WORDS else 2 * K):
            loss = loss + logits.square().mean() / K
        (loss + 0.01 * decay / (1 if "whole_decay" in WORDS else K)).backward()
        if "cools_inside" in WORDS:
            warmth *= 0.9
    if "cools_inside" not in WORDS:
        warmth *= 0.9
    optimizer.step()
    optimizer.zero_grad()
