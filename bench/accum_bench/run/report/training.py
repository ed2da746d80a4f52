"""What training showed: each configuration beside the full batch, and beside the seeds' spread."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from accum_bench.catalogue import FULL_BATCH
from accum_bench.report.phrases import listing, number, plural, relative_error, span
from accum_bench.results.schema import Trained, TrainedReference, Training
from accum_bench.results.statistics import mean_of
from accum_bench.results.store import Results

TRAINING_COLUMNS = ["held_out_loss", "weight_distance", "loss_gap", "loss_gap_low", "loss_gap_high"]
TRAINING_COLUMNS += ["training"]
SAME = "no measurable difference"

_ROUNDING = 1e-5  # of the loss
_NEGLIGIBLE = 0.1  # of the spread between seeds
_IN_SHORT = {
    "diverged": "a loss that is not finite",
    "higher loss": "a higher held-out loss",
    "lower loss": "a lower held-out loss",
    "unclear": "an unclear result",
    SAME: f"{SAME} in held-out loss",
}
_OPTIMIZERS = {"adamw": "AdamW", "sgd": "SGD"}


@dataclass(frozen=True)
class Reference:
    """The full batch's trainings in one scenario, for each seed."""

    plan: Training
    by_seed: dict[int, TrainedReference]

    @property
    def losses(self) -> list[float]:
        return [each.held_out_loss for each in self.by_seed.values()]

    @property
    def is_usable(self) -> bool:
        return bool(self.by_seed) and all(map(math.isfinite, self.losses))

    @property
    def first_loss(self) -> float:
        return next(iter(self.by_seed.values())).first_loss

    @property
    def learned_nothing(self) -> bool:
        return self.is_usable and fmean(self.losses) >= self.first_loss

    @property
    def loss_spread(self) -> float:
        """The standard deviation between seeds."""
        return float(np.std(self.losses, ddof=1)) if len(self.losses) > 1 else math.nan

    @property
    def weight_spread(self) -> float:
        others = (each for each in self.by_seed.values() if each.seed)
        return _mean([_share(each.distance_to_seed_0, each) for each in others])


def reference_of(results: Results, row: Any) -> Reference | None:
    """`row` is a configuration, or one of the summary's rows."""
    for plan in results.header.training:
        if (plan.workload, plan.batch) == (row.workload, row.batch):
            names = ("workload", "device", "precision", "batch")
            by_seed = {
                each.seed: each
                for each in results.of(TrainedReference)
                if all(getattr(each, name) == getattr(row, name) for name in names)
            }
            return Reference(plan, by_seed)
    return None


def training_figures(
    results: Results, index: int, trained: list[Trained], verdict: str
) -> dict[str, Any]:
    """Only once all seeds have finished, since a mean of others could not be compared."""
    own = results.header.configurations[index]
    reference = reference_of(results, own)
    if reference is None or index not in reference.plan.configurations:
        return {}
    if (own.strategy, own.ranks) == (FULL_BATCH, 1):
        if verdict == "fail":  # the workload's objective is not its reference
            return {}
        trained = [
            Trained(configuration=index, seed=seed, held_out_loss=each.held_out_loss, distance=0)
            for seed, each in reference.by_seed.items()
        ]
    if len(trained) < reference.plan.seeds:
        return {"training": "unfinished"}
    loss = _mean([each.held_out_loss for each in trained])
    if not math.isfinite(loss):
        return {"held_out_loss": math.inf, "training": "diverged"}
    if not reference.is_usable or len(reference.by_seed) < len(trained):
        return {"held_out_loss": loss, "training": "no reference"}
    pairs = [(each, reference.by_seed[each.seed]) for each in trained]
    gaps = [each.held_out_loss - full.held_out_loss for each, full in pairs]
    return {
        "held_out_loss": loss,
        "weight_distance": _mean([_share(each.distance, full) for each, full in pairs]),
        **dict(zip(("loss_gap", "loss_gap_low", "loss_gap_high"), mean_of(gaps), strict=True)),
        "training": _outcome(gaps, reference),
    }


def _outcome(gaps: list[float], reference: Reference) -> str:
    gap, low, high = mean_of(gaps)
    # The root mean square, since large gaps that cancel between seeds are still a difference.
    spread, size = reference.loss_spread, math.hypot(*gaps) / math.sqrt(len(gaps))
    if size <= _ROUNDING * abs(fmean(reference.losses)) or size <= _NEGLIGIBLE * spread:
        return SAME
    if low > 0 or high < 0:
        return "higher loss" if gap > 0 else "lower loss"
    return SAME if size <= spread else "unclear"


def _share(distance: float | None, full: TrainedReference) -> float:
    return math.nan if distance is None or not full.moved else distance / full.moved


def _mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else math.nan


def describe_training(plan: Training) -> str:
    clipping = f"clipping at {plan.clip:g}" if plan.clip else "no clipping"
    return (
        f"{plural(plan.steps, 'step')} of {_OPTIMIZERS[plan.optimizer]} at a learning rate of "
        f"{plan.learning_rate:g}, with {clipping} and {plural(plan.seeds, 'data seed')}"
    )


