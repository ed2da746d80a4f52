"""Runs each framework on the planned model, so that only a checked setting is offered."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accum_bench.process.calls import CallFailedError
from accum_bench.process.failures import ChildFailure
from accum_bench.process.isolation import Isolation
from accum_bench.process.rank_pool import RankPool
from accum_bench.process.supervisor import LEAST_SET_UP_S
from accum_bench.run.plan.measurements import Measurer
from accum_bench.run.plan.settings import TRAINER, Outcome, candidates, in_words

_NEEDS = {
    TRAINER: ("transformers", "accelerate"),
    "accelerate": ("transformers", "accelerate"),
    "lightning": ("transformers", "lightning"),
}


def framework_lines(measurer: Measurer, windows: int, rows: int, batch_fits: bool) -> Iterator[str]:
    """They all take micro-batches of one size, so `rows` divides each rank's share."""
    with _checker(measurer.ranks, max(measurer.timeout, LEAST_SET_UP_S)) as check:
        for framework, needs in _NEEDS.items():
            settings = candidates(framework, rows, measurer.share // rows, batch_fits)
            outcomes: list[Outcome] | ChildFailure
            if missing := [each for each in needs if find_spec(each) is None]:
                outcomes = [Outcome("inconclusive", f"run pip install {' '.join(missing)} first")]
            else:
                outcomes = check(framework, settings, measurer.recipe, windows, Path.cwd())
                measurer.sources.require_unchanged()
            if isinstance(outcomes, ChildFailure):
                outcomes = [Outcome("inconclusive", f"{outcomes.status}: {outcomes.message}")]
            yield in_words(framework, settings, outcomes)


@contextmanager
def _checker(ranks: int, timeout: float) -> Iterator[Callable[..., list[Outcome] | ChildFailure]]:
    """Two ranks stand for any number: a framework's arithmetic is the same beyond them."""
    if ranks == 1:
        modules = ["accum_bench.run.plan.trial", "transformers.trainer"]
        with closing(Isolation("cpu", modules, timeout)) as isolation:
            yield partial(isolation.run, _check)
        return

    def on_two_ranks(*arguments: Any) -> list[Outcome] | ChildFailure:
        try:
            return pool.run(_check, *arguments)[0]
        except CallFailedError as failed:
            return failed.failure

    with closing(RankPool(2, "cpu", timeout)) as pool:
        yield on_two_ranks


def _check(*arguments: Any) -> list[Outcome]:
    from accum_bench.run.plan.trial import (
        check_settings,  # it needs transformers, and this does not
    )

    return check_settings(*arguments)
