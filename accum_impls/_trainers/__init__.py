"""`make_exact`. A framework's file is imported only when it is given that framework's object."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from torch import Tensor

from accum_impls._trainers.job import Options

T = TypeVar("T")

_MARK = "_accum_impls_options"
_FILES = {
    ("transformers", "Trainer"): "with_transformers",
    ("lightning", "Trainer"): "with_lightning",
    ("pytorch_lightning", "Trainer"): "with_lightning",
    ("accelerate", "Accelerator"): "with_accelerate",
}


def make_exact(
    trainer: T,
    *,
    count: Callable[[Any], Tensor | float] | None = None,
    tuned: bool = False,
    max_tokens: int | None = None,
    separate_terms: bool = False,
) -> T:
    """Gives each of a framework's optimizer steps the full batch's gradient.

    Your `training_step`, `compute_loss` or loop stays as it is. What its loss was divided by is
    read off each pass, and the gradient is corrected before it is clipped.

    Args:
        trainer: A Trainer of transformers, TRL or Lightning, or an Accelerator, before it trains.
        count: Gives the denominator of your mean loss for a micro-batch. It is needed only where
            the loss hides that, as a fused kernel or compiled code does.
        tuned: For a causal language model in Trainer or SFTTrainer, also packs each window and
            computes logits only for its targets.
        max_tokens: With `tuned`, the most tokens in one pass. If it is left out, that is the size
            of the largest padded micro-batch so far.
        separate_terms: Gives each term of the loss a backward pass of its own. Without it, only
            terms whose counts differ in a window's first micro-batch get one.

    Returns:
        `trainer` itself. A second call with the same options, or with none, changes nothing.

    Raises:
        ValueError: With the cause, for what cannot be made exact. That is at once where the
            settings show it, and otherwise during training, before the window's update.
    """
    options = Options(count, separate_terms, tuned, max_tokens)
    kinds = ((each.__module__.partition(".")[0], each.__name__) for each in type(trainer).__mro__)
    file = next((_FILES[each] for each in kinds if each in _FILES), None)
    if file is None:
        given = f"the class {trainer.__name__}" if isinstance(trainer, type) else None
        raise ValueError(
            "make_exact takes a Trainer of transformers, TRL or Lightning, or an Accelerator, and "
            f"got {given or type(trainer).__name__}. For a loop of your own there is "
            "token_normalized."
        )
    if (earlier := vars(trainer).get(_MARK)) is not None:
        if options not in (earlier, Options()):
            raise ValueError("This trainer was made exact with other options. Call it only once.")
        return trainer
    _require_fitting(options, file)
    import_module(f"{__name__}.{file}").install(trainer, options)
    vars(trainer)[_MARK] = options
    if file == "with_transformers":  # its accelerator must not be mended on top
        vars(vars(trainer)["accelerator"]).setdefault(_MARK, options)
    return trainer


def _require_fitting(options: Options, file: str) -> None:
    if options.count is not None and not callable(options.count):
        raise ValueError("count= is a function that takes a micro-batch and returns a number.")
    if options.tuned and file != "with_transformers":
        raise ValueError(
            "tuned=True is for Trainer and SFTTrainer. In a loop of your own, the tuned path is "
            "fused(model, pack(batch, max_tokens), causal_lm(chunked_head=True))."
        )
    if options.max_tokens is not None and not (options.tuned and options.max_tokens > 0):
        raise ValueError("max_tokens= is a positive number, and goes with tuned=True.")
