"""`check_strategy`: one strategy on generated models and batches. Needs hypothesis."""

from functools import partial
from typing import get_args

import torch

from accum_impls.verify._cases import search
from accum_impls.verify._cases.case import Scope, read_case
from accum_impls.verify._cases.runner import run_case
from accum_impls.verify._errors import UnusableError
from accum_impls.verify._precision import Precision
from accum_impls.verify._signatures import Strategy, name_of, require_signature

__all__ = ["check_strategy"]


def check_strategy(
    strategy: Strategy,
    *,
    device: str | torch.device = "cpu",
    precision: Precision = "fp32",
    several_terms: bool = False,
    examples: int = 50,
    seed: int = 0,
    replay: str | None = None,
) -> None:
    """Checks a strategy on generated models and batches, on one rank, as a line in a test.

    Args:
        strategy: A function of `(model, micro_batches, objective)` that leaves the window's
            gradient in `.grad`.
        device: Where the cases run.
        precision: "fp32", "fp64", or autocast in "bf16" or "fp16".
        several_terms: Also draws objectives that return `{term: sum}`.
        examples, seed: How many cases are drawn, and which.
        replay: The case from a failure's message. Only that case is run.

    Raises:
        AssertionError: With the cause and the fix, unless the strategy equals the full batch.
        ValueError: If the strategy cannot be run at all, or an argument is out of range.
    """
    __tracebackhide__ = True
    require_signature(strategy)
    if precision not in get_args(Precision):
        raise UnusableError(f"precision is one of {get_args(Precision)}, not {precision!r}.")
    if examples < 1:
        raise UnusableError(f"examples has to be at least 1, not {examples}.")
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise UnusableError(f"device={str(device)!r} needs a GPU, and torch finds none.")
    run = partial(run_case, strategy, device=str(device))
    if replay is None:
        scope = Scope((precision,), several_terms=several_terms)
        outcome = search.search(run, scope, examples, seed)
    elif (case := read_case(replay)).ranks > 1:
        raise UnusableError("That case has several ranks. Replay it with accum-bench verify.")
    else:
        outcome = search.replay(run, case)
    if not outcome.verdict:
        place = "" if device == "cpu" else f", device={str(device)!r}"
        call = f"check_strategy({name_of(strategy)}{place}, replay="
        raise AssertionError(outcome.account(lambda code: f"{call}{code!r})"))
