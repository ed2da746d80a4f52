"""Two optimizers, where the generator's loss reaches the critic too."""

import torch
from common import MICRO_BATCH, WORDS, K
from torch import nn

generator, critic = nn.Linear(4, 6), nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
optimizers = [torch.optim.Adam(each.parameters()) for each in (generator, critic)]

for window in torch.randn(48, 10).split(MICRO_BATCH * K):
    for number, rows in enumerate(window.split(MICRO_BATCH)):
        made = generator(rows[:, :4])
        (critic(made).square().mean() / K).backward()
        if not number or "clears_each_time" in WORDS:
            critic.zero_grad()
        loss = critic(rows[:, 4:]).square().mean() + (critic(made.detach()) - 1).square().mean()
        (loss / K).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
