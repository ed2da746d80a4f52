"""What a fix has to add in a framework that divides the loss by itself."""

from dataclasses import replace

from accum_impls.bench_api import FIXES
from accum_impls.verify import Verdict

_OF_WEIGHTS = (
    *("mean_of_means", "not_divided", "divided_twice", "miscounted_denominator"),
    "per_rank_denominator",
)
# Trainer runs on Accelerate, so it comes first.
_BY_MARK = {
    "saw-trainer": "Give Trainer a compute_loss_func that returns the summed loss ÷ the window's "
    "count, or do that in your compute_loss with model_accepts_loss_kwargs = True. Its "
    "num_items_in_batch counts the labels that are not -100; for any other count, override "
    "get_batch_samples.",
    "saw-lightning": "Lightning divides each loss by accumulate_grad_batches, also in a short "
    "window. So return the summed loss and add up the counts, and in on_before_optimizer_step "
    "multiply each .grad by accumulate_grad_batches ÷ that total. On several ranks, use the mean "
    "of the ranks' totals.",
    "saw-accelerate": "accelerator.backward divides by gradient_accumulation_steps, also in a "
    "short window, so multiply the loss by that as well.",
}
_READS_AHEAD = (
    "Once its loader has been read to the end, accelerator.accumulate steps on every micro-batch. "
    "In a loop that reads a window ahead, leave it out, and set accelerator.sync_gradients to "
    "whether the micro-batch is the window's last."
)
_SHIFTED = (
    "Trainer counts after the shift if you set model.loss_type = 'ForCausalLM' before you make it. "
    "Under PEFT, set that on the base model."
)


def for_the_framework(verdict: Verdict, marks: set[str]) -> Verdict:
    added = next((text for mark, text in _BY_MARK.items() if mark in marks), None)
    if added == _BY_MARK["saw-accelerate"] and "This step has 1 micro-batch" in verdict.explanation:
        return replace(verdict, fix=_READS_AHEAD)
    is_of_weights = verdict.cause in _OF_WEIGHTS or verdict.fix == FIXES["short_window"]
    if added is None or not is_of_weights:
        return verdict
    if "saw-trainer" in marks and "counting before the shift" in verdict.explanation:
        added = _SHIFTED
    return replace(verdict, fix=f"{verdict.fix} {added}")
