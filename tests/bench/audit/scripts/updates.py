"""A right loop with a teacher, a running centre and an EMA, and the ways to take a step."""

import copy

import torch
import torch.nn.functional as F
from common import MICRO_BATCH, WORDS, K
from torch import nn

model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 5))
teacher = copy.deepcopy(model).requires_grad_(False)
shadow = {name: each.detach().clone() for name, each in model.named_parameters()}
is_summed = bool(WORDS & {"rate_over_k", "step_hook", "clips_the_sum"})
rate = 0.1 / K if "rate_over_k" in WORDS else 0.1
rate *= MICRO_BATCH / 16 if "rate_by_rows" in WORDS else 1
decay = 0.01 * (K if WORDS & {"rate_over_k", "decay_times_k"} and "same_decay" not in WORDS else 1)
optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=decay)
centre, baseline, running_loss = torch.zeros(5), 0.0, 0.0


def divide(*_):
    for each in model.parameters():
        each.grad /= K


if "step_hook" in WORDS:
    optimizer.register_step_pre_hook(divide)

data = torch.randn(40 * 16, 8)
for number, x in enumerate(data.split(MICRO_BATCH), 1):
    if (number - 1) % K == 0:
        seen = []
    seen.append(teacher(x))
    loss = F.mse_loss(model(x), (seen[-1] - centre).tanh() + x[:, :5] - baseline)
    (loss if is_summed else loss / K).backward()
    running_loss += loss.item()
    if "clips_inside" in WORDS:
        nn.utils.clip_grad_norm_(model.parameters(), 10)
    if is_last := number % K == 0:
        if "clips_the_sum" in WORDS:
            nn.utils.clip_grad_norm_(model.parameters(), 10)
            divide()
        elif "step_hook" not in WORDS:
            nn.utils.clip_grad_norm_(model.parameters(), 10 * (K if is_summed else 1))
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        if is_last or "centre_inside" in WORDS:
            centre = 0.9 * centre + 0.1 * torch.cat(seen).mean(0)
        if is_last or "baseline_inside" in WORDS:
            baseline = 0.9 * baseline + 0.1
        if is_last or "ema_inside" in WORDS:
            for name, each in model.named_parameters():
                shadow[name] = shadow[name].lerp(each, 1e-3)
        if number % (100 if "syncs_by_micro_batch" in WORDS else 100 * K) == 0:
            teacher.load_state_dict(model.state_dict())
        if is_last or "decays_inside" in WORDS:
            for each in model.parameters():
                each.mul_(1 - 1e-4)
raise RuntimeError("The script was not halted at the end of its loop.")
