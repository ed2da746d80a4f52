"""The causes that a verdict can name, each with its fix."""

from dataclasses import dataclass

FIXES = {
    "mean_of_means": "Divide each micro-batch's summed loss by the count of the whole window, on "
    "all ranks, and not by its own.",
    "not_divided": "Divide each micro-batch's summed loss by the count of the whole window.",
    "divided_twice": "Divide once, by the window's count, and drop the further division by k.",
    "per_rank_denominator": "All-reduce the count, divide by that total, and multiply by the "
    "number of ranks, since DDP and FSDP average.",
    "world_size_factor": "Divide by the count of all ranks and multiply by the number of ranks "
    "exactly once, since DDP and FSDP average.",
    "miscounted_denominator": "Count exactly what the loss sums over: labels after the shift and "
    "the mask, or the targets' class weights.",
    "wrong_scale": "Find that factor and remove it; a loss scale that is never undone and clipping "
    "are the usual sources.",
    "short_window": "Divide by the count of the micro-batches that this window really has, not by "
    "a fixed k.",
    "gradients_lost": "Run backward on every row, and clear gradients only between windows.",
    "stale_gradients": "Reset every buffer that holds gradients at the start of each window.",
    "not_synced": "Run both forward and backward of the last micro-batch with syncing on, on "
    "every rank.",
    "clipped_per_micro_batch": "Clip once, after the window's last micro-batch.",
    "scheduler_units": "Step the scheduler once for each optimizer step, and give its warm-up and "
    "length in optimizer steps.",
    "moving_state": "Move that state once for each optimizer step, after it, from what the whole "
    "window has collected.",
    "optimizer_settings": "Give the optimizer settings that depend on neither k nor the "
    "micro-batch's size.",
    "non_finite": "Divide sums by the window's count, never by a micro-batch's, and let a count "
    "of zero add nothing.",
    "precision_loss": "Count in int64 or float64. Add up, weight and sync gradients in the "
    "parameters' dtype, and in fp32 if that has only 16 bits.",
    "batch_coupled": "No weighting can mend this: use a layer or loss that treats rows apart, or "
    "compute that part on the whole batch.",
    "hang": "Make the same collectives in the same order on every rank: sync on the last "
    "micro-batch only, and never skip it.",
    "unexplained": "Start from the worst parameters and the weights, and compare the loop with "
    "token_normalized.",
    "different_samples": "Give both runs the same rows in each step.",
    "randomness": "Put the layer that draws or moves on in eval mode for the check, or draw "
    "beforehand and put the draws in the batch.",
    "poor_baseline": "Check a smaller batch or a version of the model that has full precision.",
    "not_exercised": "Check a batch with targets in several micro-batches, and more in some than "
    "in others.",
}


@dataclass(frozen=True)
class Weight:
    """What one micro-batch's mean loss was multiplied by, and what it should have been."""

    rank: int
    micro_batch: int  # from 1, on its rank
    term: str
    count: float
    got: float
    due: float


@dataclass(frozen=True)
class Finding:
    cause: str
    explanation: str
    weights: tuple[Weight, ...] = ()
    layer: str | None = None
    fix: str | None = None  # if the cause's usual one does not apply
