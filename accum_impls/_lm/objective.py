"""The objective, whose sum and count are those of the model's own loss."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from accum_impls._batches.packs import read_pack
from accum_impls._lm.labels import count_targets
from accum_impls._lm.passes import Options, runnable, summed_loss
from accum_impls._objective import Objective


def causal_lm(
    chunked_head: bool = False,
    *,
    count: Callable[[Any], Tensor | float] | None = None,
    per_micro_batch_statistics: bool = False,
) -> Objective:
    """Makes the objective of a transformers-style causal language model.

    A batch is a mapping of the model's inputs and unshifted `labels`, with -100 where there is no
    target. It may stay on the CPU. The loss is the model's own, or else the next token's
    cross-entropy. What it was divided by is read off each pass. A batch may be packed, by `pack`
    or by a collator. If a trial shows that the model would mix its rows, they run unpacked.

    Args:
        chunked_head: Computes logits for the targets only, a chunk at a time. A model that
            needs them all gets them, with one warning.
        count: The denominator of the model's loss, where that is not the number of next-token
            targets. Only a loop of your own, or `verify.check`, needs it.
        per_micro_batch_statistics: Accepts a loss that cannot add up to the full batch's, such as
            a router's balance loss. Each micro-batch then has its own, weighted by its count.

    Returns:
        An `Objective` for any strategy but `grad_cached`.

    Raises:
        ValueError: From its loss, with the cause, where the gradient would not be the full batch's.
    """
    options = Options(
        chunked_head, _by_rows(count) if count else count_targets, per_micro_batch_statistics
    )

    def loss(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        return summed_loss(model, batch, options)

    vars(loss)["recut"] = partial(runnable, options=options)  # see Window
    return Objective(loss, options.count)


def _by_rows(count: Callable[[Any], Tensor | float]) -> Callable[[Any], Tensor | float]:
    def count_rows(batch: Any) -> Tensor | float:
        pack = read_pack(batch)
        return count(batch if pack is None else pack.padded())

    return count_rows
