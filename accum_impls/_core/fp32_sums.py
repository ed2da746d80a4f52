"""Adding up 16-bit gradients in fp32, since a 16-bit sum swallows small terms as it grows."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from accum_impls import _torch
from accum_impls._core.parallel import fsdp2_modules
from accum_impls._core.trained_tensors import Trained

# With fewer passes the sum adds little to the error of the passes themselves.
_PASSES = 16


@dataclass
class Fp32Request:
    was_met: bool = False


_request: ContextVar[Fp32Request | None] = ContextVar("fp32_request", default=None)


@contextmanager
def requesting_fp32_sums() -> Iterator[Fp32Request]:
    """For a window of any length."""
    token = _request.set(request := Fp32Request())
    try:
        yield request
    finally:
        _request.reset(token)


def needs_fp32_sums(passes: int) -> bool:
    if (request := _request.get()) is not None:
        request.was_met = True
    return passes >= _PASSES or request is not None


class Fp32Sums:
    """Under FSDP2 the gathered weights are among the leaves, and hold the sum until a sync."""

    def __init__(self, trained: Trained) -> None:
        self._trained = trained
        self.sums: dict[Tensor, Tensor] = {}

    @property
    def is_needed(self) -> bool:
        return any(each.requires_grad and each.element_size() == 2 for each in self._trained)

    def _take(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        if gradient is None or gradient.element_size() != 2:
            return
        if parameter in self.sums:
            self.sums[parameter] += gradient
        else:
            self.sums[parameter] = gradient.float()
        parameter.grad = None

    def take_all(self) -> None:
        for parameter in self._trained:
            self._take(parameter)

    def put_back(self) -> None:
        for parameter in list(self.sums):
            self._take(parameter)
            parameter.grad = self.sums.pop(parameter).to(parameter.dtype)


def with_fp32_sums(strategy: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a strategy so that 16-bit gradients are added up in fp32, whatever k is.

    The built-in strategies do so by themselves in a window of 16 or more micro-batches.

    Args:
        strategy: Any strategy. One of your own finds the rounded sum in `.grad` after every pass.

    Returns:
        A strategy with the same arguments, which leaves the rounded sum in `.grad`.

    Raises:
        NotImplementedError: From the returned strategy, for one of your own under FSDP2.
    """

    def accumulate(
        model: nn.Module, micro_batches: Iterable[Any], objective: Any, **options: Any
    ) -> Any:
        is_sharded = bool(fsdp2_modules(model.modules()))
        # A built-in strategy meets the request. The hooks serve any other.
        with requesting_fp32_sums() as request, ExitStack() as hooks:
            for parameter in () if is_sharded else model.parameters():
                if parameter.requires_grad and parameter.element_size() == 2:
                    own = _RunningSum(parameter)
                    hooks.enter_context(parameter.register_hook(own.before))
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(own.after))
            result = strategy(model, micro_batches, objective, **options)
        if is_sharded and not request.was_met:
            raise NotImplementedError("Under FSDP2, with_fp32_sums needs a built-in strategy.")
        return result

    return accumulate


class _RunningSum:
    """It starts again from `.grad` whenever the strategy has scaled, synced or cleared that."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter
        self._total: Tensor | None = None
        self._incoming: Tensor | None = None
        self._written: tuple[Tensor, int] | None = None

    @torch.no_grad()
    def before(self, incoming: Tensor | None) -> None:
        gradient, written = self._parameter.grad, self._written
        if gradient is None or gradient.is_sparse:
            self._total = self._incoming = self._written = None
            return
        if (
            written is None
            or written[0] is not gradient
            or written[1] != _torch.version_of(gradient)
        ):
            self._total = gradient.float()
        self._incoming = incoming  # not added yet, since autograd.grad() comes here too

    @torch.no_grad()
    def after(self, parameter: Tensor) -> None:
        incoming, self._incoming = self._incoming, None
        if incoming is not None and self._total is not None and parameter.grad is not None:
            parameter.grad.copy_(self._total.add_(incoming))
            self._written = parameter.grad, _torch.version_of(parameter.grad)
