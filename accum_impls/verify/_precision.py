"""The precisions a step can run in, and how a gradient is read in each."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler

Precision = Literal["fp64", "fp32", "bf16", "fp16"]
Gradient = dict[str, Tensor]

UNIT_ROUNDOFF: dict[Precision, float] = {
    "fp64": 2.0**-53,
    "fp32": 2.0**-24,
    "bf16": 2.0**-8,
    "fp16": 2.0**-11,
}
_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FINEST_FIRST = sorted(UNIT_ROUNDOFF, key=lambda name: UNIT_ROUNDOFF[name])
FIRST_SCALE = 2.0**16  # GradScaler's own


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    dtype = _AUTOCAST_DTYPES.get(precision)
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


@contextmanager
def callers_autocast_off(device: torch.device) -> Iterator[None]:
    """Not autocast(enabled=False): inside that, an inner autocast no longer clears its cache."""
    was_on = torch.is_autocast_enabled(device.type)
    torch.set_autocast_enabled(device.type, False)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device.type, was_on)


def gradient_left_by(
    step: Callable[[GradScaler | None], object],
    model: nn.Module,
    precision: Precision,
    *,
    scaled: bool = True,
) -> Gradient:
    """Run `step(scaler)` on cleared gradients and take them, unscaled, off the model.

    In fp16 an overflow is ordinary: the scale is halved and the step repeated, as in training.
    """
    device = next(model.parameters()).device
    scale = FIRST_SCALE if precision == "fp16" and scaled else None
    while True:
        model.zero_grad()
        step(None if scale is None else GradScaler(device.type, init_scale=scale))
        gradient = gradient_of(model)
        model.zero_grad()
        if scale is None:
            return gradient
        if scale <= 1 or all(each.isfinite().all() for each in gradient.values()):
            return {name: each / scale for name, each in gradient.items()}
        scale /= 2


def gradient_of(model: nn.Module) -> Gradient:
    """Whole, dense and real tensors, with zeros for None. Under FSDP2 this is a collective."""
    return {
        name: dense_gradient(each) for name, each in model.named_parameters() if each.requires_grad
    }


def dense_gradient(parameter: Tensor) -> Tensor:
    each: Any = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    each = _gathered(each) if hasattr(each, "full_tensor") else each.to_dense()
    return (torch.view_as_real(each) if each.is_complex() else each).detach()


def _gathered(sharded: Any) -> Tensor:
    """By a plain all-reduce, since full_tensor() kills the process for a CUDA tensor on gloo."""
    mesh, placement = sharded.device_mesh, sharded.placements[0]
    # Under CPUOffloadPolicy the shards are on the CPU, and NCCL takes no tensor from there.
    sharded = sharded.to(mesh.device_type) if sharded.is_cpu else sharded
    if mesh.ndim > 1 or not placement.is_shard():
        return sharded.full_tensor()
    local = sharded.to_local().detach()
    whole = local.new_zeros(sharded.shape)
    if local.numel():
        whole.chunk(mesh.size(), placement.dim)[mesh.get_local_rank()].copy_(local)
    dist.all_reduce(whole, group=mesh.get_group())
    return whole


def coarsest(dtypes: Iterable[torch.dtype]) -> Precision:
    """The precision that rounds at least as much as each of these floating-point dtypes."""
    roundoff = max(torch.finfo(dtype).eps / 2 for dtype in dtypes)
    return next((name for name in _FINEST_FIRST if UNIT_ROUNDOFF[name] >= roundoff), "bf16")
