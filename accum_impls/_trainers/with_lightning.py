"""A callback, from whichever of Lightning's two packages the trainer is."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, update_wrapper
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from accum_impls._containers import with_members
from accum_impls._trainers.accumulator import Accumulator
from accum_impls._trainers.factors import Division
from accum_impls._trainers.job import Job, MicroBatch, Options
from accum_impls._trainers.patches import replaced

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_STRATEGIES = {"DDPStrategy", "FSDPStrategy", "ModelParallelStrategy", "SingleDeviceStrategy"}
_REFUSED = {"DeepSpeedStrategy", "SingleDeviceXLAStrategy", "XLAStrategy"}
_AT_THE_END = "Clip it with gradient_clip_val, or change it in on_before_optimizer_step."


def install(trainer: Any, options: Options) -> None:
    strategy = trainer.strategy
    names = {each.__name__ for each in type(strategy).__mro__}
    if names & _REFUSED or not names & _STRATEGIES:
        raise ValueError(
            f"make_exact refuses Lightning's {type(strategy).__name__}, which does not leave "
            "accumulation to Lightning's own loop. Use DDP or FSDP."
        )
    modules = (each.__module__ for each in type(trainer).__mro__)
    package = next(each for name in modules for each in _PACKAGES if name.startswith(f"{each}."))
    # First, so that other callbacks see the corrected gradient.
    trainer.callbacks.insert(0, _callback(package, options))


def _callback(package: str, options: Options) -> Any:
    return type("MakeExact", (_Hooks, import_module(package).Callback), {})(package, options)


class _Hooks:
    def __init__(self, package: str, options: Options) -> None:
        self._package, self._options, self._patches = package, options, ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        return _callback, (self._package, self._options)  # for ddp_spawn

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if not module.automatic_optimization:
            raise ValueError(
                "make_exact needs Lightning's automatic optimization. In a step of your own, use "
                "accum_impls.Stream."
            )
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            raise ValueError("make_exact needs a training_step that takes a batch.")
        if any(isinstance(each, torch.optim.LBFGS) for each in trainer.optimizers):
            raise ValueError("LBFGS runs only the last micro-batch again, so it is never exact.")
        job = Job(lambda: [module], lambda: trainer.optimizers, trainer.world_size)
        self._accumulator = Accumulator(job, self._options.separate_terms)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        k = trainer.accumulate_grad_batches
        if index % k == 0:
            self._accumulator.clear()  # Lightning clears the gradient here
        ends_the_epoch = trainer.is_last_batch or index + 1 == trainer.num_training_batches
        step = partial(self._step, module, k, (index + 1) % k == 0 or ends_the_epoch)
        wrapped = update_wrapper(partial(step, module.training_step), module.training_step)
        self._patches.close()
        self._patches.enter_context(replaced(module, "training_step", wrapped))

    def on_after_backward(self, *_: Any) -> None:
        self._accumulator.correct()
        if len(self._accumulator):
            self._accumulator.note_gradient()

    def on_before_optimizer_step(self, *_: Any) -> None:
        self._accumulator.correct()  # if the window's last step returned None

    def on_train_batch_end(self, *_: Any) -> None:
        self._patches.close()  # so that the module can be copied and saved

    def on_train_epoch_end(self, *_: Any) -> None:
        self._patches.close()

    def on_exception(self, *_: Any) -> None:
        self._patches.close()

    def _step(
        self, module: Any, k: int, is_last: bool, step: Callable[..., Any], batch: Any, *rest: Any
    ) -> Any:
        accumulator, log, logged = self._accumulator, module.log, []
        count = None if self._options.count is None else self._options.count(batch)

        def hold(name: str, value: Any, *args: Any, **options: Any) -> None:
            logged.append((name, args, {"value": value, **options}))

        with replaced(module, "log", hold):  # until the window's mean is known
            output = step(batch, *rest)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Tensor):
            accumulator.require_an_intact_gradient(_AT_THE_END)
            weighted = accumulator.add(loss, MicroBatch(batch, Division(k, k), k, count))
            is_named = isinstance(output, Mapping)
            output = with_members(output, {**output, "loss": weighted}) if is_named else weighted
        mean = accumulator.finish() if is_last and len(accumulator) else None
        for name, args, given in logged:
            options = _as_the_windows(given, loss, mean)
            log(name, options.pop("value"), *args, **options)
        return output


def _as_the_windows(
    arguments: dict[str, Any], loss: Any, mean: tuple[float, float] | None
) -> dict[str, Any]:
    """A logged loss becomes the window's mean, and counts once in the epoch's."""
    value = arguments["value"]
    if not isinstance(loss, Tensor) or arguments.get("reduce_fx", "mean") not in ("mean", "avg"):
        return arguments
    if isinstance(value, Tensor):
        is_the_loss = value.data_ptr() == loss.data_ptr()
    else:
        is_the_loss = isinstance(value, float) and repr(value) == repr(loss.item())
    if not is_the_loss:
        return arguments
    if mean is None:
        return arguments | {"value": loss.detach().nan_to_num(), "batch_size": 0}
    value = torch.full((), mean[0], device=loss.device)
    return arguments | {"value": value, "batch_size": max(round(mean[1]), 1)}
