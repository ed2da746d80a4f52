"""Finds a strategy by its name, and runs generated cases for it here or on a pool of ranks."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module

import accum_impls
from accum_bench.catalogue import GRAD_CACHED, TUNED
from accum_bench.errors import InputError, unknown
from accum_bench.process.calls import CallFailedError
from accum_bench.process.rank_pool import RankPool
from accum_bench.process.supervisor import LEAST_SET_UP_S
from accum_bench.user_code.loader import load_own_strategy
from accum_impls.bench_api import Case, Finding, Runner, Strategy, run_case, verdict_of
from accum_impls.verify import Verdict

# NCCL's watchdog ends a rank that waits too long, and gloo one that gets another collective.
_OUT_OF_STEP = re.compile(r"Watchdog caught|collective.*timeout|EnforceNotMet|preamble", re.I)


@contextmanager
def runner_for(
    name: str, ranks: int, device: str, parallel: str, timeout: float
) -> Iterator[Runner]:
    if ranks == 1:
        yield partial(run_case, load_strategy(name), device=device)
        return
    with closing(RankPool(ranks, device, timeout)) as pool:
        pool.run_within(LEAST_SET_UP_S, prepare, name, parallel)
        yield partial(run_on_ranks, pool, name, device=device, parallel=parallel)


def prepare(name: str, parallel: str) -> None:
    """Slow imports must not count as a hang."""
    load_strategy(name)
    import_module("torch._dynamo")
    if parallel != "ddp":
        import_module("torch.distributed.fsdp")


def run_on_ranks(
    pool: RankPool, name: str, case: Case, with_diagnosis: bool, *, device: str, parallel: str
) -> Verdict:
    try:
        verdict = pool.run(_run_named, name, case, with_diagnosis, device, parallel)[0]
    except CallFailedError as error:
        if error.failure.status == "timeout":
            return verdict_of(Finding("hang", str(error)))
        if not _OUT_OF_STEP.search(error.failure.log):
            raise
        return verdict_of(Finding("hang", "The ranks made collectives that do not match."))
    if verdict.cause == "world_size_factor":
        # A constant factor of 2 looks the same on two ranks, but it also shows on one.
        alone = replace(case, windows=tuple(window[:1] for window in case.windows))
        second = _run_named(name, alone, True, device, parallel)
        if second.cause == "wrong_scale" and abs((second.scale or 0) - (verdict.scale or 0)) < 1e-6:
            return replace(
                verdict, cause=second.cause, explanation=second.explanation, fix=second.fix
            )
    return verdict


def _run_named(name: str, case: Case, with_diagnosis: bool, device: str, parallel: str) -> Verdict:
    return run_case(load_strategy(name), case, with_diagnosis, device=device, parallel=parallel)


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
