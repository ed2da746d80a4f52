"""Trainer's callbacks come after clipping, so its `training_step` is wrapped."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from accum_impls import _torch
from accum_impls._lm import opaque_loss
from accum_impls._objective import IGNORE_INDEX
from accum_impls._trainers.accumulator import Accumulator
from accum_impls._trainers.factors import Division, UnequalCountsError
from accum_impls._trainers.job import Count, Job, MicroBatch, Options
from accum_impls._trainers.patches import replaced
from accum_impls._trainers.reading import StatedCount
from accum_impls._trainers.tuned import TunedStep
from accum_impls._trainers.with_accelerate import (
    divisor_of,
    engine_of,
    ranks_of,
    require_data_parallel,
    run_backward,
)

_TRL_TRAINERS = ("DPOTrainer", "SFTTrainer")
_MARK = 1 + 2**-15
_AT_THE_END = "Leave both to Trainer, which clips at max_grad_norm."


def install(trainer: Any, options: Options) -> None:
    _require_a_known_trainer(trainer)
    step = TunedStep(trainer, options) if options.tuned else _Step(trainer, options)
    trainer.training_step = step
    trainer.add_callback(_NewRun(step.clear))


def _require_a_known_trainer(trainer: Any) -> None:
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise ValueError(f"make_exact needs transformers 5, and got {transformers.__version__}.")
    require_data_parallel(trainer.accelerator)
    for kind in type(trainer).__mro__:
        package, name = kind.__module__.partition(".")[0], kind.__name__
        if package == "sentence_transformers":
            raise ValueError(
                f"make_exact refuses sentence-transformers' {name}, since most of its losses "
                "compare the rows of a batch. Use one of its Cached losses on the whole batch."
            )
        if package == "trl" and name not in _TRL_TRAINERS and "Base" not in name:
            raise ValueError(
                f"make_exact refuses TRL's {name}, which weighs its loss by rules of its own. It "
                f"takes {' and '.join(_TRL_TRAINERS)}."
            )
    if "backward" in vars(trainer.accelerator):
        raise ValueError("Give make_exact the Trainer alone, and not its accelerator too.")
    if trainer.args.n_gpu > 1:
        raise ValueError(
            f"Trainer would use DataParallel on {trainer.args.n_gpu} GPUs, which hides each one's "
            "count. Start the script with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
    if any(each in str(trainer.args.optim).lower() for each in ("lomo", "layerwise")):
        raise ValueError("This optimizer steps inside the backward pass, before a window ends.")


class _NewRun(transformers.TrainerCallback):
    """A run that was stopped may have left a window open."""

    def __init__(self, clear: Callable[[], None]) -> None:
        self._clear = clear

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._clear()


class _Step:
    """Returns the window's mean loss for its last micro-batch, and 0 for the others."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer, self._step = trainer, trainer.training_step
        job = Job(
            lambda: [trainer.model],
            lambda: [trainer.optimizer],
            ranks_of(trainer.accelerator),
            is_sharded=trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled,
        )
        self._accumulator = Accumulator(job, options.separate_terms)
        self._ranks = job.ranks
        self._may_try = not job.is_sharded
        self._count = options.count
        self.clear()

    def clear(self) -> None:
        self._accumulator.clear()
        self._window: list[Any] = []

    def __call__(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        trainer, is_last = self._trainer, self._trainer.accelerator.sync_gradients
        self._window.append(inputs)
        try:
            mean = self._run(model, inputs, num_items_in_batch, is_last)
        except UnequalCountsError:
            mean = self._run_again_with_separate_terms(model, num_items_in_batch)
        if is_last:
            self._window = []
        return torch.full((), mean, device=trainer.args.device)

    def _run_again_with_separate_terms(self, model: nn.Module, stated: Any) -> float:
        model.zero_grad()
        self._accumulator.clear()
        with replaced(self._accumulator.recorder, "separate_terms", True):
            last = len(self._window) - 1
            return sum(self._run(model, b, stated, n == last) for n, b in enumerate(self._window))

    def _run(self, model: nn.Module, inputs: Any, stated: Any, is_last: bool) -> float:
        trainer, accumulator = self._trainer, self._accumulator
        means: list[float] = []
        k = trainer.args.gradient_accumulation_steps
        division = Division(k, k if self._divides(stated) else 1, reads_as_one=True)
        count = None if (own := self._count_for(inputs)) is None else own(inputs)
        share, described = self._own_share(stated, inputs, count), None
        if share is not None:
            # The mark tells a division by this number from one by a count that equals it.
            is_marked = count is None and k * self._ranks > 1
            value = (share or 1) * (_MARK if is_marked else 1)
            described = StatedCount(share, value, self._ranks, _label_counts(inputs))
        stated = described and torch.full((), described.value, device=trainer.args.device)
        micro = partial(
            MicroBatch,
            inputs,
            division,
            count=count,
            stated=described,
            was_divided_by_one=self._divides(stated),
        )

        def backward(original: Callable[..., Any], loss: Tensor, **options: Any) -> None:
            accelerator = trainer.accelerator
            if means:
                raise ValueError("training_step calls backward twice. Add the losses first.")
            means.append(0.0)
            accumulator.require_an_intact_gradient(_AT_THE_END)
            weighted = accumulator.add(loss, micro(divisor_of(accelerator, options)))
            run = partial(original, weighted, **options)
            try:
                means[0] = accumulator.finish()[0] if is_last else 0.0
            except UnequalCountsError:
                if engine_of(accelerator) is not None:
                    raise ValueError(
                        "The loss's terms have different counts, which takes a backward pass for "
                        "each. That is not possible under DeepSpeed. Use DDP."
                    ) from None
                run()  # DDP waits for this pass
                raise
            run_backward(accelerator, accumulator, run, is_last)

        with ExitStack() as stack:
            original = trainer.accelerator.backward
            for owner, name, stand_in in (
                (trainer.accelerator, "backward", partial(backward, original)),
                # Each micro-batch is then computed as if it were the whole batch.
                (trainer.args, "gradient_accumulation_steps", 1),
                (trainer, "current_gradient_accumulation_steps", 1),
                (trainer.args, "average_tokens_across_devices", False),
                (trainer, "compute_loss", partial(_keeping_masks, trainer.compute_loss)),
            ):
                stack.enter_context(replaced(owner, name, stand_in))
            self._step(model, inputs, stated)
        if not means:
            raise ValueError(
                "training_step does not call self.accelerator.backward, so make_exact cannot weigh "
                "its loss."
            )
        return means[0]

    def _divides(self, stated: Any) -> bool:
        """Whether Trainer's own training_step divides by k."""
        trainer = self._trainer
        if (is_scaled := getattr(trainer, "loss_is_scaled_for_ga", None)) is None:
            is_counted = trainer.model_accepts_loss_kwargs and stated is not None
            is_scaled = is_counted or trainer.compute_loss_func is not None
        return not is_scaled

    def _own_share(self, stated: Any, inputs: Any, count: Any) -> float | None:
        """What the loss gets in place of the window's count."""
        trainer, args = self._trainer, self._trainer.args
        base = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
        is_stock = type(base).forward.__module__.startswith("transformers.")
        if stated is None or (is_stock and _has_the_stock_loss(trainer)):
            return None  # the model then gives its own mean, whose count is in its graph
        if count is None and _is_stock(trainer, "get_batch_samples", "_get_num_items_in_batch"):
            with replaced(args, "average_tokens_across_devices", False):
                count = trainer._get_num_items_in_batch([inputs], args.device)
        if count is None:
            ranks = self._ranks if args.average_tokens_across_devices else 1
            count = stated / ranks / trainer.current_gradient_accumulation_steps
        return float(count)

    def _count_for(self, inputs: Any) -> Count | None:
        """A compiled or fused language model shows its count only in a trial."""
        trainer, may_try, self._may_try = self._trainer, self._may_try, False
        if self._count is not None or not may_try or not _has_the_stock_loss(trainer):
            return self._count
        args = trainer.args
        model: Any = _torch.without_compile(trainer.model)
        is_opaque = args.torch_compile or args.use_liger_kernel or model is not trainer.model
        is_causal = getattr(model, "can_generate", bool)() and not model.config.is_encoder_decoder
        if is_opaque and is_causal and trainer.label_smoother is None and "labels" in inputs:
            with _torch.uncompiled(), trainer.accelerator.autocast():
                self._count = opaque_loss.count_when_compiled(
                    model, trainer._prepare_inputs(inputs)
                )
        return self._count


def _has_the_stock_loss(trainer: Any) -> bool:
    is_plain = type(trainer).training_step is transformers.Trainer.training_step
    return is_plain and _is_stock(trainer, "compute_loss") and trainer.compute_loss_func is None


def _is_stock(trainer: Any, *methods: str) -> bool:
    found = (getattr(getattr(trainer, name), "__func__", None) for name in methods)
    return list(found) == [getattr(transformers.Trainer, name) for name in methods]


def _label_counts(inputs: Any) -> tuple[float, ...]:
    labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
    is_target = (labels != IGNORE_INDEX,) if isinstance(labels, Tensor) else ()
    return tuple(float(each[..., first:].sum()) for each in is_target for first in (0, 1))


def _keeping_masks(compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _without_offloading_constants():
        return compute_loss(*args, **kwargs)


def _without_offloading_constants() -> AbstractContextManager[Any]:
    """TRL's activation offloading hands a tensor back only once, and backward would be second."""
    if (hooks := _torch.saved_tensors_hooks()) is None:
        return nullcontext()
    pack, unpack = hooks
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (True, pack(tensor)) if tensor.requires_grad else (False, tensor),
        lambda kept: unpack(kept[1]) if kept[0] else kept[1],
    )
