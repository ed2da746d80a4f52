from dataclasses import fields
from typing import Any

import transformers

from accum_bench.data.collate import Batch, collate
from accum_bench.data.rows import Row
from accum_bench.peers.drivers.epoch import Epoch


def train(epoch: Epoch, sampling: str = "random") -> None:
    arguments = transformers.TrainingArguments(**options(epoch, sampling))
    transformers.Trainer(epoch.model, arguments, **parts(epoch), train_dataset=dicts(epoch)).train()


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
    return {
        "data_collator": _collate,
        "optimizers": (epoch.optimizer, None),
        "callbacks": [callback],
    }


def dicts(epoch: Epoch) -> list[dict[str, Any]]:
    return [{"input_ids": ids, "first": first, "own": own or ids} for ids, first, own in epoch.rows]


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


def _collate(rows: list[dict[str, Any]]) -> Batch:
    return collate([Row(row["input_ids"], row["first"], row["own"]) for row in rows])
