"""Each specimen with its true cause and the cases it shows in. The verifier never sees this."""

from collections.abc import Callable
from dataclasses import dataclass

import accum_impls
from accum_impls.verify._cases.case import Case, MicroBatch, rows_of, targets_in
from accum_impls.verify._cases.losses import CLASS_WEIGHTS
from accum_impls.verify._signatures import Strategy
from accum_impls.verify._subject import Subject
from studies.calibration import coupled, hidden, loops, specimens


def _targets(piece: MicroBatch) -> int:
    return sum(row[1:].count("t") for row in piece)


def _ragged(case: Case) -> bool:
    """No empty micro-batch, k ≥ 3, and no count that two of them or two ranks must share."""
    return all(
        len({sum(map(_targets, rank)) for rank in window}) == len(window)
        and all(
            len(rank) >= 3
            and all(map(_targets, rank))
            and len(set(map(_targets, rank))) > 1
            and len({_targets(piece) / len(piece) for piece in rank}) > 1
            for rank in window
        )
        for window in case.windows
    )


def _short(case: Case) -> bool:
    return _ragged(case) and all(len(window[0]) < specimens.FULL_K for window in case.windows)


def _two_windows(case: Case) -> bool:
    return _ragged(case) and len(case.windows) == 2


def _first_token_labelled(case: Case) -> bool:
    labelled = all(any(row[0] == "t" for row in rows_of(window)) for window in case.windows)
    return _ragged(case) and labelled and not case.left_padded


def _one_is_empty(case: Case) -> bool:
    """`ignore_index` hides 0 ÷ 0 from the gradient, and a multiplied mask does not."""
    pieces = [piece for window in case.windows for rank in window for piece in rank]
    return case.loss == "multiplied_mask" and not all(map(_targets, pieces))


def _counts_below_one(case: Case) -> bool:
    """Whatever the classes are: twelve of the largest weight are less than 1."""
    return (
        case.loss == "small_class_weights" and 0 < case.repeats * targets_in(case.windows[0]) <= 12
    )


def _one_counts_below_one(case: Case) -> bool:
    pieces = case.windows[0][0]
    is_small = case.loss == "small_class_weights" and case.repeats == 1
    return is_small and _ragged(case) and min(map(_targets, pieces)) <= 12


def _many_targets(case: Case) -> bool:
    return case.repeats > 1 and case.loss not in CLASS_WEIGHTS


def _more_than_a_group(case: Case) -> bool:
    return any(map(_targets, case.windows[0][0][loops.GROUP :]))


def _small_and_ragged(case: Case) -> bool:
    """`check` runs each window several times."""
    return _ragged(case) and case.repeats == 1 and len(case.windows[0][0]) <= 16


def _in_pairs(case: Case) -> bool:
    return _small_and_ragged(case) and len(rows_of(case.windows[0])) % 2 == 0


@dataclass(frozen=True)
class Specimen:
    strategy: Strategy
    cause: str | None  # None for one that is correct
    ranks: int = 1
    shows_in: Callable[[Case], bool] = _ragged
    alter: Callable[[Subject], Subject] | None = None
    through_check: bool = False  # on the case's first window

    @property
    def name(self) -> str:
        if self.alter and self.through_check:
            return f"{self.strategy.__name__} with {self.alter.__name__}"
        return (self.alter or self.strategy).__name__


def _checked(
    strategy: Strategy, cause: str | None, alter: Callable[[Subject], Subject]
) -> Specimen:
    shows_in = _in_pairs if alter is hidden.equal_counts else _small_and_ragged
    return Specimen(strategy, cause, 1, shows_in, alter, through_check=True)


