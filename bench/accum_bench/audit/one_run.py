"""An audit of a command without placeholders: one run, judged as `verify.watch` judges it."""

import importlib
import itertools
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from accum_bench.audit.options import AS_IT_IS
from accum_bench.audit.runner import Finished, Runner

if TYPE_CHECKING:
    from accum_bench.audit.answer import Answer

_PLACEHOLDERS = "--bs {micro_batch} --ga {accum_steps}"
_PROCESSES = re.compile(r"(--(?:nproc[-_]per[-_]node|num[-_]processes)[= ])\w+")


def audit(runner: Runner) -> "Answer":
    options = runner.options
    with ThreadPoolExecutor(1) as pool:
        pool.submit(importlib.import_module, "accum_bench.audit.answer")  # torch takes seconds
        finished = runner.run(
            AS_IT_IS, goes_on=options.steps is None, patience_s=options.patience_s
        )
    command = _PROCESSES.sub(r"\1{ranks}", shlex.join(options.command))
    return _answer(finished, f"{command} {_PLACEHOLDERS}", options.steps)


def _answer(finished: Finished, command: str, steps: int | None) -> "Answer":
    import torch

    from accum_bench.audit.analysis.advice import for_the_framework
    from accum_bench.audit.analysis.coverage import marked_as_off
    from accum_bench.audit.answer import Answer
    from accum_impls.bench_api import Judge

    judge = Judge()
    for number in itertools.count(1):
        records = [torch.load(each) for each in finished.records.glob(f"0-{number}-*.pt")]
        records.sort(key=lambda each: each["rank"])
        if not records or len(records) < records[0]["ranks"]:
            break  # the other ranks ran on after the first had stopped
        if steps is None or records[0]["number"] <= steps:
            judge.add(records)
    if number == 1:
        judge.doubt("Not every rank runs on this machine. Use verify.watch() on each of them.")
    verdict = for_the_framework(judge.verdict(command), finished.marks)
    if "crashed" in finished.marks and "left_the_loop" not in finished.marks:
        note = f"The script crashed after step {judge.last_step}."
        verdict = replace(verdict, notes=(*verdict.notes, note))
    # The fields that two runs give too.
    listed = [{"reference_rows": None, "same_samples": None, **each} for each in judge.steps]
    return Answer(
        verdict, _table(listed), listed, judge.not_exercised(), marked_as_off(finished.marks)
    )


def _table(steps: list[dict[str, Any]]) -> str:
    from accum_bench.audit.answer import FIRST_SHOWN, MOST_STEPS_SHOWN, aligned

    if not steps:
        return ""
    usual = steps[min(FIRST_SHOWN, len(steps)) - 1]["micro_batches"]
    odd = (each for each in steps if each["step"] <= FIRST_SHOWN or each["micro_batches"] != usual)
    shown = list(odd)[:MOST_STEPS_SHOWN]
    is_one = all(each["optimizer"] == 1 for each in steps)
    rows = [["step", "ranks", "micro-batches", "rows", "count", "learning rate"]]
    for each in shown:
        step = each["step"] if is_one else f"{each['step']} of optimizer {each['optimizer']}"
        counts = ", ".join(f"{count:.6g}" for count in list(each["counts"].values())[:4])
        rate = "none" if each["learning_rate"] is None else f"{each['learning_rate']:.3g}"
        cells = [step, each["ranks"], each["micro_batches"], each["accumulated_rows"] or "unknown"]
        rows.append([*map(str, cells), counts or "unknown", rate])
    return aligned(rows, len(steps) - len(shown), steps[-1]["step"])
