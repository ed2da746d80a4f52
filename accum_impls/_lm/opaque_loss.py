"""The count behind a loss whose graph shows nothing: a fused kernel's, or a compiled model's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accum_impls import _torch
from accum_impls._lm import trial_passes
from accum_impls._lm.additivity import additivity_of
from accum_impls._lm.denominator import Sizes, denominator_of, is_a_lone_cross_entropy
from accum_impls._lm.labels import COUNTS, Labels, count_targets
from accum_impls._lm.model_io import loss_of
from accum_impls._loss_graph.reductions import Term, ignored_by, terms_of
from accum_impls._objective import IGNORE_INDEX

Count = Callable[[Mapping[str, Any]], Tensor]


def count_when_compiled(model: nn.Module, inputs: Mapping[str, Any]) -> Count | None:
    """Read off an uncompiled pass. None where it may depend on which ids the labels are."""
    return _count_and_terms(model, inputs)[0]


def is_plain(model: nn.Module, inputs: Mapping[str, Any], may_be_opaque: bool = True) -> bool:
    """Whether the loss is one cross-entropy of the next tokens, whatever row or place they have."""
    count, terms = _count_and_terms(model, inputs)
    return count is count_targets and (not terms or is_one_mean(terms, may_be_opaque))


def is_one_mean(terms: list[Term], may_be_opaque: bool = True) -> bool:
    is_a_kernel = may_be_opaque and len(terms) == 1 and terms[0].is_opaque
    return is_a_kernel or is_a_lone_cross_entropy(terms)


def _count_and_terms(
    model: nn.Module, inputs: Mapping[str, Any]
) -> tuple[Count | None, list[Term]]:
    sample, targets = trial_passes.labelled_sample(model, inputs)
    tracked = {name: Labels.of(each, each) for name, each in targets.items()}
    with torch.enable_grad():
        loss = loss_of(trial_passes.run(model, sample | tracked))
    if loss is None:  # causal_lm takes the cross-entropy itself
        return count_targets, []
    used = {name for each in tracked.values() for name in getattr(each, "computations", ())}
    terms = terms_of(loss)
    hidden = count_of_a_kernel(model, inputs) if any(each.is_opaque for each in terms) else None
    counts = [count(targets) for count in COUNTS]
    found = denominator_of(
        terms, Sizes(1, trial_passes.LABELLED_TOKENS, counts, hidden and hidden(targets))
    )
    if found.obstacle or found.count is None:
        return None, terms
    if hidden is None:
        entropies = [each.node for each in terms if each.kind.startswith("NllLoss")]
        if used != {"cross_entropy"} or any(
            _torch.saved(each, "weight") is not None or ignored_by(each) != IGNORE_INDEX
            for each in entropies
        ):
            return None, terms
        if not is_a_lone_cross_entropy(terms) and not additivity_of(model, inputs).holds:
            return None, terms
    return next((count for count in COUNTS if count(targets) == found.count), None), terms


@torch.no_grad()
def count_of_a_kernel(model: nn.Module, inputs: Mapping[str, Any]) -> Count | None:
    """The count with which the losses of two rows, a short and a long one, add up to theirs."""
    sample, row = trial_passes.labelled_sample(model, inputs)
    sample = {n: torch.cat([v, v]) if isinstance(v, Tensor) else v for n, v in sample.items()}
    columns = torch.arange(trial_passes.LABELLED_TOKENS, device=row["labels"].device)
    ends = {"labels": 2, "shift_labels": 3}  # so that no two ways of counting agree

    def labelled(*has_labels: bool) -> dict[str, Tensor]:
        rows = {n: torch.stack([columns < ends[n], columns >= ends[n]]) for n in row}
        wanted = torch.tensor(has_labels, device=columns.device)[:, None]
        return {n: v.where(rows[n] & wanted, IGNORE_INDEX) for n, v in row.items()}

    parts, whole = [labelled(True, False), labelled(False, True)], labelled(True, True)
    losses: list[Any] = [
        loss_of(trial_passes.run(model, sample | each)) for each in (*parts, whole)
    ]
    first, rest, both = map(float, losses)

    def miss(count: Count) -> float:
        share = float(count(parts[0])) / float(count(whole))
        return abs(share * first + (1 - share) * rest - both)

    # The logits are the same in all three passes, so only the loss itself rounds.
    bound = max(1e-5, 2 * torch.finfo(losses[-1].dtype).eps) * abs(both)
    return next((count for count in COUNTS if miss(count) <= bound), None)
