"""How a transformers-style model is called, and how its answer is read."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accum_impls.objective import IGNORE_INDEX


def accepts(model: nn.Module, argument: str) -> bool:
    parameters = inspect.signature(model.forward).parameters.values()
    return any(each.name == argument or each.kind is each.VAR_KEYWORD for each in parameters)


def head_of(model: nn.Module) -> nn.Module | None:
    find = getattr(model, "get_output_embeddings", None)
    head = find() if callable(find) else None
    return head if head is not None else getattr(model, "lm_head", None)


def logits_of(output: Any) -> Tensor:
    logits = output if isinstance(output, Tensor) else _field(output, "logits")
    if logits is None and isinstance(output, tuple):
        logits = next((each for each in output if getattr(each, "ndim", 0) == 3), None)
    if logits is None:
        raise TypeError(f"causal_lm() found no logits in the model's {type(output).__name__}.")
    return logits


def loss_of(output: Any) -> Tensor | None:
    loss = _field(output, "loss")
    if loss is None and isinstance(output, tuple) and getattr(output[0], "ndim", None) == 0:
        return output[0]
    return loss


def next_tokens(labels: Tensor) -> Tensor:
    """Each position's target. Padding the labels spares a copy of the sliced logits."""
    return F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    targets = next_tokens(labels).to(logits.device)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


@dataclass
class HeadCall:
    """What went into the head, and the empty logits that came out."""

    hidden: Tensor
    stand_in: Tensor | None = None
    version: int = 0

    def reached(self, logits: Tensor) -> bool:
        """Whether `logits` are the head's output, at most converted to a wider dtype.

        This reads the graph and not the values: a soft cap changes small logits too little to see.
        """
        assert self.stand_in is not None
        if self.stand_in._version != self.version or logits.shape != self.stand_in.shape:
            return False
        if logits is self.stand_in:
            return True
        node = logits.grad_fn
        return (
            node is not None
            and node.name() == "ToCopyBackward0"
            and node.next_functions[0][0] is self.stand_in.grad_fn
            and logits.element_size() >= min(4, self.stand_in.element_size())
        )


@contextmanager
def bypassing(head: nn.Module) -> Iterator[list[HeadCall]]:
    """Note each input of the head, and give it no row: even one would read all its weights."""
    calls: list[HeadCall] = []

    def before(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        calls.append(HeadCall(args[0]))
        return (args[0][:0],)

    def after(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        calls[-1].stand_in, calls[-1].version = output, output._version

    with ExitStack() as hooks:
        # Innermost on both sides, so that a user's own hook on the head counts as the model's.
        hooks.enter_context(head.register_forward_pre_hook(before))
        hooks.enter_context(head.register_forward_hook(after, prepend=True))
        yield calls


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
