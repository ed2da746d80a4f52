"""PPO for text: a clipped policy loss, a clipped value loss, and language modelling on prompts.

The prompt is the state and the completion the actions. Rewards and the old policy are made up.
"""

import math

import torch
from torch import Tensor, nn

from accum_bench.data.collate import Batch, collate
from accum_bench.data.rows import Row
from accum_bench.suites.suite import BuiltinModel
from accum_bench.workloads.tasks.positions import Terms, acted, as_means, as_sums, at_actions, wide
from accum_bench.workloads.transformer import Transformer

_CLIP = 0.2
_TRACE = 0.95  # GAE's λ, with no discount


class ActorCritic(nn.Module):
    def __init__(self, shape: BuiltinModel) -> None:
        super().__init__()
        self.trunk, self.value = Transformer(shape), nn.Linear(shape.width, 1)

    def forward(self, input_ids: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.trunk.hidden(input_ids)[:, :-1]
        return self.trunk.lm_head(hidden), self.value(hidden)[..., 0]


def rollouts(rows: list[Row], shape: BuiltinModel) -> Batch:
    """The advantages are whitened here, over the whole batch, and not in each micro-batch."""
    batch = collate(rows)
    mask = acted(batch)
    old_values, rewards = (0.3 * torch.randn(mask.shape) * mask for _ in range(2))
    surprises = rewards + nn.functional.pad(old_values[:, 1:], (0, 1)) - old_values
    advantages, later = torch.zeros(mask.shape), torch.zeros(len(mask))
    for position in reversed(range(mask.shape[1])):
        advantages[:, position] = later = surprises[:, position] + _TRACE * later
    chosen = advantages[mask] if mask.any() else advantages
    return batch | {
        "old_log_probs": 0.2 * torch.randn(mask.shape) - math.log(shape.vocabulary),
        "old_values": old_values,
        "returns": advantages + old_values,
        "advantages": (advantages - chosen.mean()) / (chosen.std(correction=0) + 0.01),
    }


def losses(model: nn.Module, batch: Batch) -> Terms:
    logits, values = map(wide, model(batch["input_ids"]))
    log_probs = at_actions(logits.log_softmax(-1), batch)
    ratio = (log_probs - batch["old_log_probs"]).exp()
    gains = (each * batch["advantages"] for each in (ratio, ratio.clamp(1 - _CLIP, 1 + _CLIP)))
    near = values.clamp(batch["old_values"] - _CLIP, batch["old_values"] + _CLIP)
    errors = ((each - batch["returns"]).square() for each in (values, near))
    return {
        "policy": -torch.minimum(*gains),
        "value": 0.5 * torch.maximum(*errors),
        "prompt": -0.1 * log_probs,
    }


def masks(batch: Batch) -> Terms:
    actions = acted(batch)
    prompts = batch["attention_mask"][:, 1:].bool() & ~actions
    return {"policy": actions, "value": actions, "prompt": prompts}


OBJECTIVE, reference = as_sums(losses, masks), as_means(losses, masks)
