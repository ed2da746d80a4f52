"""One verdict from the steps of a single run, as they come."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import Any

from accum_impls._observer.records import StepRecord
from accum_impls.verify._faults import Finding
from accum_impls.verify._verdict import Verdict, is_undecided, percent, verdict_of
from accum_impls.verify._watch import loop
from accum_impls.verify._watch.context import in_context
from accum_impls.verify._watch.summation import summation_of
from accum_impls.verify._watch.terms import judge_terms, with_estimate
from accum_impls.verify._watch.window import Window

SOME_COMMAND = "python train.py --bs {micro_batch} --ga {accum_steps}"
_KEPT = 4  # windows of an optimizer: the last ones, and the first that are in doubt
_MOST_LISTED = 1024
_MOST_SKIPPED = 25  # in a row: a loss scale has come down by then


@dataclass
class _Optimizer:
    recent: deque[Window] = field(default_factory=lambda: deque(maxlen=_KEPT))
    open: list[tuple[Window, Window | None]] = field(default_factory=list)  # and the one before
    lengths: Counter[int] = field(default_factory=Counter)
    skipped: int = 0

    @property
    def usual_k(self) -> int:
        return max(self.lengths, key=lambda k: (self.lengths[k], k), default=0)


class Judge:
    """It keeps a few windows, since a later one may show what an earlier one meant."""

    def __init__(self) -> None:
        self.failure: Verdict | None = None
        self.steps: list[dict[str, Any]] = []
        self.last_step = 0
        self._optimizers: dict[int, _Optimizer] = {}
        self._doubt: Finding | None = None
        self._notes: dict[str, None] = {}
        self._seen: set[str] = set()
        self._gaps: set[str] = set()
        self._error, self._checked, self._shape = 0.0, 0, (0, 0, 1)
        self._batches: int | None = None

    def add(self, records: list[StepRecord]) -> None:
        """The records of one step, in the order of the ranks."""
        try:
            self._add(records)
        except Exception as error:  # which must not end the training run
            self._optimizers[records[0]["optimizer"]].open.clear()
            self.doubt(f"Step {records[0]['number']} could not be judged: {error!r:.200}.")

    def _add(self, records: list[StepRecord]) -> None:
        first = records[0]
        own = self._optimizers.setdefault(first["optimizer"], _Optimizer())
        own.skipped = own.skipped + 1 if first["was_skipped"] else 0
        if self.failure is not None or self._is_unreadable(records, own):
            return
        earlier = own.recent[-1] if own.recent else None
        window = Window(
            records, summation_of(records, earlier.summation.at_step if earlier else None)
        )
        own.recent.append(window)
        own.lengths[window.k] += 1
        self._note(window)
        still_open = []
        for each, before in (*own.open, (window, earlier)):
            finding = self._judge(each, before, own)
            if finding is not None and not is_undecided(finding):
                self.failure = self._verdict_on(each, finding)
                return
            if finding is not None or (each.first["number"] == 1 and len(own.recent) < _KEPT):
                still_open.append((each, before))
        own.open = still_open[:_KEPT]

    def doubt(self, explanation: str) -> None:
        self._doubt = self._doubt or Finding("not_exercised", explanation)

    def verdict(self, command: str = SOME_COMMAND) -> Verdict:
        """`command` is the one to name for an audit with two runs."""
        if self.failure is not None:
            return self.failure
        for own in self._optimizers.values():
            for window, before in own.open:
                if finding := self._judge(window, before, own):
                    return self._undecided(self._verdict_on(window, finding), command)
        if finding := self._doubt or self._shows_nothing():
            return self._undecided(verdict_of(finding), command)
        text = f"In {self._checked} step{'s' * (self._checked > 1)} every target had its right "
        text += f"weight, and the gradient was their sum: off by {percent(self._error)} at most."
        return Verdict("pass", error=self._error, explanation=text, notes=tuple(self._notes))

    def not_exercised(self) -> list[str]:
        gaps = {
            "ragged": "unequal lengths: the micro-batches had equal counts of targets, which hide "
            "a mean of means",
            "ranks": "several ranks: this was one rank",
            "short": self._short_window(),
            "tested": "rows that interact: no micro-batch had several rows and items to follow",
            "state": "a second window, with a gradient to clear and state that may move",
        }
        return [
            *(text for name, text in gaps.items() if name not in self._seen),
            *sorted(self._gaps),
            "rows that interact only through values without a gradient",
            "a rate, a weight decay or a schedule's length that follows the split",
            f"what the script first does after step {self.last_step}",
        ]

    def _short_window(self) -> str:
        k = self._optimizers[0].usual_k if self._optimizers else 0
        if self._batches and k and self._batches % k:
            return f"the epoch's last window, a short one at step {self._batches // k + 1:,}"
        return f"a short window: no step up to {self.last_step} had one"

    def _is_unreadable(self, records: list[StepRecord], own: _Optimizer) -> bool:
        first = records[0]
        terms = [term for each in records for one in each["passes"] for term in one["terms"]]
        if first["was_skipped"]:
            if own.skipped >= _MOST_SKIPPED or not all(math.isfinite(e["weight"]) for e in terms):
                text = "The gradient is not finite at any loss scale, so the step is skipped."
                self.failure = verdict_of(Finding("non_finite", text))
            return True
        self.last_step = max(self.last_step, first["number"])
        if obstacle := next(filter(None, (each["obstacle"] for each in records)), None):
            self.doubt(f"Step {first['number']} could not be read. {obstacle}")
        elif any(each["sizes"] != first["sizes"] for each in records):
            self.doubt("The ranks train different parameters, as the stages of a pipeline do.")
        elif not any(each["passes"] for each in records):
            self.doubt(f"The gradient of step {first['number']} came from no backward() call.")
        else:
            return False
        return True

    def _note(self, window: Window) -> None:
        first, parts = window.first, [part for each in window.series for part in each.parts]
        is_split = window.k > 1 or window.ranks > 1
        has_a_gradient = bool(window.summation.gradient.any())
        seen = {
            "split": is_split and has_a_gradient and bool(parts),
            "gradient": has_a_gradient,
            "ragged": any(len({part.count for part in each.parts}) > 1 for each in window.series),
            "ranks": window.ranks > 1,
            "short": len(self._optimizers[first["optimizer"]].lengths) > 1,
            "tested": any(part.term["coupling"] is not None for part in parts),
            "state": first["moved"] is not None,
        }
        self._seen |= {name for name, is_seen in seen.items() if is_seen}
        self._gaps.update(*(each["gaps"] for each in window.records))
        self._checked += first["optimizer"] == 0
        self._error, self._batches = (
            max(self._error, window.summation.error),
            first["epoch_batches"],
        )
        self._shape = max(self._shape, (window.k, max(window.rows, default=0), window.ranks))
        if len(self.steps) < _MOST_LISTED:
            self.steps.append(
                {
                    "step": first["number"],
                    "optimizer": first["optimizer"] + 1,
                    "micro_batches": window.k,
                    "ranks": window.ranks,
                    "accumulated_rows": sum(window.rows),
                    "counts": {each.title: each.count for each in window.series},
                    "learning_rate": first["rate"],
                    "error": window.summation.error,
                }
            )

    def _judge(self, window: Window, earlier: Window | None, own: _Optimizer) -> Finding | None:
        """A fault goes before a doubt, and one that spoils the others' evidence before those."""
        summation = window.summation
        if summation.finding is not None and summation.finding.cause == "non_finite":
            return summation.finding
        found = [loop.clipped_inside(window), summation.finding]
        if summation.factors:
            lost = loop.lost_passes(window, earlier)
            if isinstance(lost, str):
                self._notes[lost], lost = None, None
            is_steady = 2 * own.lengths[own.usual_k] >= own.lengths.total() > 2
            full = next((each for each in own.recent if each.k == own.usual_k), None)
            length = loop.wrong_length(window, full if is_steady else None, earlier)
            found += [
                lost,
                loop.foreign_loss(window),
                length,
                self._of_the_terms(window, earlier, own),
                loop.clipped_too_early(window),
            ]
            found += [*loop.other_faults(window), loop.never_backward(window, earlier)]
        findings = [each for each in found if each is not None]
        return min(findings, key=lambda each: (is_undecided(each), not each.layer), default=None)

    def _of_the_terms(
        self, window: Window, earlier: Window | None, own: _Optimizer
    ) -> Finding | None:
        others = [each for each in own.recent if each is not window]
        finding, notes = judge_terms(window, own.usual_k, others)
        if finding is None:
            self._notes |= dict.fromkeys(notes)
            return None
        is_odd = own.lengths[window.k] == 1
        return in_context(finding, window, own.usual_k, others, earlier if is_odd else None)

    def _verdict_on(self, window: Window, finding: Finding) -> Verdict:
        first, verdict = window.first, verdict_of(finding)
        if first["number"] > 1 or first["optimizer"]:
            of = f" of optimizer {first['optimizer'] + 1}" if len(self._optimizers) > 1 else ""
            text = f"At step {first['number']}{of}: {verdict.explanation}"
            verdict = replace(verdict, explanation=text)
        return with_estimate(verdict, window)

    def _shows_nothing(self) -> Finding | None:
        if not self._checked:
            return Finding("not_exercised", "No optimizer made a step after a backward pass.")
        if "gradient" not in self._seen:
            return Finding("not_exercised", "The gradient is zero in every step.")
        if "split" not in self._seen:
            text = "Each step has one backward pass on one rank, so nothing is accumulated."
            return Finding("not_exercised", text)
        return None

    def _undecided(self, verdict: Verdict, command: str) -> Verdict:
        if verdict.cause == "different_samples":
            return verdict
        k, rows, ranks = self._shape
        rows, ranks = rows or 4, ranks if "{ranks}" in command else 1
        options = f"--batch {max(k, 3 - ranks, 1) * rows * ranks} --micro-batch {rows}"
        options += f" --ranks {ranks}" if "{ranks}" in command else ""
        fix = "Compare it with a run on the full batch, with these placeholders where the command "
        fix += f"takes its batch size and accumulation:\n  accum-bench audit {options} -- {command}"
        return replace(verdict, fix=fix, weights=())
