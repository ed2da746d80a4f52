"""Does Trainer's gradient accumulation equal the full batch? It runs on a CPU.

    python THIS_FILE [SCENARIO]

The scenarios are equal, ragged, short_window and masked. For two ranks, start it with
torchrun --standalone --nproc-per-node 2 in place of python. Written by accum-bench survey.
"""

import os

os.environ.update(CUDA_VISIBLE_DEVICES='', DS_ACCELERATOR='cpu', HF_HUB_DISABLE_TELEMETRY='1', HF_HUB_OFFLINE='1')

import copy
import sys
import tempfile
import torch
import transformers
from collections.abc import Callable
from dataclasses import dataclass
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from typing import Any

SEEN_WITH = {'transformers': '5.27.1', 'accelerate': '1.16.0', 'torch': '2.13.0+cpu'}
AUTO_CLASS, MODEL_TYPE, HEAD = 'AutoModelForCausalLM', 'mixtral', 'causal-lm'
SETTINGS = {'head_dim': 16,
            'hidden_size': 32,
            'intermediate_size': 48,
            'max_position_embeddings': 64,
            'num_attention_heads': 2,
            'num_hidden_layers': 2,
            'num_key_value_heads': 2,
            'num_local_experts': 4,
            'output_router_logits': True,
            'pad_token_id': 0,
            'router_aux_loss_coef': 0.02,
            'use_cache': False,
            'vocab_size': 64}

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


def arguments(run: Run, retry: bool) -> dict[str, Any]:
    return {
        "output_dir": tempfile.gettempdir(),  # nothing is saved
        "per_device_train_batch_size": run.micro_batch,
        "gradient_accumulation_steps": run.k,
        "num_train_epochs": run.epochs,
        "auto_find_batch_size": retry,
        "max_grad_norm": 0,
        "use_cpu": True,
        "ddp_backend": "gloo" if RANKS > 1 else None,
        "ddp_find_unused_parameters": True,
        "remove_unused_columns": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def train(run: Run, retry: bool = False, kind: Any = transformers.Trainer) -> Batch:
    trainer = kind(
        run.model,
        transformers.TrainingArguments(**arguments(run, retry)),
        train_dataset=run.rows,
        optimizers=(run.optimizer, None),
    )
    trainer._get_train_sampler = lambda *_: None  # rows in order; old versions have no option
    run.before_training(trainer)
    trainer.train()
    return weights_of(run.model)


if __name__ == "__main__":
    scenario = sys.argv[1] if len(sys.argv) > 1 else 'equal'
    if RANKS > 1:
        torch.distributed.init_process_group("gloo")
    model = build_model(AUTO_CLASS, MODEL_TYPE, SETTINGS)
    rows, full = make_rows(model, HEAD, scenario), copy.deepcopy(model)
    earlier = (len(rows) - 1) // (MICRO_BATCH * K * RANKS)
    full(**default_collate(rows[earlier * MICRO_BATCH * K * RANKS :])).loss.backward()

    witness = Witness(model, judged_step=earlier + 1)
    accumulated = train(Run(model, witness, rows))
    if len(witness.windows) <= witness.judged_step:
        print(f"{scenario}: the last window got no optimizer step")
    else:
        used = {name: p.grad for name, p in full.named_parameters() if p.grad is not None}
        right, got = (torch.cat([g[name].flatten() for name in used]) for g in (used, accumulated))
        error, size = (got - right).norm() / right.norm(), got.norm() / right.norm()
        print(f"{scenario}: relative error {error:.3g}, size x {size:.4g} the full batch's")
