"""Whether a loss that is more than a plain cross-entropy adds up over two rows.

Its graph shows what it divides by, but not where its weights come from, or how it chose its tokens.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accum_impls._core.autocast import matmul_dtype
from accum_impls._lm import trial_passes
from accum_impls._lm.denominator import Sizes, denominator_of
from accum_impls._lm.forward import Output
from accum_impls._lm.labels import COUNTS, count_targets, next_tokens
from accum_impls._lm.model_io import head_of, logits_of, loss_of, summed_cross_entropy
from accum_impls._loss_graph.reductions import terms_of
from accum_impls._objective import IGNORE_INDEX

_SHORT_ROW = 4


@dataclass(frozen=True)
class Additivity:
    holds: bool  # with the count that the graph shows
    counts_rows: bool
    is_plain: bool  # in value, however it is written


@dataclass(frozen=True)
class _Pass:
    loss: float
    count: float
    is_plain: bool
    bound: float


def additivity_of(model: nn.Module, inputs: Mapping[str, Any]) -> Additivity:
    sample, targets = trial_passes.labelled_sample(model, inputs)
    long = sample | targets
    short = {n: v if n == "attention_mask" else _unlike(v) for n, v in sample.items()}
    for name, labels in targets.items():
        short[name] = labels.flip(1)
        short[name][:, _SHORT_ROW:] = IGNORE_INDEX
    both = {n: torch.cat([v, long[n]]) if isinstance(v, Tensor) else v for n, v in short.items()}
    first, second, whole = passes = [
        _pass(model, batch, rows) for batch, rows in ((short, [0]), (long, [1]), (both, [0, 1]))
    ]
    total = first.loss * first.count + second.loss * second.count
    holds = math.isclose(first.count + second.count, whole.count, rel_tol=1e-5) and math.isclose(
        total, whole.loss * whole.count, rel_tol=whole.bound
    )
    return Additivity(holds, whole.count == 2, all(each.is_plain for each in passes))


@torch.no_grad()
def is_the_plain_mean(output: Output, batch: Mapping[str, Any]) -> bool:
    loss, logits, targets = output.loss, output.logits, next_tokens(batch)
    if logits is not None and logits.shape[:-1] == targets.shape:
        plain = summed_cross_entropy(logits, targets.to(logits.device)).item()
    elif logits is None and output.entropies:
        plain = sum(each.item() for each in output.entropies)
    else:
        return False
    bound = max(2e-6, 4 * torch.finfo(loss.dtype).eps)
    return math.isclose(loss.nan_to_num().item() * int(count_targets(batch)), plain, rel_tol=bound)


def _unlike(value: Any) -> Any:
    """So that weights in the batch differ between the two rows."""
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return 1.5 * value if is_float else value


def _pass(model: nn.Module, batch: dict[str, Any], rows: list[int]) -> _Pass:
    head = head_of(model)
    with ExitStack() as hooks, torch.enable_grad():
        if isinstance(head, nn.Module):
            hooks.enter_context(head.register_forward_hook(partial(_spread, rows)))
        given = {n: v.clone() if isinstance(v, Tensor) else v for n, v in batch.items()}
        output = trial_passes.run(model, given, in_eval_mode=True)
    loss = loss_of(output)
    assert loss is not None
    sizes = Sizes(len(rows), batch["labels"].shape[1], [count(batch) for count in COUNTS], None)
    found = denominator_of(terms_of(loss), sizes)
    count = math.nan if found.count is None or found.obstacle else float(found.count)
    is_narrow = any(matmul_dtype(each).itemsize == 2 for each in model.parameters())
    bound = max(4e-3 if is_narrow or loss.is_cuda else 2e-5, 4 * torch.finfo(loss.dtype).eps)
    is_plain = is_the_plain_mean(
        Output(loss, True, None, trial_passes.or_none(logits_of, output)), batch
    )
    return _Pass(loss.item(), count, is_plain, bound)


def _spread(rows: list[int], _: nn.Module, args: Any, output: Any) -> Any:
    """An untrained model has nearly the same loss on every token, so any weights would add up."""
    if not isinstance(output, Tensor) or output.ndim != 3 or len(output) != len(rows):
        return output
    generators = (torch.Generator().manual_seed(row) for row in rows)
    noise = torch.stack([torch.randn(output.shape[1:], generator=each) for each in generators])
    scales = torch.tensor([2.0 + 4 * row for row in rows])[:, None, None]
    return 0 * output + (noise * scales).to(output)
