"""State that moves with each micro-batch: an EMA, a teacher, a running centre, the weights."""

import os
from typing import Any

import torch

from accum_bench.audit.analysis.records import Step, whole
from accum_bench.audit.analysis.step_pairs import Pair
from accum_impls.bench_api import FIXES, Finding, multiple

# Both runs have the same weights bit for bit, and so have their averages.
_SAME = {"weights": 5e-7, "buffer": 1e-4, "tensor": 1e-4, "number": 1e-4}
_SAME_ROW = 1e-5
_MOST_NAMED = 3
COUNT_STEPS = "Make that switch by the number of optimizer steps, and not of micro-batches."


def in_what_is_kept(pair: Pair) -> Finding | None:
    """Copies of the weights and saved buffers are a result of training, whatever the gradient."""
    kept = [path for path in _apart(pair, "weights", "buffer") if "best" not in path.lower()]
    return _finding(kept) if kept else None


def in_the_gradient(pair: Pair, following: Pair | None) -> Finding | None:
    """For a gradient that differs although no weight does."""
    if following and following.accumulated.first.states and following.reference.first.states:
        moved = _apart(following, "weights", "buffer", "tensor")
    else:
        moved = _differences(pair, 1, "weights", "buffer")
    # What the loop's own variables hold of the last micro-batch was not there before the first.
    paths = [path for path, kind in moved.items() if kind != "tensor" or path in _initial(pair)]
    return _finding(paths) if paths else None


def in_the_terms(pair: Pair) -> Finding | None:
    """A term that one run has switched on, and the other has not."""
    theirs, ours = ([set(each.sources) for each in step.passes] for step in pair.steps)
    if not (theirs and ours) or max(map(len, theirs)) == max(map(len, ours)):
        return None
    sources = set().union(*theirs), set().union(*ours)
    if not (sources[0] < sources[1] or sources[1] < sources[0]):
        return None
    place = os.path.basename(max(sources[0] ^ sources[1]))
    run = pair.steps[sources[0] < sources[1]].split.title
    return Finding(
        "moving_state",
        f"Only the {run} run's loss has {f'the term at {place}' if place else 'a further term'}, "
        "so what switches it on follows the split.",
        fix=COUNT_STEPS,
    )


def unnamed(pair: Pair) -> Finding:
    """A number cannot be told from one that is only logged."""
    text = (
        "The first micro-batch gets the reference's gradient and the later ones do not, so "
        "something that the loss reads moves with each micro-batch."
    )
    if numbers := [path for path in _differences(pair, 1, "number") if path in _initial(pair)]:
        text += f" It may be {_listed(numbers, 'or')}."
    return Finding("moving_state", text)


def _initial(pair: Pair) -> dict[str, Any]:
    return pair.model.first.states[0]["entries"] if pair.model.first.states else {}


def in_the_weights(pair: Pair) -> Finding | None:
    """For weights that have moved apart, though every update was replaced by the same nudge."""
    theirs, ours = pair.reference.first, pair.accumulated.first
    if theirs.weights_at_start is None or ours.weights_at_start is None:
        return None
    apart = (ours.weights - theirs.weights).double()
    is_decay = torch.cosine_similarity(apart, theirs.weights.double(), dim=0).abs() > 0.5
    if apart.norm() <= _SAME["weights"] * theirs.weights.norm():
        return None
    began_alike = (ours.weights_at_start - theirs.weights_at_start).norm() < apart.norm() / 10
    if began_alike and (is_decay or torch.equal(theirs.weights, theirs.weights_at_start)):
        what = "decays" if is_decay else "changes"
        return Finding(
            "moving_state",
            f"The script's own code {what} the weights between the micro-batches of a window.",
            fix="Change the weights once for each optimizer step, after it.",
        )
    if is_decay and pair.number > 1:
        return Finding(
            "optimizer_settings",
            "The script's own code decays the weights by an amount that follows the split.",
            fix="Decay them once for each optimizer step, by an amount that does not depend on k.",
        )
    return None


def _finding(paths: list[str]) -> Finding:
    owners = _listed(paths, "and")
    return Finding(
        "moving_state",
        f"State moves with each micro-batch, or by its size, and so differs from the reference's: "
        f"{owners}.",
        fix=f"{FIXES['moving_state']} Its decay may depend on the whole batch's size alone.",
    )


def _listed(paths: list[str], word: str) -> str:
    """One example for each variable."""
    by_variable = {
        path.replace("().", "()").split(".")[0].split("[")[0]: path for path in paths[::-1]
    }
    names = [f"`{path}`" for path in paths if path in by_variable.values()][:_MOST_NAMED]
    return f" {word} ".join(names)


def _apart(pair: Pair, *kinds: str) -> dict[str, str]:
    """What is only collected during a window, or only lags within it, is equal at one end."""
    at_start, at_step = (_differences(pair, end, *kinds) for end in (0, 1))
    return {path: kind for path, kind in at_step.items() if path in at_start}


def _differences(pair: Pair, end: int, *kinds: str) -> dict[str, str]:
    if not all(step.first.states for step in pair.steps):
        return {}
    theirs, ours = (_by_path(step.first.states[end]) for step in pair.steps)
    found = {}
    for path, (kind, shape, norm, sample) in theirs.items():
        if kind in kinds and path in ours and ours[path][1] == shape:
            _, _, own_norm, own = ours[path]
            is_apart = (own - sample).nan_to_num().norm() > _SAME[kind] * sample.nan_to_num().norm()
            if is_apart or (norm and own_norm and abs(own_norm / norm - 1) > 1e-4):
                found[path] = kind
    return found


def _by_path(state: dict[str, Any]) -> dict[str, Any]:
    entries = enumerate(state["entries"].items())
    return {path: (*entry, state["samples"][row]) for row, (path, entry) in entries}


def changes_later_rows(pair: Pair, *, evenly: bool = False) -> bool:
    """Rows that interact differ from the first micro-batch on. A weight changes rows evenly."""
    theirs, ours = map(_row_gradients, pair.steps)
    calls = max(len(theirs) // pair.reference.split.accum_steps, 1)  # for each micro-batch
    due, got = ([norm for rows in each[::calls] for norm in rows] for each in (theirs, ours))
    size = len(ours[0]) if ours else 0
    if len(pair.accumulated.shares) > 1 or not 0 < size < len(got) == len(due):
        return False
    first, later = (
        [b / a for a, b in zip(due[rows], got[rows], strict=True) if a]
        for rows in (slice(size), slice(size, 2 * size))
    )
    if not (first and later) or any(abs(each - 1) > _SAME_ROW for each in first):
        return False
    if all(abs(each - 1) <= _SAME_ROW for each in later):
        return False
    return evenly or max(later) - min(later) > _SAME_ROW


def _row_gradients(step: Step) -> list[list[float]]:
    """Those at the last module that has weights, for each of its calls."""
    summed, seen = step.summed_passes(), [f for f in step.forwards if f["row_gradients"]]
    factor = None if summed is None else multiple(whole(step.first.unclipped), summed, 1e-4)
    if factor is None or not seen:
        return []
    own = (each["row_gradients"] for each in seen if each["model"] == seen[-1]["model"])
    return [[abs(factor) * norm for norm in rows] for rows in own]
