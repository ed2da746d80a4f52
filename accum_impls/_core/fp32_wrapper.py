"""fp32 sums for a window of any length, and for a strategy that is not built in."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from accum_impls._core.fp32_sums import requesting_fp32_sums
from accum_impls._core.parallel import fsdp2_modules


def with_fp32_sums(strategy: Callable[..., Any]) -> Callable[..., Any]:
    """A strategy that keeps the running sum in fp32, and leaves it rounded in `.grad`."""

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
        if written is None or written[0] is not gradient or written[1] != gradient._version:
            self._total = gradient.float()
        self._incoming = incoming  # not added yet, since autograd.grad() comes here too

    @torch.no_grad()
    def after(self, parameter: Tensor) -> None:
        incoming, self._incoming = self._incoming, None
        if incoming is not None and self._total is not None and parameter.grad is not None:
            parameter.grad.copy_(self._total.add_(incoming))
            self._written = parameter.grad, parameter.grad._version
