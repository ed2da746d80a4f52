"""Widens the script's arithmetic, so that rounding cannot hide a fault or look like one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .patches import Function, argument, around, on_import, with_argument
from .settings import mark, settings

_SIXTEEN_BITS = (torch.float16, torch.bfloat16)
_IS_OFF = settings().width == "own"
_WIDE = torch.float64 if settings().width == "float64" else torch.float32
_NARROW = (*_SIXTEEN_BITS, torch.float32) if _WIDE is torch.float64 else _SIXTEEN_BITS
_real_to = Tensor.to


def install() -> None:
    around(torch, "set_float32_matmul_precision")(_keep_full_matmuls)
    if _IS_OFF:
        return
    torch.set_default_dtype(_WIDE)
    around(torch.autocast, "__init__")(_without_autocast)
    around(torch, "set_default_dtype")(_with_wide_dtypes)
    around(Tensor, "to", "type")(_with_wide_dtypes)
    around(Tensor, "half", "bfloat16")(_instead_of_sixteen_bits)
    if _WIDE is torch.float64:
        around(Tensor, "float")(_instead_of_sixteen_bits)
    nn.modules.module.register_module_parameter_registration_hook(_widen_in_place)
    nn.modules.module.register_module_buffer_registration_hook(_widen_in_place)
    on_import("torch.distributed.fsdp._fully_shard._fsdp_api", _without_mixed_precision)


def widened(value: Any) -> Any:
    """An argument of a model or a loss."""
    if isinstance(value, Tensor) and value.dtype in _NARROW and not _IS_OFF:
        return value.to(_WIDE)
    return value


def _keep_full_matmuls(original: Function, precision: str) -> None:
    if precision != "highest":
        mark("off-tf32")


def _without_autocast(original: Function, *args: Any, **kwargs: Any) -> None:
    if argument(args, kwargs, 3, "enabled", True):
        mark("off-autocast")
    args, kwargs = with_argument(args, kwargs, 3, "enabled", False)
    original(*args, **kwargs)


def _wide(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in _NARROW:
        if value in _SIXTEEN_BITS:
            mark("off-16_bits")
        return _WIDE
    return value


def _with_wide_dtypes(original: Function, *args: Any, **kwargs: Any) -> Any:
    return original(*map(_wide, args), **{name: _wide(each) for name, each in kwargs.items()})


def _instead_of_sixteen_bits(original: Function, tensor: Tensor, **kwargs: Any) -> Tensor:
    if original.__name__ != "float":
        mark("off-16_bits")
    return _real_to(tensor, _WIDE, **kwargs)


def _widen_in_place(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    if tensor is not None and type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in _NARROW:
        tensor.data = _real_to(tensor.data, _wide(tensor.dtype))


def _without_mixed_precision(module: Any) -> None:
    @around(module.MixedPrecisionPolicy, "__init__")
    def plain(original: Function, *args: Any, **kwargs: Any) -> None:
        _with_wide_dtypes(original, *args, **kwargs)
