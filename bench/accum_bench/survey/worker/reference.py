"""A tiny model, and the float64 gradients that a framework's are held against."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from accum_bench.frameworks.harness import CLASSES, WIDTH, WORDS, Batch, build_model, make_rows
from accum_bench.workloads.head_names import HEADS
from accum_bench.workloads.small_config import Sizes, small_settings
from accum_impls.bench_api import Distance, Gradient, distance, float64_copy, full_batch, oracle_of

_MOST_NUMBERS = 6_000_000
_TINY = Sizes(layers=2, vocabulary=WORDS, width=32, mlp_width=48, heads=2, positions=64)


@dataclass(frozen=True)
class Answer:
    """The oracle's gradient for a window, and plain PyTorch's distance from it in fp32."""

    gradient: Gradient
    baseline: Distance
    is_repeatable: bool


class Reference:
    def __init__(self, model_type: str, given: dict[str, Any], head: str) -> None:
        self.head, self.settings = head, small_settings(model_type, given, head, _TINY)
        if "classification" in head:
            self.settings["num_labels"] = CLASSES
        recipe = HEADS[head][0], model_type, self.settings
        with torch.device("meta"):
            shapes = build_model(*recipe)
        size = sum(each.numel() for each in (*shapes.parameters(), *shapes.buffers()))
        if size > _MOST_NUMBERS:
            raise ValueError("its config has sizes that the survey cannot shrink")
        self.model = build_model(*recipe)
        self._twin = float64_copy(self.model)
        self.shifts = self._ignores_the_first_label()
        self._answers: dict[tuple[Any, ...], Answer] = {}

    def count(self, batch: Batch) -> Tensor:
        if "labels" not in batch:
            return (batch["start_positions"] < WIDTH).sum()
        return (batch["labels"][..., int(self.shifts) :] != -100).sum()

    def answer(self, scenario: str, rows: list[Batch]) -> Answer:
        if (key := (scenario, len(rows))) not in self._answers:
            right, plain = self.gradient(rows), copy.deepcopy(self.model)
            first, second = (
                full_batch(plain, lambda model: model(**default_collate(rows)).loss, "fp32")
                for _ in range(2)
            )
            is_repeatable = distance(first.gradient, second.gradient).relative < 1e-6
            self._answers[key] = Answer(right, distance(first.gradient, right), is_repeatable)
        return self._answers[key]

    def gradient(self, rows: list[Batch], only_balance: bool = False) -> Gradient:
        """Of the model's own mean loss over these rows, or of a router's part in it."""
        batch = {
            name: each.double() if each.is_floating_point() else each
            for name, each in default_collate(rows).items()
        }

        def loss(model: Any) -> Tensor:
            output = model(**batch)
            return output.aux_loss * self.balance_weight if only_balance else output.loss

        return oracle_of(self._twin, [loss]).gradient

    @property
    def balance_weight(self) -> float:
        config = self.model.config
        is_on = getattr(config, "output_router_logits", False)
        return getattr(config, "router_aux_loss_coef", 0.0) if is_on else 0.0

    def _ignores_the_first_label(self) -> bool:
        """Tried and not assumed: some causal models leave the shift to the collator."""
        batch = default_collate(make_rows(self.model, self.head, "equal", 2))

        def loss(**changes: Tensor) -> Tensor:
            torch.manual_seed(0)
            found = getattr(copy.deepcopy(self.model)(**batch | changes), "loss", None)
            if found is None or found.numel() != 1:
                raise ValueError("it returns no single loss for these labels")
            return found

        whole = loss()
        if self.head not in ("causal-lm", "seq2seq-lm"):
            return False
        labels = batch["labels"].clone()
        labels[:, 0] = -100
        return torch.equal(whole, loss(labels=labels))
