"""Whether two runs saw the same rows in a step, by the fingerprints of inputs and targets."""

from torch import Tensor

from accum_bench.audit.records import Step


def same_samples(reference: Step, accumulated: Step) -> bool | None:
    """None if the probe saw neither inputs nor targets."""
    first, second = _prints(reference), _prints(accumulated)
    if reference.rows != accumulated.rows:
        return False
    if not (shared := first.keys() & second.keys()):
        return None
    # Cutting off a padded batch's last column takes a token from its longest row.
    widths = {f["width"] for s in (reference, accumulated) for p in s.passes for f in p.forwards}
    slack = len(reference.passes) + len(accumulated.passes) if len(widths) > 1 else 0
    return all(_alike(first[name], second[name], slack) for name in shared)


def _prints(step: Step) -> dict[str, Tensor]:
    totals: dict[str, Tensor] = {}
    for each in step.passes:
        for prints in (*(forward["prints"] for forward in each.forwards), *each.targets):
            for name, sums in prints.items():
                totals[name] = totals.get(name, 0) + sums
    return totals


def _alike(first: Tensor, second: Tensor, slack: int) -> bool:
    differences = (first - second).abs()
    if first.is_floating_point():  # two sums, and the sums of their terms' squares
        return bool((differences[:2] <= 1e-3 * first[2:].sqrt()).all())
    padding = differences.max() if first.sum() != second.sum() else 0
    return bool(differences.sum() - padding <= slack)
