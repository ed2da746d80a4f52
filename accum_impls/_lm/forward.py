"""One forward pass of the model, with all its logits or with the chunked head."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from accum_impls._core.parallel import fsdp2_modules, unwrap
from accum_impls._lm.deferred_logits import DeferredLogits, deferring
from accum_impls._lm.labels import next_tokens, tracked
from accum_impls._lm.model_io import (
    balance_loss_of,
    head_of,
    logits_of,
    loss_of,
    summed_cross_entropy,
    to_device,
)

TARGETS = ("labels", "shift_labels")


@dataclass
class Output:
    loss: Tensor  # the model's own, or else the summed cross-entropy
    is_own: bool
    balance_loss: Any
    logits: Tensor | None = None  # if they were computed
    entropies: tuple[Tensor, ...] = ()  # or else the chunked head's sums
    needed_logits_for: str | None = None


def with_all_logits(model: nn.Module, inputs: dict[str, Any], batch: Mapping[str, Any]) -> Output:
    return _read(model(**inputs), batch)


def with_chunked_head(model: nn.Module, inputs: dict[str, Any], batch: Mapping[str, Any]) -> Output:
    inner = unwrap(model)
    head: Any = head_of(inner)
    # With labels on the CPU, finding the supervised positions does not wait for the GPU.
    inputs = inputs | {n: tracked(inputs[n], batch[n]) for n in TARGETS if n in inputs}
    found: list[Output] = []

    def keep_the_loss(_: nn.Module, args: Any, output: Any) -> Tensor:
        # A hook, so that DDP sees the loss as the output and finds every parameter behind it.
        found.append(_read(output, batch))
        return found[-1].loss

    with (
        deferring(head) as calls,
        inner.register_forward_hook(keep_the_loss, prepend=bool(fsdp2_modules([inner]))),
    ):
        loss = model(**inputs)
    for call in calls:  # logits that the model has kept must not follow the next update
        call.compute("an attribute that outlives the pass")
    reason = next((each.computed_for for each in calls if each.computed_for), None)
    entropies = tuple(each for call in calls for each in call.entropies)
    return replace(found[-1], loss=loss, entropies=entropies, needed_logits_for=reason)


def _read(output: Any, batch: Mapping[str, Any]) -> Output:
    if (loss := loss_of(output)) is not None:
        if loss.numel() != 1:
            raise ValueError(
                f"The model's loss has the shape {tuple(loss.shape)}, and causal_lm() needs one "
                "number. Write an Objective that sums it, or use DDP in place of DataParallel."
            )
        return Output(loss, True, balance_loss_of(output), _computed_logits(output))
    logits, targets = logits_of(output), next_tokens(batch)
    if logits.shape[:-1] != targets.shape:
        raise ValueError(
            f"The model returned no loss, and its logits of shape {tuple(logits.shape)} do not "
            f"line up with labels of shape {tuple(targets.shape)}. Write an Objective for it."
        )
    on_device = tracked(to_device(logits.device, targets), targets)
    return Output(summed_cross_entropy(logits, on_device), False, None)


def _computed_logits(output: Any) -> Tensor | None:
    try:
        logits = logits_of(output)
    except TypeError:
        return None
    return next(iter(logits.computed), None) if isinstance(logits, DeferredLogits) else logits
