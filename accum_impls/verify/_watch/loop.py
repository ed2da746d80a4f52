"""What a window shows of the loop around the loss: clearing, clipping, schedules and state."""

import math
from collections.abc import Iterator

from accum_impls._observer.movement import THE_WEIGHTS
from accum_impls._observer.records import PassRecord
from accum_impls.verify._faults import Finding
from accum_impls.verify._watch.case import is_divided_by
from accum_impls.verify._watch.summation import UNDECIDED
from accum_impls.verify._watch.window import Window

HARMLESS_LIMIT = 1000  # times the gradient's norm: such a call only logs it
STEP_ON_IT = "Also step after the epoch's last micro-batch, and divide by what that window holds."
_MOST_NAMED = 3


def clipped_inside(window: Window) -> Finding | None:
    """It is wrong from the first step in which the norm passes the limit."""
    for record in window.records:
        kept = [position for (rank, position), _ in window.kept if rank == record["rank"]]
        for clip in record["clips"] if kept else ():
            is_early = kept[0] < clip["after_passes"] <= kept[-1]
            if is_early and not clip["limit"] >= HARMLESS_LIMIT * (clip["norm"] or math.inf):
                text = f"The running sum is clipped to {clip['limit']:g} inside the window."
                if window.summation.finding is None and window.summation.is_uniform:
                    text += " That changed nothing so far, and will once its norm passes the limit."
                return Finding("clipped_per_micro_batch", text)
    if window.k > 1 and any(one["is_clamped"] for _, one in window.passes):
        return Finding("clipped_per_micro_batch", "A hook clamps each micro-batch's gradient.")
    return None


def clipped_too_early(window: Window) -> Finding | None:
    factor, scale = window.summation.after_clipping, window.first["loss_scale"]
    if factor == 1:
        return None
    clip = window.first["clips"][-1]
    if clip["limit"] >= HARMLESS_LIMIT * (clip["norm"] or math.inf):
        return None
    text = f"The gradient is clipped at {clip['limit']:g} and then multiplied by {factor:.4g}"
    if scale != 1 and math.isclose(factor * scale, 1, rel_tol=0.01):
        fix = "Call scaler.unscale_(optimizer) before clipping."
        return Finding("wrong_scale", f"{text}: it still has the loss scale.", fix=fix)
    return Finding(UNDECIDED, f"{text}. That is right only if the limit allows for that factor.")


def lost_passes(window: Window, earlier: Window | None) -> Finding | str | None:
    """A string is a note: what is cleared before a window may be dropped on purpose."""
    kept = {place for place, _ in window.kept}
    lost = [(place, one) for place, one in window.passes if place not in kept]
    if not lost:
        return None
    sites = {one["site"] for _, one in window.kept}
    own = [(place, one) for place, one in lost if one["site"] in sites or not one["is_shared"]]
    is_foreign = any(one["is_shared"] and one["site"] in sites for _, one in lost)
    if is_foreign and any(not one["is_shared"] for _, one in window.kept):
        text = "The gradient also holds that of a loss which another optimizer steps on."
        fix = "Clear it before this optimizer's own passes only, and keep the other loss from "
        return Finding("stale_gradients", text, fix=fix + "reaching it, with requires_grad.")
    if not own:
        return None
    comes_first = all(p[1] < min((k[1] for k in kept if k[0] == p[0]), default=0) for p, _ in own)
    is_an_epochs_end = max(one["epoch"] for _, one in own) < min(
        one["epoch"] for _, one in window.kept
    )
    is_once = window.k > 1 and (earlier is None or len(earlier.kept) == len(earlier.passes))
    is_whole = earlier is None or window.k >= earlier.k
    if comes_first and (is_an_epochs_end or (is_once and is_whole)):
        return "Some backward passes are cleared before a window starts, as drop_last would."
    text = f"Of {len(own) + len(kept)} backward passes, {len(own)} left no gradient."
    return Finding("gradients_lost", text)


def foreign_loss(window: Window) -> Finding | None:
    """Parameters with a loss of their own also get another optimizer's, as a critic may."""
    passes = [one for _, one in window.kept if not one["aside"]]
    own = [one for one in passes if not one["is_shared"]]
    sites = {one["site"] for one in own}
    foreign = [one for one in passes if one["other_optimizer"] and one["site"] not in sites]
    if not (own and foreign) or _reached_by(own).isdisjoint(_reached_by(foreign)):
        return None
    text = "The gradient also holds that of a loss which another optimizer steps on."
    if all(one["other_optimizer"] == "has stepped" for one in passes[: len(foreign)]):
        fix = "Clear it after the other optimizer's step, before this one's own passes."
        return Finding("stale_gradients", text, fix=fix)
    return Finding(UNDECIDED, f"{text} That is right only if that loss is meant to train both.")


