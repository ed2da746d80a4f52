"""Carries the hooks and attributes of parameters to a model's copy. deepcopy drops both."""

from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from accum_impls import _torch
from accum_impls._torch import tree_leaves
from accum_impls.verify._errors import UnusableError, quote
from accum_impls.verify._model.closures import deep_copy, reachable, variables_of
from accum_impls.verify._model.interception import Call, Interception

_WAY_OUT = "Remove the hook, and do its work once, after the window."


@dataclass
class _Hook:
    """The copy of a hook. It may still reach the original model, as through a class."""

    function: Any
    name: str
    is_after_accumulation: bool
    originals: list[WeakValueDictionary[int, Tensor]]

    def __call__(self, tensor: Tensor) -> Any:
        version, had_gradient = _torch.version_of(tensor), self._has_gradient(tensor)
        with Interception(self._refuse_the_original):
            result = self.function(tensor)
        if had_gradient and (tensor.grad is None or _torch.version_of(tensor) != version):
            raise UnusableError(
                f"A hook on {self.name} steps it or takes its gradient out of .grad, so no "
                f"gradient is left to compare. {_WAY_OUT}"
            )
        return result

    def _has_gradient(self, tensor: Tensor) -> bool:
        return self.is_after_accumulation and tensor.grad is not None

    def _refuse_the_original(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call:
        if any(id(each) in own for each in tree_leaves((args, kwargs)) for own in self.originals):
            raise UnusableError(
                f"A hook on {self.name} uses your model itself, where a copy is due. {_WAY_OUT}"
            )
        return func, args, kwargs


def carry_over(model: nn.Module, twin: nn.Module, memo: dict[int, Any]) -> None:
    """`memo` is from the deepcopy that made `twin`."""
    pairs = list(zip(model.named_parameters(), twin.parameters(), strict=False))
    memo.update({id(original): own for (_, original), own in pairs})
    originals = WeakValueDictionary[int, Tensor]({id(each): each for each in model.parameters()})
    for (name, original), own in pairs:
        for key in vars(original).keys() - vars(own).keys():
            with suppress(Exception):  # such as a process group; code that needs it will raise
                vars(own)[key] = deep_copy(vars(original)[key], memo)
        for is_after, hook in _hooks_of(original) if original.requires_grad else ():
            is_a_copy = isinstance(hook, _Hook)
            try:
                function = deep_copy(hook.function if is_a_copy else hook, memo)
            except Exception as error:
                raise UnusableError(
                    f"A hook on {name} cannot be copied ({quote(error)}). {_WAY_OUT}"
                ) from error
            guarded = [originals, *(hook.originals if is_a_copy else ())]
            register = own.register_post_accumulate_grad_hook if is_after else own.register_hook
            register(_Hook(function, name, is_after, guarded))


def hooked(model: nn.Module) -> list[str]:
    return [name for name, each in model.named_parameters() if _hooks_of(each)]


def remove_hooks(twin: nn.Module) -> None:
    for parameter in twin.parameters():
        for is_after in (False, True):
            _torch.gradient_hooks(parameter, after_accumulation=is_after).clear()


def refuse_shared_state(model: nn.Module, strategy: Any) -> None:
    """A hook's copy has state of its own, so it would miss what the strategy tells it."""
    if not (hooks := [hook for each in model.parameters() for _, hook in _hooks_of(each)]):
        return
    known = {id(each) for each in (*model.modules(), *model.parameters(), *model.buffers())}
    of_hooks, of_strategy = reachable(hooks, known), reachable(strategy, known)

    def variables(found: dict[int, Any], use: str) -> set[tuple[int, str]]:
        functions = (each for each in found.values() if isinstance(each, FunctionType))
        return {variable for each in functions for variable in variables_of(each, use)}

    shared = [of_hooks[key] for key in of_hooks.keys() & of_strategy.keys()]
    if (
        any(isinstance(e, list | dict | set) or _is_an_object(e) for e in shared)
        or variables(of_hooks, "LOAD") & variables(of_strategy, "STORE")
        or variables(of_hooks, "STORE") & variables(of_strategy, "LOAD")
    ):
        raise UnusableError(
            "The strategy shares state with a hook on a parameter, and a copy of the model cannot "
            "share it. Keep that state on the model or its parameters, or let the strategy "
            "register the hook."
        )


def _is_an_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value)


def _hooks_of(parameter: Tensor) -> list[tuple[bool, Any]]:
    """Each with whether it comes after the accumulation."""
    return [
        (is_after, hook)
        for is_after in (False, True)
        for hook in _torch.gradient_hooks(parameter, after_accumulation=is_after).values()
    ]
