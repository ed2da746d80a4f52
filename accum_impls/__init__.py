"""Gradient accumulation that goes into a training loop. Needs only torch."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from accum_impls._batches.packing import pack
from accum_impls._batches.splitting import split, split_by_tokens, windows
from accum_impls._core.fp32_sums import with_fp32_sums
from accum_impls._core.oom import with_oom_backoff
from accum_impls._core.stream import Stream
from accum_impls._lm import causal_lm
from accum_impls._objective import Objective, WholeBatchObjective, WindowResult
from accum_impls._trainers import make_exact
from accum_impls.strategies.fused import fused
from accum_impls.strategies.grad_cached import grad_cached
from accum_impls.strategies.loss_scaled import loss_scaled
from accum_impls.strategies.naive import naive
from accum_impls.strategies.no_sync import no_sync
from accum_impls.strategies.token_normalized import token_normalized

if TYPE_CHECKING:
    from accum_impls import verify

__all__ = [
    "Objective",
    "Stream",
    "WholeBatchObjective",
    "WindowResult",
    "causal_lm",
    "fused",
    "grad_cached",
    "loss_scaled",
    "make_exact",
    "naive",
    "no_sync",
    "pack",
    "split",
    "split_by_tokens",
    "token_normalized",
    "verify",
    "windows",
    "with_fp32_sums",
    "with_oom_backoff",
]


def __getattr__(name: str) -> ModuleType:
    if name == "verify":  # a training loop should not wait for it to load
        return import_module(f"{__name__}.verify")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
