"""Implicit language Q-learning (Snell et al., 2022): two Q heads, a value head and the policy.

The completion is the actions. Rewards are made up.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accum_bench.data.collate import Batch, collate
from accum_bench.data.rows import Row
from accum_bench.suites.suite import BuiltinModel
from accum_bench.workloads.tasks.positions import Terms, acted, as_means, as_sums, at_actions, wide
from accum_bench.workloads.transformer import Transformer

_DISCOUNT = 0.99
_EXPECTILE = 0.7
_CONSERVATISM = 0.1


class Critics(nn.Module):
    def __init__(self, shape: BuiltinModel) -> None:
        super().__init__()
        self.trunk, self.value = Transformer(shape), nn.Linear(shape.width, 1)
        self.both_q = nn.Linear(shape.width, 2 * shape.vocabulary)
        self.both_targets = copy.deepcopy(self.both_q).requires_grad_(False)

    def forward(self, input_ids: Tensor) -> tuple[Tensor, ...]:
        hidden = self.trunk.hidden(input_ids)[:, :-1]
        heads = self.trunk.lm_head, self.value, self.both_q
        return *(head(hidden) for head in heads), self.both_targets(hidden.detach())


def episodes(rows: list[Row], shape: BuiltinModel) -> Batch:
    batch = collate(rows)
    return batch | {"rewards": torch.randn(acted(batch).shape)}


def losses(model: nn.Module, batch: Batch) -> Terms:
    logits, values, both_q, both_targets = map(wide, model(batch["input_ids"]))
    values, qs = values[..., 0], both_q.chunk(2, -1)
    target = torch.minimum(*(at_actions(each, batch) for each in both_targets.chunk(2, -1)))
    # The state after an episode's last action is worth nothing.
    next_values = F.pad((values.detach() * acted(batch))[:, 1:], (0, 1))
    due = batch["rewards"] + _DISCOUNT * next_values
    gap = target - values
    unlikely = (-at_actions(each.log_softmax(-1), batch) for each in qs)
    return {
        "q": torch.stack([(at_actions(each, batch) - due).square() for each in qs]).sum(0),
        "value": torch.where(gap < 0, 1 - _EXPECTILE, _EXPECTILE) * gap.square(),
        "conservative": _CONSERVATISM * torch.add(*unlikely),
        "policy": -at_actions(logits.log_softmax(-1), batch),
    }


def masks(batch: Batch) -> Terms:
    on_actions = dict.fromkeys(("q", "value", "conservative"), acted(batch))
    return on_actions | {"policy": batch["attention_mask"][:, 1:].bool()}


OBJECTIVE, reference = as_sums(losses, masks), as_means(losses, masks)
