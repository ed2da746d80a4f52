"""The tuned path as a Trainer's `training_step`. The window's last call runs all of it."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from accum_impls._batches.packing import pack
from accum_impls._batches.packs import read_pack
from accum_impls._batches.trimming import MASK
from accum_impls._lm import causal_lm
from accum_impls._lm.predictions import Predictions, note_sums
from accum_impls._objective import IGNORE_INDEX
from accum_impls._trainers.job import Options
from accum_impls.strategies.fused import fused

_PLAIN_LOSSES = (None, "nll", "chunked_nll")


class TunedStep:
    def __init__(self, trainer: Any, options: Options) -> None:
        if obstacle := next(_obstacles(trainer), None):
            raise ValueError(f"tuned=True {obstacle}. Without it, make_exact is exact too.")
        self._trainer, self._max_tokens = trainer, options.max_tokens
        self._objective = causal_lm(chunked_head=True, count=options.count)
        self._largest = 1
        self.clear()

    def clear(self) -> None:
        self._window: list[dict[str, Any]] = []

    def __call__(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        trainer = self._trainer
        if not isinstance(inputs, Mapping) or not {"input_ids", "labels"} <= inputs.keys():
            raise ValueError("tuned=True needs batches that have input_ids and labels.")
        self._window.append(dict(trainer._prepare_inputs(inputs)))
        self._largest = max(self._largest, inputs["input_ids"].numel())
        if not trainer.accelerator.sync_gradients:
            return torch.zeros((), device=trainer.args.device)
        window, self._window = self._window, []
        model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        batches = [_with_a_mask(each) for each in window]
        budget = self._max_tokens or self._largest
        packs = [piece for each in _joined(batches) for piece in pack(each, budget)]
        predictions = Predictions() if hasattr(trainer, "_metrics") else None
        hook = trainer.model.register_forward_hook(_note_trls_own_sums)
        with hook, trainer.accelerator.autocast(), predictions or nullcontext():
            result = fused(model, packs, self._objective, scaler=trainer.accelerator.scaler)
        if predictions is not None:
            self._log_as_trl_does(predictions, sum(int(each[MASK].sum()) for each in batches))
        return result.loss.to(trainer.args.device, torch.float32)

    def _log_as_trl_does(self, predictions: Predictions, tokens: int) -> None:
        trainer, metrics = self._trainer, self._trainer._metrics["train"]
        own = torch.tensor([*predictions.totals(), tokens], dtype=torch.float64)
        totals = trainer.accelerator.reduce(own.to(trainer.args.device), "sum")
        targets, entropy, correct, all_tokens = totals.tolist()
        metrics["entropy"].append(entropy / max(targets, 1))
        metrics["mean_token_accuracy"].append(correct / max(targets, 1))
        trainer._total_train_tokens += int(all_tokens)
        metrics["num_tokens"] = [trainer._total_train_tokens]


def _note_trls_own_sums(_: nn.Module, args: Any, output: Any) -> None:
    """Some releases give the model a chunked head of their own, which leaves no logits."""
    if getattr(output, "entropy_sum", None) is not None:
        note_sums(output.num_valid_tokens, output.entropy_sum, output.num_correct_tokens)


def _obstacles(trainer: Any) -> Iterator[str]:
    args, kind = trainer.args, type(trainer)
    owners = {getattr(kind, name).__qualname__ for name in ("compute_loss", "training_step")}
    is_own = bool({"compute_loss", "training_step"} & vars(trainer).keys())
    if is_own or not {each.partition(".")[0] for each in owners} <= {"Trainer", "SFTTrainer"}:
        yield f"computes the loss by itself, and would skip the one of {kind.__name__}"
    if trainer.compute_loss_func is not None or trainer.label_smoother is not None:
        yield "takes the model's own loss, and would skip compute_loss_func or label smoothing"
    if getattr(args, "loss_type", None) not in _PLAIN_LOSSES:
        yield f"takes the model's own loss, and would skip loss_type={args.loss_type!r}"
    if getattr(trainer, "aux_loss_enabled", False):
        yield "would skip the router's balance loss"
    if args.neftune_noise_alpha or getattr(args, "activation_offloading", False):
        yield "does not work with NEFTune or activation offloading"
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if trainer.is_deepspeed_enabled or (plugin and getattr(plugin, "fsdp_version", 1) == 1):
        yield "works under DDP and FSDP2, and not under DeepSpeed or FSDP1"
    base = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
    if isinstance(base, transformers.PreTrainedModel) and (
        base.config.is_encoder_decoder or not base.can_generate()
    ):
        yield f"is for causal language models, and {type(base).__name__} is none"


def _with_a_mask(batch: dict[str, Any]) -> dict[str, Any]:
    if (packed := read_pack(batch)) is not None:
        return packed.padded()
    if batch.get(MASK) is not None:
        return batch
    return batch | {MASK: torch.ones_like(batch["input_ids"], dtype=torch.long)}


def _joined(batches: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One batch, if every field has one entry a token. Its rows can then share packs."""
    for batch in batches:
        shapes = {getattr(each, "shape", None) for each in batch.values()}
        if batch.keys() != batches[0].keys() or shapes != {batch["input_ids"].shape}:
            return batches
    width = max(each["input_ids"].shape[1] for each in batches)

    def widened(name: str, field: Tensor) -> Tensor:
        filler = IGNORE_INDEX if name.endswith("labels") else 0
        return F.pad(field, (0, width - field.shape[1]), value=filler)

    return [{name: torch.cat([widened(name, b[name]) for b in batches]) for name in batches[0]}]
