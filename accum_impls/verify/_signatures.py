"""How a user's strategy and objective are called, and what is said when they cannot be."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from accum_impls.verify._errors import UnusableError

Strategy = Callable[..., Any]

ONLY_TERM = "loss"


def name_of(strategy: Strategy) -> str:
    inner = getattr(strategy, "func", strategy)
    return getattr(inner, "__name__", type(inner).__name__)


def require_signature(strategy: Any) -> None:
    due = "A strategy is called as strategy(model, micro_batches, objective)."
    if not callable(strategy):
        raise UnusableError(f"The strategy is a {type(strategy).__name__}, not callable. {due}")
    if inspect.isgeneratorfunction(strategy) or inspect.iscoroutinefunction(strategy):
        raise UnusableError(f"{name_of(strategy)} yields or is async, so a call runs none of it.")
    if (signature := _signature(strategy)) is None:
        return
    try:
        signature.bind(None, None, None)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise UnusableError(
            f"{name_of(strategy)}({names}) has the wrong signature: {error}. {due}"
        ) from None


def takes_scaler(strategy: Strategy) -> bool:
    """Only by name: a strategy that swallows **kwargs has not asked for one."""
    signature = _signature(strategy)
    return signature is not None and "scaler" in signature.parameters


def sums_in(returned: Any) -> dict[str, Tensor]:
    sums = _terms_in(returned, "loss")
    for value in sums.values():
        if not isinstance(value, Tensor):
            raise UnusableError(
                f"The loss is a {type(value).__name__}, and has to be a tensor with a gradient."
            )
    return {name: value.reshape(()) for name, value in sums.items()}


def counts_in(returned: Any) -> dict[str, float]:
    counts = {name: float(value) for name, value in _terms_in(returned, "count").items()}
    for count in counts.values():
        if not 0 <= count < math.inf:
            raise UnusableError(f"The count is {count}, and has to be a finite number from 0 up.")
    return counts


def _terms_in(returned: Any, role: str) -> dict[str, Any]:
    terms = dict(returned) if isinstance(returned, Mapping) else {ONLY_TERM: returned}
    for value in terms.values():
        if not hasattr(value, "__float__"):
            raise UnusableError(f"The {role} is a {type(value).__name__}, and has to be a number.")
        if math.prod(shape := getattr(value, "shape", ())) != 1:
            raise UnusableError(
                f"The {role} has the shape {tuple(shape)}, and has to be summed to one number."
            )
    return terms


def _signature(strategy: Strategy) -> inspect.Signature | None:
    try:
        return inspect.signature(strategy)
    except ValueError:  # a built-in
        return None
