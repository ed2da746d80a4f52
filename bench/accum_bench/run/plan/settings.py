"""The settings that give a planned batch in a framework, and how their check is put in words."""

from dataclasses import dataclass, replace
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
    uses_make_exact: bool = False

    @property
    def batch(self) -> int:
        return self.rows * self.k


class Outcome(NamedTuple):
    verdict: Literal["pass", "fail", "inconclusive"]
    reason: str = ""


def candidates(framework: str, rows: int, k: int, batch_fits: bool) -> list[Setting]:
    """The plain setting, the same with make_exact, and what might be exact if neither is."""
    hints = (None, *_TRAINER_HINTS) if framework == TRAINER else (None,)
    shapes = [(rows, k), (rows * k, 1)] if batch_fits and k > 1 else [(rows, k)]
    plain, *others = (Setting(*shape, hint) for shape in shapes for hint in hints)
    return [plain, replace(plain, uses_make_exact=True), *others]


def in_words(framework: str, settings: list[Setting], outcomes: list[Outcome]) -> str:
    title, first = FRAMEWORKS[framework].title, outcomes[0]
    if first.verdict == "inconclusive":
        return f"{title}: not checked, so no setting is offered: {first.reason.rstrip('.')}."
    judged = list(zip(settings, outcomes, strict=False))
    exact = [setting for setting, outcome in judged if outcome.verdict == "pass"]
    if first.verdict == "pass":
        lines = [f"{title}: {_offer(framework, exact[0])}."]
        if any(each.uses_make_exact for each in exact):
            lines.append(f"  For an epoch's short last window, add {_line(framework)}.")
        return "\n".join(lines)
    lines = [f"{title}: not exact as it comes. {first.reason}"]
    for setting, outcome in judged:
        if setting.uses_make_exact and outcome.verdict != "pass":
            lines.append(f"  make_exact is not offered. {outcome.reason}")
    instead = _offer(framework, exact[0]) if exact else "the loop above"
    return "\n".join([*lines, f"  Exact instead: {instead}."])


def _offer(framework: str, setting: Setting) -> str:
    size, steps = _OPTIONS[framework]
    offer = f"{size}={setting.rows}, {steps}={setting.k}"
    if setting.attribute:
        offer += ", after model.{} = {!r}".format(*setting.attribute)
    return f"{offer}, and the line {_line(framework)}" if setting.uses_make_exact else offer


def _line(framework: str) -> str:
    if framework == "accelerate":
        return "accum_impls.make_exact(accelerator) before prepare()"
    return "accum_impls.make_exact(trainer)"
