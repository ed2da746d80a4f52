"""Whether two runs saw the same rows in a step, by the fingerprints of inputs and targets."""

from torch import Tensor

from accum_bench.audit.analysis.records import Step


def same_samples(reference: Step, accumulated: Step) -> bool | None:
    """By the model's inputs and the labels. None if the probe saw neither."""
    if reference.rows != accumulated.rows:
        return False
    own = _same(reference, accumulated, are_derived=False)
    return same_targets(reference, accumulated) if own is None else own


def same_targets(reference: Step, accumulated: Step) -> bool | None:
    """By a loss's other inputs, which the script may have computed from the batch."""
    return _same(reference, accumulated, are_derived=True)


def _same(reference: Step, accumulated: Step, *, are_derived: bool) -> bool | None:
    first, second = _prints(reference, are_derived), _prints(accumulated, are_derived)
    if not (shared := first.keys() & second.keys()):
        return None
    # Cutting off a padded batch's last column takes a token from its longest row.
    widths = {each["width"] for step in (reference, accumulated) for each in step.forwards}
    slack = len(reference.passes) + len(accumulated.passes) if len(widths) > 1 else 0
    return all(_alike(first[name], second[name], slack) for name in shared)


def _prints(step: Step, are_derived: bool) -> dict[str, Tensor]:
    seen = [(each["prints"], each["has_weights"]) for each in step.forwards]
    seen += [(prints, False) for each in step.passes for prints in each.targets]
    totals: dict[str, Tensor] = {}
    for prints, is_input in seen:
        for name, sums in prints.items():
            if are_derived == (sums.is_floating_point() and not is_input):
                totals[name] = totals.get(name, 0) + sums
    return totals


def _alike(first: Tensor, second: Tensor, slack: int) -> bool:
    differences = (first - second).abs()
    if first.is_floating_point():  # two sums, and the sums of their terms' squares
        return bool((differences[:2] <= 1e-3 * first[2:].sqrt()).all())
    padding = differences.max() if first.sum() != second.sum() else 0
    return bool(differences.sum() - padding <= slack)
