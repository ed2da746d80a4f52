"""Small forward passes that leave no trace, for what a real pass cannot show."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from accum_impls._core.model_state import Attributes, RandomState
from accum_impls._lm.labels import labels_of
from accum_impls._lm.predictions import Predictions
from accum_impls._objective import IGNORE_INDEX
from accum_impls._torch import uncompiled

Answer = TypeVar("Answer")

LABELLED_TOKENS = 16
_STATES_KEPT = 4  # such as train and eval mode
# Kept by model, not by objective: a loop may well call causal_lm() anew for every window.
_answers: WeakKeyDictionary[nn.Module, dict[int, dict[Any, Any]]] = WeakKeyDictionary()


class Answers:
    """What trials found out. They are made again once the model's settings have changed."""

    def __init__(self, model: nn.Module) -> None:
        by_state, state = _answers.setdefault(model, {}), _state_of(model)
        self._known = by_state[state] = by_state.pop(state, {})
        if len(by_state) > _STATES_KEPT:
            del by_state[next(iter(by_state))]

    def to(self, question: Any, trial: Callable[[], Answer]) -> Answer:
        if question not in self._known:
            with Predictions():  # so that a trial's are not counted
                self._known[question] = trial()
        return self._known[question]

    def change(self, question: Any, answer: Any) -> None:
        self._known[question] = answer


def sample_of(inputs: Mapping[str, Any], shape: torch.Size, width: int) -> dict[str, Any]:
    """One unmasked row of that width, without inputs such as images."""
    sample: dict[str, Any] = {}
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.shape[:2] == shape:
            sample[name] = value[:1, torch.arange(width, device=value.device) % shape[1]].detach()
        elif isinstance(value, Tensor) and value.shape == shape[:1]:
            sample[name] = value[:1].detach()
        elif isinstance(value, bool):
            sample[name] = value
    sample.pop("position_ids", None)  # repeated, they would mean packed rows
    sample.pop("shift_labels", None)
    if "attention_mask" in sample:
        sample["attention_mask"] = torch.ones_like(sample["attention_mask"])
    return sample


def labelled_sample(
    model: nn.Module, inputs: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its labels are spread over the vocabulary, so that weights on some ids show."""
    given = labels_of(inputs)
    sample = sample_of(inputs, given.shape, LABELLED_TOKENS)
    words = getattr(getattr(model, "config", None), "vocab_size", None)
    labels = sample.get("input_ids", sample["labels"].clamp(min=0)).clone()
    if isinstance(words, int):
        labels = (
            torch.arange(LABELLED_TOKENS, device=given.device)
            * (words - 1)
            // (LABELLED_TOKENS - 1)
        )[None]
    targets = {"labels": labels}
    if "shift_labels" in inputs:
        targets["shift_labels"] = labels.clone()
        targets["shift_labels"][:, -2:] = IGNORE_INDEX
    return sample, targets


def run(model: nn.Module, inputs: dict[str, Any], *, in_eval_mode: bool = False) -> Any:
    """Under the caller's autocast, without which FlashAttention would get fp32."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with ExitStack() as stack:
        stack.callback(RandomState().restore)
        stack.callback(Attributes(model).restore)
        # A cast that was cached without a graph would pass no gradient on.
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(uncompiled())
        if in_eval_mode:
            stack.enter_context(_eval_mode(model))
        return torch.func.functional_call(model, buffers, (), inputs)


def or_none(trial: Callable[..., Answer], *args: Any, **kwargs: Any) -> Answer | None:
    """A model may not run on a sample. The real pass shows any error that is not the sample's."""
    try:
        return trial(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return None


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    """Not eval(), which some adapters take as the sign to merge their weights."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _state_of(model: nn.Module) -> int:
    """Its configs, its layers and their switches. Not their numbers, which may count steps."""
    switches, configs = [], {}
    for module in model.modules():
        own = vars(module)
        switches.append((type(module), *(v for v in own.values() if type(v) in (bool, str))))
        if "config" in own:
            configs[id(own["config"])] = own["config"]
        for name in ("loss_function", "_loss_function"):
            if name in own:
                switches.append((id(own[name]),))
    return hash((*switches, *map(_settings_of, configs.values())))


def _settings_of(config: Any, depth: int = 2) -> str:
    if depth == 0 or callable(config) or not hasattr(config, "__dict__"):
        return repr(config) if isinstance(config, str | int | float | list | tuple | dict) else ""
    return repr({name: _settings_of(value, depth - 1) for name, value in vars(config).items()})
