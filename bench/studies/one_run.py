"""How often a check of one run is right, and what `watch` and the audit in one run cost."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from accum_bench.errors import InputError
from accum_bench.process import machine
from studies.audit_cost import seconds_of
from studies.harness import Block, Heading, Page, Table, command_line, describe_machine, write_page

RESULTS_FILE = "results.json"
_PARTS = ("verdicts", "watch", "audit-1M", "audit-135M")
_FIRST_STEPS = 4
_VERDICTS = (
    "The scripts are those of the audit's tests, in tests/bench/audit/scripts, with 4 × 4 rows. "
    "They run under watch for up to 12 steps, and those with two ranks under the audit. The due "
    "answer is that of two runs. The check was developed on these scripts, so this is no estimate "
    "for unseen ones."
)
_WATCH = (
    "Two processes train a Llama of 135M parameters with SGD, on 4 micro-batches of 2 × 64 tokens, "
    "in bench/studies/one_run_job.py. One is inside watch(). They take turns after each step. On a "
    "CPU each has one thread, and the times are those of the processor. The "
    "first four steps include the test of the rows and the looks at the script's state."
)
_AUDIT = (
    "bench/studies/audit_cost_script.py takes three steps of 4 × 4 rows, by itself and under the "
    "audit in turn. The limit is 1.2 × plain + 5 s. Times are medians, with their range. "
    "The processor's time is that of all processes together. The clock's is left out where other "
    "work on the machine has slowed the plain run."
)


def _watch_cost(device: str, steps: int) -> dict[str, Any]:
    found: dict[str, list[Any]] = {"plain": [], "watched": []}
    with ExitStack() as stack:
        jobs: dict[str, Any] = {}
        for name in found:
            command = [sys.executable, "-m", "studies.one_run_job", name, device]
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            jobs[name] = stack.enter_context(subprocess.Popen(command, **pipes))
        for job in jobs.values():
            job.stdout.readline()
        for step in range(steps):
            for name in sorted(jobs, reverse=bool(step % 2)):
                print(file=jobs[name].stdin, flush=True)
                found[name].append(json.loads(jobs[name].stdout.readline()))
    return found


def _audit_cost(size: str, device: str, repeats: int) -> dict[str, Any]:
    script = Path(__file__).with_name("audit_cost_script.py")
    plain = [sys.executable, str(script), size, device, "4", "4"]
    found: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        audit = [sys.executable, "-m", "accum_bench", "audit", "--json", str(answer), "--", *plain]
        times = [(_timed(plain), _timed(audit)) for _ in range(repeats)]
        found["verdict"] = json.loads(answer.read_text())["verdict"]
    for side, name in enumerate(("plain", "audit")):
        found[name], found[f"{name}_cpu"] = zip(*(each[side] for each in times), strict=True)
    return found | {"load": os.getloadavg()[0]}


def _timed(command: list[str]) -> tuple[float, float]:
    """On the clock, and on the processor for all its processes together."""
    before = sum(os.times()[2:4])
    return seconds_of(command), sum(os.times()[2:4]) - before


def _verdict_blocks(cases: list[dict[str, Any]]) -> Iterator[Block]:
    shown = [each for each in cases if not each["hidden"]]
    rows = []
    for title, own in (
        ("shows in one run", shown),
        ("does not", [e for e in cases if e["hidden"]]),
    ):
        right = sum(each["got"] == each["due"] for each in own)
        undecided = sum(each["got"] == "inconclusive" for each in own)
        wrong = [each for each in own if each["got"] not in (each["due"], "inconclusive")]
        passes, alarms = (sum(each[key] == "pass" for each in wrong) for key in ("got", "due"))
        cells = [undecided, len(wrong) - passes - alarms, passes, alarms]
        rows.append([title, len(own), f"{right} ({right / max(len(own), 1):.0%})", *cells])
    titles = ["the fault or its absence", "scripts", "right, with the cause", "inconclusive"]
    yield from (Heading("Verdicts"), _VERDICTS)
    yield Table([*titles, "another cause", "passed a fault", "false alarms"], rows)
    missed = [
        [e["case"], e["due"], e["got"], e["hidden"] or ""] for e in cases if e["got"] != e["due"]
    ]
    yield "These are the scripts on which the two differ. Which faults show is model-labelled."
    yield Table(["script", "two runs", "one run", "why one run cannot show it"], missed)


def _watch_blocks(found: dict[str, Any]) -> Iterator[Block]:
    pairs, rows = list(zip(found["plain"], found["watched"], strict=True)), []
    for title, own in (
        ("1 to 4", pairs[:_FIRST_STEPS]),
        (f"5 to {len(pairs)}", pairs[_FIRST_STEPS:]),
    ):
        ratios = [watched["seconds"] / plain["seconds"] for plain, watched in own]
        rows.append(
            [title, f"{median(plain['seconds'] for plain, _ in own):.2f}", _spread(ratios, 3)]
        )
    plain, watched = pairs[-1]
    is_same = all(a["weight"] == b["weight"] for a, b in pairs)
    yield from (
        Heading("watch"),
        _WATCH,
        Table(["steps", "plain step, s", "watched ÷ plain"], rows),
    )
    yield (
        f"The peak resident memory is {plain['resident'] / 2**20:,.0f} MiB without it and "
        f"{watched['resident'] / 2**20:,.0f} MiB with it. A copy of the gradient would take about "
        f"510 MiB. The verdict is {watched['verdict']}, and the weight that is read after each "
        f"step is {'the same' if is_same else 'not the same'} in both."
    )


def _spread(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def draw(out: Path, plots: Path) -> Page:
    stored = out / RESULTS_FILE
    parts = json.loads(stored.read_bytes()) if stored.exists() else {}
    blocks: list[Block] = []
    for name, blocks_of in (("verdicts", _verdict_blocks), ("watch", _watch_blocks)):
        blocks += blocks_of(parts[name]["found"]) if name in parts else ()
    rows = []
    for name in filter(parts.__contains__, _PARTS[2:]):
        found = parts[name]["found"]
        was_shared = median(found["plain"]) > 1.2 * median(found["plain_cpu"])
        for clock, key in [("clock", ""), ("processor", "_cpu")][was_shared:]:
            plain, audit = found[f"plain{key}"], found[f"audit{key}"]
            share = median(audit) / (1.2 * median(plain) + 5)
            cells = [_spread(plain, 1), _spread(audit, 1), f"{share:.2f}", f"{found['load']:.1f}"]
            rows.append([name[6:], len(plain), clock, *cells, found["verdict"]])
    titles = ["parameters", "repeats", "time of the", "plain, s", "audit, s", "audit ÷ limit"]
    titles += ["load", "verdict"]
    blocks += [Heading("The audit in one run"), _AUDIT, Table(titles, rows)] if rows else []
    commands, machines = (
        dict.fromkeys(e[key] for e in parts.values()) for key in ("command", "machine")
    )
    return Page(
        "A check of one run", blocks, "\n".join(commands), "; ".join(machines), [RESULTS_FILE]
    )


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(_PARTS)}.")] = None,
    device: str = "cpu",
    steps: Annotated[int, typer.Option(min=5, help="Of the watched job.")] = 16,
    repeats: Annotated[int, typer.Option(min=1, help="Of each audit.")] = 3,
    out: Annotated[Path, typer.Option(help="A part replaces its own results.")] = Path(
        "results/one-run"
    ),
) -> None:
    """Measure watch and the audit in one run. Without parts, only draw the page."""
    if unknown := set(parts or ()) - set(_PARTS):
        raise InputError(f"There is no part {unknown.pop()!r}. They are {', '.join(_PARTS)}.")
    write_page(out, draw)  # as it stands, so that a page of the user's is refused at once
    command, stored = command_line(), out / RESULTS_FILE
    for part in parts or ():
        found: Any
        if part == "verdicts":
            from studies.one_run_cases import verdicts

            found = list(verdicts())
        elif part == "watch":
            found = _watch_cost(device, steps)
        else:
            found = _audit_cost(part[6:], device, repeats)
        described = describe_machine(machine.describe(machine.choose_devices([device])[1]))
        results = json.loads(stored.read_bytes()) if stored.exists() else {}
        results[part] = {"command": command, "machine": described, "found": found}
        stored.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        write_page(out, draw)
    print((out / "README.md").read_text("utf-8"))