CORRECT = [
    Specimen(strategy, None)
    for strategy in (
        accum_impls.token_normalized,
        accum_impls.fused,
        loops.divides_at_the_end,
        loops.weights_the_means,
        loops.keeps_its_own_sum,
        loops.adds_an_epsilon,
        loops.guards_a_count_of_zero,
        loops.syncs_in_groups,
    )
]
CORRECT_THROUGH_CHECK = [
    _checked(accum_impls.token_normalized, None, hidden.kl_to_a_frozen_copy),
    _checked(loops.divides_at_the_end, None, hidden.head_of_zeros),
    _checked(accum_impls.fused, None, hidden.temperature_outside),
    _checked(accum_impls.loss_scaled, None, hidden.equal_counts),
]
OFF_BY_A_THOUSANDTH = [
    Specimen(specimens.is_a_thousandth_too_large, "wrong_scale"),
    Specimen(specimens.tilts_one_by_a_thousandth, "unexplained"),
]
FAULTY = [
    Specimen(specimens.averages_the_means, "mean_of_means"),
    Specimen(specimens.weights_by_rows, "mean_of_means"),
    Specimen(specimens.sums_the_means, "not_divided"),
    Specimen(specimens.multiplies_by_k, "not_divided"),
    Specimen(specimens.divides_by_k_as_well, "divided_twice"),
    Specimen(specimens.counts_its_own_rank, "per_rank_denominator", ranks=2),
    Specimen(specimens.divides_after_the_sync, "per_rank_denominator", ranks=2),
    Specimen(specimens.leaves_the_average, "world_size_factor", ranks=2),
    Specimen(specimens.undoes_the_average_twice, "world_size_factor", ranks=2),
    Specimen(specimens.counts_before_the_shift, "miscounted_denominator", 1, _first_token_labelled),
    Specimen(specimens.counts_the_padding, "miscounted_denominator"),
    Specimen(specimens.counts_the_rows, "miscounted_denominator"),
    Specimen(specimens.clamps_the_count, "miscounted_denominator", 1, _counts_below_one),
    Specimen(specimens.clamps_each_count, "miscounted_denominator", 1, _one_counts_below_one),
    Specimen(specimens.counts_in_int16, "miscounted_denominator", 1, _many_targets),
    Specimen(specimens.counts_in_fp16, "precision_loss", 1, _many_targets),
    Specimen(specimens.stops_after_one_group, "gradients_lost", 1, _more_than_a_group),
    _checked(specimens.sums_the_anchors_means, "not_divided", hidden.kl_to_a_frozen_copy),
    _checked(specimens.divides_only_the_head, "unexplained", hidden.head_of_zeros),
    _checked(loops.divides_at_the_end, "not_divided", hidden.temperature_outside),
    _checked(specimens.averages_the_means, "mean_of_means", hidden.equal_counts),
    _checked(accum_impls.token_normalized, "not_divided", hidden.mean_inside_a_sum),
    Specimen(specimens.leaves_a_loss_scale, "wrong_scale"),
    Specimen(specimens.doubles, "wrong_scale", ranks=2),
    Specimen(specimens.scales_for_a_full_window, "short_window", 1, _short),
    Specimen(specimens.divides_by_a_fixed_k, "short_window", 1, _short),
    Specimen(specimens.clears_inside_the_window, "gradients_lost"),
    Specimen(specimens.drops_the_last, "gradients_lost"),
    Specimen(specimens.never_resets_its_buffer, "stale_gradients", 1, _two_windows),
    Specimen(specimens.syncs_after_forward, "not_synced", ranks=2),
    Specimen(specimens.syncs_on_the_first, "not_synced", ranks=2),
    Specimen(specimens.clips_every_time, "clipped_per_micro_batch"),
    Specimen(specimens.decays_every_time, "moving_state"),
    Specimen(specimens.divides_by_zero, "non_finite", 1, _one_is_empty),
    Specimen(specimens.accumulates_in_bf16, "precision_loss"),
    Specimen(specimens.accumulates_in_fp16, "precision_loss"),
    *(
        Specimen(accum_impls.token_normalized, "batch_coupled", alter=alter)
        for alter in (
            coupled.batch_norm,
            coupled.whitened_advantages,
            coupled.in_batch_negatives,
            coupled.balance_loss,
        )
    ),
    Specimen(specimens.skips_empty_micro_batches, "hang", ranks=2),
    Specimen(specimens.logs_on_one_rank, "hang", ranks=2),
    Specimen(specimens.halves_one_parameter, "unexplained"),
    *OFF_BY_A_THOUSANDTH,
]
BY_NAME = {specimen.name: specimen for specimen in (*CORRECT, *CORRECT_THROUGH_CHECK, *FAULTY)}
