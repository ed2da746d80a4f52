"""Gradient accumulation that goes into a training loop. Needs only torch."""

from accum_impls import verify
from accum_impls.language_model import causal_lm
from accum_impls.objective import Objective, WindowResult
from accum_impls.splitting import split, split_by_tokens
from accum_impls.strategies.fused import fused
from accum_impls.strategies.loss_scaled import loss_scaled
from accum_impls.strategies.naive import naive
from accum_impls.strategies.no_sync import no_sync
from accum_impls.strategies.token_normalized import token_normalized

__all__ = [
    "Objective",
    "WindowResult",
    "causal_lm",
    "fused",
    "loss_scaled",
    "naive",
    "no_sync",
    "split",
    "split_by_tokens",
    "token_normalized",
    "verify",
]
