"""Rewrites calls into torch, also those that backward makes, such as a checkpoint's second pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
Rewrite = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Call]


class Interception(TorchFunctionMode):
    """Also notes in `dtypes` those of all results that a gradient will flow through."""

    def __init__(
        self,
        *rewrites: Rewrite,
        around_backward: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        super().__init__()
        self._rewrites, self._around_backward = rewrites, around_backward
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.backward and args[0].requires_grad and kwargs.get("inputs") is None:
            return self._backward(*args, **kwargs)
        for rewrite in self._rewrites:
            func, args, kwargs = rewrite(func, args, kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.requires_grad:
            self.dtypes.add(result.dtype)
        return result

    def _backward(self, loss: Tensor, gradient: Tensor | None = None, **options: Any) -> None:
        # torch turns a mode off while it handles a call. An edge is no tensor, so backward from
        # it does not come back here, and can run with the mode on.
        edge = get_gradient_edge(loss)
        with self, self._around_backward():
            torch.autograd.backward([edge], None if gradient is None else [gradient], **options)
