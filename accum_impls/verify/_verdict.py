"""The answer of a check, for programs and in words."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from accum_impls.verify._comparison import Comparison
from accum_impls.verify._faults import FIXES, Finding, Weight
from accum_impls.verify._policy import Ruling
from accum_impls.verify._survival import surviving_error

_MOST_WEIGHTS_SHOWN = 12
_UNDECIDED = ("different_samples", "randomness", "poor_baseline", "not_exercised")


@dataclass(frozen=True, repr=False)
class Verdict:
    """The answer of a check. It is true only for a pass, and `str()` gives the whole account.

    Attributes:
        verdict: "pass", "fail" or "inconclusive".
        cause: The id of the fault, such as "mean_of_means", or None.
        error: The relative L2 error of the gradient, or None. `check` takes it in float64, or in
            the real dtype where rounding decides.
        explanation, fix, notes: Sentences for people. Their wording may change.
        scale, angle: The nearest multiple of the right gradient, and the angle to it in degrees.
        worst_parameters: Up to three parameters' names, with their relative errors.
        weights: One entry for each micro-batch and term. It has `rank`, `micro_batch`, `term` and
            `count`, and the weight that its mean `got` and the one that was `due`.
        layer: For "batch_coupled", the name of the module in which rows interact, if it was found.
    """

    verdict: Ruling
    cause: str | None = None
    error: float | None = None
    explanation: str = ""
    fix: str | None = None
    scale: float | None = None
    angle: float | None = None
    worst_parameters: dict[str, float] = field(default_factory=dict)
    weights: tuple[Weight, ...] = ()
    layer: str | None = None
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def assert_passed(self) -> None:
        """Ends a test unless the verdict is a pass.

        Raises:
            AssertionError: With the whole account, for a failure and for an inconclusive check.
        """
        __tracebackhide__ = True
        if not self:
            raise AssertionError(str(self))

    def as_json(self) -> dict[str, Any]:
        """Gives the verdict as `--json` writes it.

        Returns:
            A dict of plain values. JSON has no infinity, so a figure that is not finite is None.
        """
        return _finite(asdict(self))

    def __repr__(self) -> str:
        return " ".join(filter(None, (self._headline(), self.fix and f"Fix: {self.fix}")))

    def __str__(self) -> str:
        head = [self._headline(), *([f"Fix: {self.fix}"] if self.fix else [])]
        details = [] if self else [self._figures(), self._weights()]
        blocks = [head, *details, [f"Note: {note}" for note in self.notes]]
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def _headline(self) -> str:
        cause = f" ({self.cause})" if self.cause else ""
        return f"{self.verdict.upper()}{cause}: {self.explanation}"

    def _figures(self) -> list[str]:
        figures = []
        if self.error is not None and math.isfinite(self.error):
            figures.append(("error", f"{percent(self.error)} of the full batch's gradient (L2)"))
        if self.scale is not None:
            figures.append(("scale", f"× {self.scale:.6g}"))
        if self.angle is not None:
            figures.append(
                ("direction", f"{self.angle:.3g}° off" if self.angle > 1e-3 else "right")
            )
        if self.angle is not None and self.error:
            left = surviving_error(self.angle)
            size = f"an error of {percent(left)}" if left else "none of it"
            figures.append(("survives", f"{size}, once clipping and Adam take out the scale"))
        for position, (name, error) in enumerate(self.worst_parameters.items()):
            figures.append(("" if position else "worst", f"{name}: {percent(error)}"))
        return [f"  {label:<10} {text}" for label, text in figures]

    def _weights(self) -> list[str]:
        if not self.weights:
            return []
        worst_first = sorted(self.weights, key=lambda each: -abs(each.got - each.due))
        shown = [each for each in self.weights if each in worst_first[:_MOST_WEIGHTS_SHOWN]]
        columns = {
            "rank": [str(each.rank) for each in shown],
            "micro-batch": [str(each.micro_batch) for each in shown],
            "term": [each.term for each in shown],
            "count": [f"{each.count:.6g}" for each in shown],
            "weight of its mean": [f"{each.got:.6g}" for each in shown],
            "should be": [f"{each.due:.6g}" for each in shown],
        }
        for name in ("rank", "term"):
            if len({getattr(each, name) for each in self.weights}) == 1:
                del columns[name]
        if all(math.isnan(each.count) for each in self.weights):
            del columns["count"]
        padded = [
            [cell.rjust(max(map(len, (title, *cells)))) for cell in (title, *cells)]
            for title, cells in columns.items()
        ]
        lines = ["  " + "  ".join(row) for row in zip(*padded, strict=True)]
        hidden = len(self.weights) - len(shown)
        return lines + ([f"  and {hidden} more, none further off"] if hidden else [])


def is_undecided(finding: Finding) -> bool:
    return finding.cause in _UNDECIDED


def verdict_of(
    finding: Finding, comparison: Comparison | None = None, floor: float = 1e-9
) -> Verdict:
    verdict = Verdict(
        "inconclusive" if is_undecided(finding) else "fail",
        finding.cause,
        explanation=finding.explanation,
        fix=finding.fix or FIXES[finding.cause],
        weights=finding.weights,
        layer=finding.layer,
    )
    return verdict if comparison is None else with_figures(verdict, comparison, floor)


def with_figures(verdict: Verdict, comparison: Comparison, floor: float) -> Verdict:
    return replace(
        verdict,
        error=comparison.error,
        scale=comparison.scale,
        angle=comparison.angle,
        worst_parameters=comparison.worst(floor),
    )


def percent(relative: float) -> str:
    if not math.isfinite(relative):
        return "not finite, or not the zero that is due"
    if relative >= 0.1:
        return f"{relative:,.0%}"
    return f"{100 * relative:.2g}%" if relative >= 1e-4 else f"{relative:.1g}"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
