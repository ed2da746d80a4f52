"""One cell of the survey: a framework, a model and a scenario."""

import copy
import importlib
from collections import Counter
from functools import partial
from typing import Any

import torch
import transformers

from accum_bench.frameworks.catalogue import FRAMEWORKS, MAKE_EXACT
from accum_bench.frameworks.harness import MICRO_BATCH, RANKS, Batch, K, make_rows
from accum_bench.survey import catalogue
from accum_bench.survey.worker.observation import Driver, FrameworkError, observe, rows_in
from accum_bench.survey.worker.reference import Reference
from accum_bench.survey.worker.verdict import columns_of, measure, name_cause
from accum_impls.bench_api import is_usable_in_fp32, least_squares, sketch

Fields = dict[str, Any]


class Cell:
    def __init__(
        self, framework: str, options: Fields, reference: Reference, scenario: str
    ) -> None:
        self._framework, self._options, self._reference = framework, options, reference
        self._train = driver_of(framework, options)
        self._rows = make_rows(reference.model, reference.head, scenario)
        earlier = (len(self._rows) - 1) // (MICRO_BATCH * K * RANKS)
        self._step = earlier + 1  # the last, which is the one that is judged
        self._due = range(earlier * MICRO_BATCH * K * RANKS, len(self._rows))
        self._answer = reference.answer(scenario, self._rows[self._due.start :])

    def fields(self) -> Fields:
        if not self._answer.is_repeatable:
            return _inconclusive("randomness", "The model is random even with its dropout off.")
        if not is_usable_in_fp32(self._answer.baseline.relative):
            return _inconclusive("poor_baseline", "Its full batch in fp32 is far from float64.")
        found = self._judge()
        names = FRAMEWORKS[self._framework].workarounds
        if MAKE_EXACT in names and _has_transformers_5():
            exact = self._with(MAKE_EXACT)  # also where it was right, which has to stay so
            found |= {f"exact_{name}": value for name, value in exact.items()}
            tried = {MAKE_EXACT: exact}
        else:
            wanted = names if found["verdict"] == "fail" else ()
            tried = {name: self._with(name) for name in wanted if name != MAKE_EXACT}
        for name, again in tried.items():
            if (found["verdict"], again["verdict"]) == ("fail", "pass"):
                found |= {"workaround": name, "workaround_error": again["error"]}
        return found

    def _judge(self) -> Fields:
        seen = observe(self._train, self._reference.model, self._rows, self._step)
        account = count_rows(rows_in(*seen.steps), len(self._rows))
        if not seen.gradients:
            return account | self._without_a_step()
        window = seen.steps[self._step - 1]
        if rows_in(window) != Counter(self._due):
            return account | _inconclusive("different_samples", "Its step held other rows.")
        found = account | measure(seen.gradients, self._answer)
        if found["verdict"] == "pass":
            return found
        finding = name_cause(self._reference, self._rows, window, seen.gradients, self._answer)
        if finding is None:
            return found | _inconclusive("poor_baseline", "A little off, which may be rounding.")
        return found | {"cause": finding.cause, "explanation": finding.explanation}

    def _without_a_step(self) -> Fields:
        """A second epoch shows what becomes of the rows that the first left behind."""
        if self._step == 1:
            return {
                "verdict": "fail",
                "cause": "gradients_lost",
                "explanation": "It never stepped.",
            }
        seen = observe(self._train, self._reference.model, self._rows, self._step, epochs=2)
        carried = 0
        if seen.gradients:
            window = seen.steps[self._step - 1]
            columns = columns_of(self._reference, self._rows, window)
            observed = sketch({name: seen.gradients[0][name] for name in self._answer.gradient})
            weights = least_squares([each.gradient for each in columns], observed) or []
            pieces = (piece for rank in window for piece in rank)
            carried = sum(
                sum(row in self._due for row in piece)
                for piece, weight in zip(pieces, weights, strict=False)
                if weight > 0.1 * max(weights)
            )
        fate = "join the next epoch's first step, if there is one" if carried else "are lost"
        return {
            "verdict": "fail",
            "cause": "short_window",
            "explanation": f"The last window gets no step. Its rows {fate}.",
            "carried": carried,
            "dropped": len(self._due) - carried,
        }

    def _with(self, workaround: str) -> Fields:
        """The same check on the same rows."""
        module = importlib.import_module(f"accum_bench.frameworks.workarounds.{workaround}")
        mended = partial(
            module.train, count=self._reference.count, driver=self._train, **self._options
        )
        try:
            seen = observe(mended, self._reference.model, self._rows, self._step)
        except FrameworkError as error:
            return {"verdict": "refused" if error.is_a_refusal else "fail", "note": str(error)}
        if not seen.gradients or rows_in(*seen.steps) != Counter(range(len(self._rows))):
            return {"verdict": "fail", "note": "It did not step once on each row."}
        again = measure(seen.gradients, self._answer)
        return {"verdict": again["verdict"], "error": again["error"]}


def _has_transformers_5() -> bool:
    return int(transformers.__version__.partition(".")[0]) >= 5


def driver_of(framework: str, options: Fields) -> Driver:
    module = importlib.import_module(f"accum_bench.frameworks.with_{framework}")
    return partial(module.train, **options)


def count_rows(stepped: Counter[int], rows: int) -> Fields:
    return {"dropped": rows - len(stepped), "repeated": stepped.total() - len(stepped)}


def account_for_rows(train: Driver, reference: Reference, check: str) -> Fields:
    """For an odd number of rows on two ranks, or for the retry after running out of memory."""
    model, sizes, count = copy.deepcopy(reference.model), {}, catalogue.ODD_COUNT
    if check == catalogue.OUT_OF_MEMORY:
        sizes = {"micro_batch": catalogue.OOM_MICRO_BATCH, "k": catalogue.OOM_K}
        train, count = partial(train, retry=True), catalogue.OOM_MICRO_BATCH * catalogue.OOM_K
        model.register_forward_pre_hook(_need_too_much_memory, with_kwargs=True)
    seen = observe(train, model, make_rows(model, reference.head, "equal", count), 0, **sizes)
    first_step = rows_in(*seen.steps[:1]).total()
    return count_rows(rows_in(*seen.steps), count) | {"effective_batch": first_step}


def _need_too_much_memory(_: Any, args: Any, inputs: Batch) -> None:
    if len(inputs["input_ids" if "input_ids" in inputs else "pixel_values"]) > catalogue.OOM_LIMIT:
        torch.empty(2**58)


def _inconclusive(cause: str, explanation: str) -> Fields:
    return {"verdict": "inconclusive", "cause": cause, "explanation": explanation}
