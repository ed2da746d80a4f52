"""A workload as a model, batches and an objective: a built-in task's, or a user's function's."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accum_bench.errors import InputError
from accum_bench.suites.suite import BuiltinModel
from accum_bench.user_code.loader import load_function
from accum_bench.workloads.tasks import BUILT_IN
from accum_impls import Objective, WholeBatchObjective
from accum_impls.bench_api import quote, reseed

_DUE = "It has to return (model, batches, objective)."


class Parts(NamedTuple):
    model: nn.Module
    batches: Any
    objective: Objective | WholeBatchObjective
    reference: Callable[[nn.Module, Any], Tensor] | None = None


def build(source: str, shape: BuiltinModel) -> Parts:
    """A built-in task's batches are left out: they come from the text."""
    if task := BUILT_IN.get(source):
        reseed(0, torch.device("cpu"))
        return Parts(task.model(shape), None, task.objective, task.reference)
    reseed(0, torch.device("cpu"))  # the file may build things as it is imported
    function = load_function(source, "workload")
    try:
        inspect.signature(function).bind()
    except TypeError:
        raise InputError(f"{source} is not a function without arguments. {_DUE}") from None
    reseed(0, torch.device("cpu"))
    try:
        returned = function()
    except (Exception, SystemExit) as error:
        raise InputError(f"{source} raised {quote(error)}") from error
    return _checked(returned, source)


def _checked(returned: Any, source: str) -> Parts:
    if not isinstance(returned, tuple | list) or len(returned) not in (3, 4):
        size = f" of {len(returned)}" if isinstance(returned, tuple | list) else ""
        raise InputError(f"{source} returned a {type(returned).__name__}{size}. {_DUE}")
    parts = Parts(*returned)
    if not isinstance(parts.model, nn.Module):
        problem = f"its model is a {type(parts.model).__name__}, not an nn.Module"
    elif not isinstance(parts.objective, Objective | WholeBatchObjective):
        problem = f"its objective is a {type(parts.objective).__name__}, not an Objective"
    elif not (parts.reference is None or callable(parts.reference)):
        problem = "a fourth value has to be a function of (model, batch) that gives the mean loss"
    elif any(map(nn.parameter.is_lazy, parts.model.parameters())):
        problem = "its model has lazy parameters, so run it once first"
    elif not any(each.requires_grad for each in parts.model.parameters()):
        problem = "its model has no parameter that requires a gradient"
    else:
        return parts
    raise InputError(f"{source}: {problem}. {_DUE}")
