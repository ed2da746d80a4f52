"""The settings that give a planned batch in a framework, and how their check is put in words."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from accum_bench.frameworks.catalogue import FRAMEWORKS

TRAINER = "transformers"
_OPTIONS = {
    TRAINER: ("per_device_train_batch_size", "gradient_accumulation_steps"),
    "accelerate": ("batch_size", "gradient_accumulation_steps"),
    "lightning": ("batch_size", "accumulate_grad_batches"),
}
# Trainer guesses whether a model's loss shifts its labels, and whether it uses the window's count.
_TRAINER_HINTS = (("loss_type", "ForCausalLM"), ("accepts_loss_kwargs", False))


@dataclass(frozen=True)
class Setting:
    rows: int
    k: int
    attribute: tuple[str, Any] | None = None  # to set on the model first

    @property
    def batch(self) -> int:
        return self.rows * self.k


class Outcome(NamedTuple):
    verdict: Literal["pass", "fail", "inconclusive"]
    reason: str = ""


def candidates(framework: str, rows: int, k: int, batch_fits: bool) -> list[Setting]:
    """The plain setting first, and then what might be exact if it is not."""
    hints = (None, *_TRAINER_HINTS) if framework == TRAINER else (None,)
    shapes = [(rows, k), (rows * k, 1)] if batch_fits and k > 1 else [(rows, k)]
    return [Setting(*shape, hint) for shape in shapes for hint in hints]


def in_words(framework: str, settings: list[Setting], outcomes: list[Outcome]) -> str:
    title, first, last = FRAMEWORKS[framework].title, outcomes[0], outcomes[-1]
    if first.verdict == "inconclusive":
        return f"{title}: not checked, so no setting is offered: {first.reason.rstrip('.')}."
    size, steps = _OPTIONS[framework]
    setting = settings[len(outcomes) - 1]
    offer = f"{size}={setting.rows}, {steps}={setting.k}"
    if setting.attribute:
        offer += ", after model.{} = {!r}".format(*setting.attribute)
    if first.verdict == "pass":
        return f"{title}: {offer}."
    instead = offer if last.verdict == "pass" else "the call above"
    return f"{title}: not exact as it comes. {first.reason}\n  Exact instead: {instead}."
