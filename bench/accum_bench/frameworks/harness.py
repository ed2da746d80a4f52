"""A tiny model, its rows, and an optimizer that shows the gradient it was given."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

MICRO_BATCH, K = 2, 4
WIDTH, WORDS, CLASSES = 12, 64, 3
RANKS = int(os.environ.get("WORLD_SIZE", "1"))
Batch = dict[str, Tensor]


def build_model(auto_class: str, model_type: str, settings: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = getattr(transformers, auto_class).from_config(config)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model.float().train()


def make_rows(model: Any, head: str, scenario: str, n: int = 0) -> list[Batch]:
    """One window, or one and a half for short_window. All are padded to the same width."""
    n = n or MICRO_BATCH * RANKS * (K + K // 2 * (scenario == "short_window"))
    torch.manual_seed(1)
    ragged = torch.tensor([12, 11, 3, 4, 9, 3, 6, 12, 4, 3, 10, 5, 3, 7, 5, 4])
    lengths = ragged[:n] if scenario == "ragged" else torch.full((n,), WIDTH)
    real = torch.arange(WIDTH) < lengths[:, None]
    ids, words = torch.randint(4, WORDS, (2, n, WIDTH)) * real
    ids[torch.arange(n), lengths - 1] = 2  # the end mark
    batch = {"input_ids": ids, "attention_mask": real.long()}
    classes = torch.randint(CLASSES, (n, WIDTH))
    if head == "image-classification":
        shape = getattr(model.config, "num_channels", 3), 64, 64
        batch = {"pixel_values": torch.randn(n, *shape), "labels": classes[:, 0]}
    elif head == "sequence-classification":
        batch["labels"] = classes[:, 0]
    elif head == "question-answering":
        batch |= {"start_positions": classes[:, 0] % 2, "end_positions": lengths - 1}
    else:
        targets = {"causal-lm": ids, "token-classification": classes}.get(head, words)
        batch["labels"] = targets.masked_fill(~real, -100)
        if head == "seq2seq-lm":
            batch["decoder_input_ids"] = nn.functional.pad(words[:, :-1], (1, 0))
    if scenario == "masked":  # these rows empty one micro-batch, however the ranks share them
        for name in batch.keys() & {"labels", "start_positions", "end_positions"}:
            batch[name][[2, 3] if RANKS == 1 else [4, 5, 6]] = -100 if name == "labels" else WIDTH
    return [{name: values[row] for name, values in batch.items()} for row in range(n)]


class Witness(torch.optim.SGD):
    """At one step it copies the gradient into the weights, where any sharding lets us read it."""

    def __init__(self, model: nn.Module, judged_step: int) -> None:
        super().__init__(model.parameters(), lr=1.0)
        self.judged_step = judged_step
        self.windows: list[list[Tensor]] = [[]]  # the inputs before each step, and after the last

        def note(_: nn.Module, args: Any, inputs: Batch) -> None:
            self.windows[-1].append(
                inputs["input_ids" if "input_ids" in inputs else "pixel_values"]
            )

        model.register_forward_pre_hook(note, with_kwargs=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        if self.windows[-1]:  # some frameworks take an empty step while they set up
            if len(self.windows) == self.judged_step:
                for weight in (each for group in self.param_groups for each in group["params"]):
                    weight.data.copy_(0 if weight.grad is None else weight.grad)
            self.windows.append([])
        return loss


@dataclass(frozen=True)
class Run:
    model: Any
    optimizer: Witness
    rows: Any
    micro_batch: int = MICRO_BATCH
    k: int = K
    epochs: int = 1
    before_training: Callable[[Any], Any] = lambda trainer: None


def loader_of(run: Run) -> DataLoader[Batch]:
    sampler = DistributedSampler[Batch](run.rows, shuffle=False) if RANKS > 1 else None
    return DataLoader(run.rows, run.micro_batch, sampler=sampler)


def weights_of(model: nn.Module) -> Batch:
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}
