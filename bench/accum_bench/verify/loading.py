"""From a name on the command line to a strategy."""

import accum_impls
from accum_bench.catalogue import GRAD_CACHED, TUNED
from accum_bench.errors import InputError, unknown
from accum_bench.user_code.loader import load_own_strategy
from accum_impls.verify._signatures import Strategy

BUILT_IN = ("naive", "no_sync", "loss_scaled", "token_normalized", "fused")

_FORMS = "Your own is named as file.py:function or module:function."
_ELSEWHERE = {
    TUNED: "tuned is fused with a split and an objective of its own. Verify fused here, and the "
    "three together with accum-bench run.",
    GRAD_CACHED: "grad_cached takes another kind of objective. Verify it with accum-bench run "
    "--workload contrastive, or on a workload of your own.",
}


def load_strategy(name: str) -> Strategy:
    if name in BUILT_IN:
        return getattr(accum_impls, name)
    if name in _ELSEWHERE:
        raise InputError(_ELSEWHERE[name])
    source, _, attribute = name.rpartition(":")
    if source and attribute:
        return load_own_strategy(name)
    if name.rstrip(":").endswith(".py"):
        raise InputError(f"Name the function too: {name.rstrip(':')}:function.")
    raise InputError(f"{unknown('strategy', name, BUILT_IN)} {_FORMS}")