def training_in_short(results: Results, rows: pd.DataFrame) -> str:
    """How the wrong gradients came out, for the first screen."""
    wrong = rows[(rows.verdict == "fail") & rows.training.isin(_IN_SHORT)]
    if wrong.empty or (reference := reference_of(results, wrong.iloc[0])) is None:
        return ""
    plan, counts = reference.plan, wrong.training.value_counts()
    parts = [f"{words} for {counts[name]}" for name, words in _IN_SHORT.items() if name in counts]
    found = listing(parts) if len(parts) > 1 else _IN_SHORT[wrong.training.iloc[0]]
    text = (
        f"Does it matter? Training {plural(len(wrong), 'wrong configuration')} for "
        f"{plural(plan.steps, 'step')} of {_OPTIMIZERS[plan.optimizer]} beside the full batch "
        f"gave {found}."
    )
    if distances := _distances(wrong):
        text += f" The weights differ by {distances} of the way that they moved."
    if reference.learned_nothing:
        text += " The full batch itself learned nothing, so this says little."
    return text


def training_findings(results: Results, rows: pd.DataFrame) -> list[str]:
    """For the rows of one scenario: first the full batch, then the others by how they came out."""
    rows = rows[rows.training.notna()]
    if rows.empty or (reference := reference_of(results, rows.iloc[0])) is None:
        return []
    rows = rows[(rows.strategy != FULL_BATCH) | (rows.ranks > 1)]
    sentences = [_the_full_batch(reference)]
    is_exact = rows.verdict == "pass"
    for kind, own in (("wrong", rows[rows.verdict == "fail"]), ("exact", rows[is_exact])):
        sentences += _outcomes(own, f"{kind} gradient", reference)
    return [*sentences, *_outcomes(rows[rows.verdict == "inconclusive"], "no verdict", reference)]


def _the_full_batch(reference: Reference) -> str:
    plan = reference.plan
    opening = f"In {describe_training(plan)}, the full batch"
    if not reference.by_seed:
        return f"{opening} did not finish, so there is nothing to compare with."
    if not reference.is_usable:
        return f"{opening} diverged, so there is nothing to compare with. Lower --learning-rate."
    text = f"{opening} takes the loss on {plural(len(plan.held_out), 'held-out row')} from "
    text += f"{reference.first_loss:#.4g} to {fmean(reference.losses):#.4g}."
    if len(reference.losses) > 1:
        text += f" Between seeds it varies by {_small(reference.loss_spread)}"
        apart = relative_error(reference.weight_spread)
        text += f", and its weights by {apart} of the way that they moved." if apart else "."
    else:
        text += " One seed gives no spread to compare with."
    if reference.learned_nothing:
        text += " It learned nothing, so this says little: try another --learning-rate."
    if (epochs := plan.steps / plan.windows) > 1:
        text += f" The rows were too few, and each was trained on {number(epochs)} times."
    return text


def _outcomes(rows: pd.DataFrame, kind: str, reference: Reference) -> Iterator[str]:
    is_whole = rows.held_out_loss.notna()
    rows = rows.assign(training=rows.training.where(is_whole, "unfinished"))
    for outcome in [*_IN_SHORT, "unfinished"]:
        if (own := rows[rows.training == outcome]).empty:
            continue
        who = f"{_names(own, rows)} ({kind})"
        if outcome in ("diverged", "unfinished"):
            yield f"{outcome.capitalize()}: {who}."
            continue
        gaps = span([_small(each, "+") for each in sorted(own.loss_gap)])
        text = f"{outcome.capitalize()}: {who}. Held-out loss differs by {gaps}"
        low, high = own.loss_gap_low.min(), own.loss_gap_high.max()
        if high - low > _ROUNDING * abs(fmean(reference.losses)):
            intervals = "95% interval" if len(own) == 1 else "95% intervals within"
            text += f" ({intervals} {_small(low, '+')} to {_small(high, '+')})"
        if outcome == "unclear" and reference.loss_spread > 0:
            text += ". Single seeds differ by more than the spread, but they disagree"
        elif outcome != SAME and reference.loss_spread > 0:
            times = [number(each) for each in sorted(own.loss_gap.abs() / reference.loss_spread)]
            text += f", which is {span(times)} times the spread between seeds"
        if distances := _distances(own):
            text += f". The weights differ by {distances}"
        yield f"{text}." + (" More --seeds would tell." if outcome == "unclear" else "")


def _distances(rows: pd.DataFrame) -> str:
    each = [relative_error(distance) for distance in sorted(rows.weight_distance.dropna())]
    return span(each) if each else ""


def _names(own: pd.DataFrame, rows: pd.DataFrame) -> str:
    """A strategy whose configurations came out differently is named with its k."""
    groups: dict[str, list[str]] = {}
    for name, some in own.groupby("strategy", sort=False):
        others = rows[(rows.strategy == name) & ~rows.index.isin(some.index)]
        where = []
        for place, there in some.groupby("place", sort=False) if len(others) else ():
            ks = listing([str(k) for k in sorted(set(there.k.dropna()))] or ["?"])
            where.append(f" at k = {ks}" + (f" on {place}" if rows.place.nunique() > 1 else ""))
        groups.setdefault(" and".join(where), []).append(str(name))
    return "; ".join(
        listing(names) + ("," if where and len(names) > 1 else "") + where
        for where, names in groups.items()
    )


def _small(value: float, sign: str = "") -> str:
    if not value:
        return "0"
    return f"{value:{sign}.0e}" if abs(value) < 1e-4 else f"{value:{sign}#.2g}".rstrip(".")
