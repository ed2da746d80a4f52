"""A denoiser on sampled rows, with the draws and the couplings that real scripts have."""

import itertools
import random

import numpy as np
import torch
import torch.nn.functional as F
from common import DEVICE, MICRO_BATCH, WORDS, K
from torch import nn

data = torch.randn(500, 12).to(DEVICE)
norm = nn.BatchNorm1d(32) if "batch_norm" in WORDS else nn.Identity()
model = nn.Sequential(nn.Linear(13, 32), norm, nn.SiLU(), nn.Dropout(0.3), nn.Linear(32, 12))
if "spectral_norm" in WORDS:
    nn.utils.spectral_norm(model[0])
gain = torch.ones(12, device=DEVICE, requires_grad=True)
second = torch.optim.SGD([gain], 0.1) if "slow_second" in WORDS else None
optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), 0.1)
unaligned = np.random.default_rng(K)


def loss_of_a_batch():
    clean = data[torch.randint(len(data), (MICRO_BATCH,))]
    clean = clean + data[torch.randperm(len(data))[:MICRO_BATCH]]
    clean = clean + data[np.random.randint(len(data), size=MICRO_BATCH)]
    clean = clean + data[[random.randrange(len(data)) for _ in range(MICRO_BATCH)]]
    if "mixup" in WORDS:
        clean = torch.lerp(clean, clean[torch.randperm(MICRO_BATCH)], random.random())
    time, noise = torch.rand(MICRO_BATCH, 1, device=DEVICE), torch.randn_like(clean)
    kept = torch.bernoulli(torch.full_like(clean, 0.8))
    output = model(torch.cat([kept * (clean + time * noise), time], 1))
    output = output * gain
    if "late_rows" in WORDS:
        output = output + torch.randn_like(output)
    if "late_noise" in WORDS:
        output = output * torch.as_tensor(unaligned.random(output.shape)).to(output)
    if "negatives" in WORDS:
        return F.cross_entropy(output @ clean.T, torch.arange(MICRO_BATCH, device=DEVICE))
    if "whitened" in WORDS:
        output = output - output.mean(0)
    if "masked_mean" in WORDS:
        return ((output - noise).square() * (1 - kept)).sum() / (1 - kept).sum()
    return F.mse_loss(output, noise)


for step in itertools.count(1):
    with torch.no_grad():
        loss_of_a_batch()  # an evaluation, which takes fewer rows in the accumulated run
    for _ in range(K):
        penalty = 0.01 * model[0].weight.square().sum() if "penalty" in WORDS else 0
        (loss_of_a_batch() / (1 if "not_divided" in WORDS else K) + penalty).backward()
    optimizer.step()
    optimizer.zero_grad()
    if second and step % 5 == 0:
        gain.grad *= 1 + K
        second.step()
        second.zero_grad()
