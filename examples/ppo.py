"""PPO on rollouts of different lengths. The advantages are whitened before the batch is split."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from accum_impls import Objective, split, token_normalized, verify

CLIP = 0.2


@dataclass
class Rollouts:
    states: Tensor
    actions: Tensor
    old_log_probs: Tensor
    advantages: Tensor
    returns: Tensor
    acted: Tensor  # where the policy chose a token
    valued: Tensor  # those, and the prompt's positions


def whitened(batch):
    chosen = batch.advantages[batch.acted]
    return replace(batch, advantages=(batch.advantages - chosen.mean()) / (chosen.std() + 1e-8))


def sums(model, batch):
    output = model(batch.states)
    log_probs = output[..., 1:].log_softmax(-1).gather(-1, batch.actions[..., None])[..., 0]
    ratio = (log_probs - batch.old_log_probs).exp()
    gain = torch.minimum(
        ratio * batch.advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * batch.advantages
    )
    value_error = (output[..., 0] - batch.returns).square()
    return {"policy": -gain[batch.acted].sum(), "value": 0.5 * value_error[batch.valued].sum()}


PPO = Objective(sums, lambda batch: {"policy": batch.acted.sum(), "value": batch.valued.sum()})


def rollouts(rows=12, width=10):
    valued = torch.arange(width) < torch.randint(5, width + 1, (rows, 1))
    return Rollouts(
        states=torch.randint(20, (rows, width)),
        actions=torch.randint(20, (rows, width)),
        old_log_probs=-3 + 0.2 * torch.randn(rows, width),
        advantages=torch.randn(rows, width) + torch.randn(rows, 1),
        returns=torch.randn(rows, width),
        acted=valued & (torch.arange(width) >= 3),
        valued=valued,
    )


def policy():
    """Its first output is the value, and the others are the logits."""
    return nn.Sequential(nn.Embedding(20, 16), nn.Tanh(), nn.Linear(16, 21))


if __name__ == "__main__":
    torch.manual_seed(0)
    model, batch = policy(), whitened(rollouts())
    print(verify.check(token_normalized, model, batch, PPO, split=lambda rows: split(rows, 4)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(4):
        result = token_normalized(model, split(batch, 4), PPO)
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {result.loss:.3f}")
