"""All knowledge of how a model is spread over ranks."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from accum_impls.graph import leaves_of


class Ranks:
    """The processes that share a window. A plain model without `group` is a single rank."""

    def __init__(self, model: nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
        modules = list(model.modules())
        _refuse_sharding(modules)
        self._model = model
        self._wrappers = [each for each in modules if isinstance(each, DistributedDataParallel)]
        if group is None and self._wrappers:
            group = self._wrappers[0].process_group
        self._group = group
        self.size = 1 if group is None else dist.get_world_size(group)
        for wrapper in self._wrappers:
            _check_wrapper(wrapper, self.size)

    def sum(self, values: dict[Any, Tensor]) -> dict[Any, Tensor]:
        """Add up scalars over the ranks, in one collective."""
        if self.size == 1:
            return values
        names = sorted(values)
        stacked = torch.stack([values[name] for name in names])
        dist.all_reduce(stacked, group=self._group)
        return dict(zip(names, stacked.unbind(), strict=True))

    @contextmanager
    def average_gradients(self, enabled: bool = True) -> Iterator[None]:
        """Goes around forward *and* backward: DDP decides during forward whether it will sync."""
        with ExitStack() as stack:
            if not enabled:
                for wrapper in self._wrappers:
                    stack.enter_context(wrapper.no_sync())
            yield
        if enabled and self.size > 1 and not self._wrappers:
            self._average_unwrapped()

    def finish_reduction(self, loss: Tensor) -> None:
        """Call after backward, in case the micro-batch left a parameter unused.

        Default DDP waits for a gradient from every parameter. Without one it never reduces that
        bucket, and says nothing until the next window.
        """
        for wrapper in self._wrappers:
            if wrapper.require_backward_grad_sync and _still_waiting(wrapper):
                reached = {id(leaf) for leaf in leaves_of(loss)}
                unused = [p for p in _trainable(wrapper) if id(p) not in reached]
                _VisitWithoutGradient.apply(*unused).backward()

    def _average_unwrapped(self) -> None:
        for parameter in _trainable(self._model):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad.div_(self.size), group=self._group)


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DDP and torch.compile, which can be called without a collective."""
    if isinstance(model, DistributedDataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner)


class _VisitWithoutGradient(torch.autograd.Function):
    """Its backward runs each parameter's hooks, DDP's among them, and changes no gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _still_waiting(wrapper: DistributedDataParallel) -> bool:
    try:
        wrapper._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def _check_wrapper(wrapper: DistributedDataParallel, size: int) -> None:
    if wrapper.static_graph:
        raise ValueError(
            "DDP with static_graph=True fails on a first pass that does not sync. "
            "Wrap the model without static_graph."
        )
    if (averaged := dist.get_world_size(wrapper.process_group)) != size:
        raise ValueError(
            f"The window is shared by {size} ranks, but DDP averages over {averaged}. "
            "Leave `group` out, or pass the one that DDP was given."
        )


def _refuse_sharding(modules: list[nn.Module]) -> None:
    # These modules are slow to import, and a model that uses them has imported them already.
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        sharded = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)
        if any(isinstance(module, sharded) for module in modules):
            raise NotImplementedError("FSDP is not supported; use a plain model or DDP.")
    if tensor := sys.modules.get("torch.distributed.tensor"):
        parameters = (p for module in modules for p in module._parameters.values())
        if any(isinstance(parameter, tensor.DTensor) for parameter in parameters):
            raise NotImplementedError(
                "Tensor parallelism (DTensor) is not supported; use a plain model or DDP."
            )
