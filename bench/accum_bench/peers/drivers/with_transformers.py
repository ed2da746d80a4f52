from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import torch.nn.functional as F
import transformers

from accum_bench.data.collate import Batch, collate
from accum_bench.data.rows import Row
from accum_bench.peers.drivers.epoch import Epoch
from accum_impls import make_exact
from accum_impls.bench_api import IGNORE_INDEX


def train(
    epoch: Epoch,
    sampling: str = "random",
    flattening: bool = False,
    kept_logits: bool = False,
    liger: bool = False,
    exact: bool = False,
    tuned: bool = False,
) -> None:
    collator = transformers.DataCollatorWithFlattening() if flattening else padded
    trainer = transformers.Trainer(
        epoch.model,
        transformers.TrainingArguments(**options(epoch, sampling), use_liger_kernel=liger),
        partial(_with_kept_logits, collator) if kept_logits else collator,
        dicts(epoch),
        **parts(epoch),
    )
    if exact:
        budget = epoch.micro_batch * epoch.max_length if tuned else None
        make_exact(trainer, tuned=tuned, max_tokens=budget)
    trainer.train()


def options(epoch: Epoch, sampling: str) -> dict[str, Any]:
    return {
        "per_device_train_batch_size": epoch.micro_batch,
        "gradient_accumulation_steps": epoch.k,
        **_sampler_option(sampling),
        "num_train_epochs": 1,
        "max_grad_norm": 0,
        "bf16": epoch.precision == "bf16",
        "use_cpu": epoch.device.type == "cpu",
        "dataloader_pin_memory": epoch.device.type == "cuda",
        "remove_unused_columns": False,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def parts(epoch: Epoch) -> dict[str, Any]:
    callback = transformers.TrainerCallback()
    callback.on_epoch_begin = lambda *_, **__: epoch.begin()
    return {"optimizers": (epoch.optimizer, None), "callbacks": [callback]}


def dicts(epoch: Epoch) -> list[dict[str, Any]]:
    return [{"input_ids": row.ids, "labels": row.all_labels} for row in epoch.rows]


def _sampler_option(sampling: str) -> dict[str, str]:
    """Trainer takes a name that it does not know for its default, random."""
    if sampling == "random":
        return {}
    known: dict[str, Any] = {
        each.name: each.metadata for each in fields(transformers.TrainingArguments)
    }
    if sampling not in known.get("train_sampling_strategy", {}).get("choices", ()):
        raise ValueError(f"transformers {transformers.__version__} has no sampler {sampling}")
    return {"train_sampling_strategy": sampling}


def padded(rows: list[dict[str, Any]]) -> Batch:
    return collate([Row(row["input_ids"], 0, row["labels"]) for row in rows])


def _with_kept_logits(collator: Callable[[Any], Batch], rows: list[dict[str, Any]]) -> Batch:
    batch = collator(rows)
    targets = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE_INDEX)
    is_target = targets != IGNORE_INDEX
    return batch | {"logits_to_keep": is_target, "shift_labels": targets[is_target]}