def _reached_by(passes: list[PassRecord]) -> set[int]:
    return {n for one in passes for n, each in enumerate(one["arrived"]) if each is not None}


def wrong_length(window: Window, full: Window | None, earlier: Window | None) -> Finding | None:
    """`full` has the length that most windows have."""
    epochs = [one["epoch"] for (rank, _), one in window.micro_batches if rank == 0]
    if len(set(epochs)) > 1:
        left = epochs.count(epochs[0])
        text = f"The epoch's last {left} micro-batches got no step of their own, and went into the "
        return Finding("short_window", text + "next epoch's first.", fix=STEP_ON_IT)
    if full is None or not (epochs and window.k < (usual_k := full.k)):
        return None
    if len(sizes := {*window.rows, *full.rows}) > 1 or sizes <= {0, 1}:
        return None  # a split by tokens makes any number of micro-batches
    text = (
        f"This step has {window.k} micro-batch{'es' * (window.k > 1)}, and should have {usual_k}."
    )
    if earlier is None and window.first["number"] == window.k == 1:
        fix = "Count the micro-batches from 1, and step when that count divides by k, as in "
        return Finding("short_window", text, fix=fix + "`(i + 1) % k == 0`.")
    if earlier is not None and earlier.k + window.k == usual_k and epochs[0]:
        fix = "Step after k micro-batches and at the epoch's end, and count anew after each step."
        return Finding("short_window", text, fix=fix)
    return None


def other_faults(window: Window) -> Iterator[Finding]:
    first = window.first
    for layer in filter(None, (one["batch_norm"] for _, one in window.kept)):
        if window.k > 1 or (window.ranks > 1 and "Sync" not in layer):
            text = f"Rows interact in {layer}, which takes its statistics from each micro-batch."
            yield Finding("batch_coupled", text, layer=layer.partition("(")[0].strip())
    if window.k < 2:
        return
    if sum(one["scheduler_steps"] > 0 for one in first["passes"]) >= window.k - 1:
        text = f"The scheduler steps with each of the window's {window.k} micro-batches."
        length, batches = first["schedule_length"], first["epoch_batches"]
        if length and batches and length % batches == 0:
            text += f" That is right only if its length of {length} and its warm-up count those."
            yield Finding(UNDECIDED, text)
        else:
            yield Finding("scheduler_units", text)
    if len({one["frozen"] for _, one in window.micro_batches}) > 1 and not any(
        one["is_shared"] for _, one in window.kept
    ):
        text = "Parameters are frozen in some of the window's micro-batches, and train in others."
        fix = "Make that switch by the number of optimizer steps, and not of micro-batches."
        yield Finding("moving_state", text, fix=fix)
    moved = first["moved"] or {}
    if THE_WEIGHTS in moved:
        text = "The script's own code changes the weights between the micro-batches of a window."
        yield Finding("moving_state", text, fix="Change them once for each optimizer step.")
    elif certain := [path for path, is_certain in moved.items() if is_certain]:
        yield Finding("moving_state", f"State moves with each micro-batch: {_listed(certain)}.")
    elif moved:
        text = f"State moves with each micro-batch: {_listed(list(moved))}."
        yield Finding(UNDECIDED, f"{text} That is a fault if the loss reads it.")
    inputs = [[one["inputs"] for one in each["passes"]] for each in window.records]
    if window.ranks > 1 and all(each == inputs[0] for each in inputs) and len(set(inputs[0])) > 1:
        fix = "Give each rank its own rows, as a DistributedSampler does."
        yield Finding("different_samples", "Every rank trains on the same rows.", fix=fix)


def _listed(paths: list[str]) -> str:
    """One example for each variable."""
    by_variable = {p.replace("().", "()").split(".")[0].split("[")[0]: p for p in paths[::-1]}
    return " and ".join(f"`{path}`" for path in list(by_variable.values())[::-1][:_MOST_NAMED])


def never_backward(window: Window, earlier: Window | None) -> Finding | None:
    """A target network or a metric is called for each micro-batch, and a first window may try."""
    both = (window, earlier) if earlier else ()
    if both and all(map(_is_divided_for_unused_calls, both)):
        text = f"The loss is divided by {window.first['unused_calls'] + 1}, but only one of so "
        text += "many forward passes has a backward pass."
        return Finding("gradients_lost", text, fix="Call backward() for each micro-batch.")
    if both and all(e.k > 1 and e.first["unused_calls"] % e.k for e in both):
        text = f"{window.first['unused_calls']} forward passes of the model have no backward pass. "
        return Finding(UNDECIDED, text + "If those were micro-batches, their gradient is lost.")
    return None


def _is_divided_for_unused_calls(window: Window) -> bool:
    calls = window.first["unused_calls"] + 1
    if window.k != 1 or calls < 3 or not window.series:  # a half may be meant
        return False
    return all(
        is_divided_by(each, calls) and each.rows != calls != each.count for each in window.series
    )
