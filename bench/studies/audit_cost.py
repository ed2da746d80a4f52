"""Times an audit against its two runs without the probe, and weighs a step's record."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from accum_bench.audit.options import AuditOptions
from accum_bench.audit.runner import Runner
from accum_bench.process import machine
from accum_bench.report.phrases import describe_hardware
from studies.harness import Page, Table, command_line, write_page

COSTS_FILE = "costs.jsonl"
_TITLES = ["parameters", "hardware", "repeats", "plain, s", "audit, s", "audit ÷ limit"]
_TITLES += ["a step's record, MB", "verdict", "error"]
_METHOD = (
    "A Llama with random weights takes three steps of 16 rows, whole and as 4 × 4, in "
    "bench/studies/audit_cost_script.py. The plain time is that of those two runs without the "
    "probe, and the limit is 1.5 × plain + 5 s. Plain runs and audits take turns. Times are "
    "medians, with their range."
)


def seconds_of(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - started


def measure(size: str, device: str, repeats: int, folder: Path) -> dict[str, Any]:
    script = str(Path(__file__).with_name("audit_cost_script.py"))
    options = AuditOptions(
        [sys.executable, script, size, device, "{micro_batch}", "{accum_steps}"], 16, 4
    )
    audit = [sys.executable, "-m", "accum_bench", "audit", "--batch=16", "--micro-batch=4"]
    audit += ["--json", str(folder / "answer.json"), "--", *options.command]
    records = Runner(options, folder, print).run(options.accumulated).records  # and a warm-up
    plain, audited = [], []
    for _ in range(repeats):
        splits = (options.reference, options.accumulated)
        plain.append(sum(seconds_of(options.command_for(split)) for split in splits))
        audited.append(seconds_of(audit))
    answer = json.loads((folder / "answer.json").read_text())
    environment = machine.describe(machine.choose_devices([device])[1])
    return {
        "command": command_line(),
        "size": size,
        "hardware": describe_hardware(environment),
        "versions": environment.versions,
        "plain_s": plain,
        "audit_s": audited,
        "record_bytes": max(path.stat().st_size for path in records.iterdir()),
        "verdict": answer["verdict"],
        "error": answer["error"],
    }


def row_of(cost: dict[str, Any]) -> list[object]:
    times = [cost["plain_s"], cost["audit_s"]]
    cells = [cost["size"], cost["hardware"], len(times[0])]
    cells += [f"{median(each):.1f} ({min(each):.1f}–{max(each):.1f})" for each in times]
    cells += [f"{median(times[1]) / (1.5 * median(times[0]) + 5):.2f}"]
    cells += [f"{cost['record_bytes'] / 1e6:.1f}", cost["verdict"], f"{cost['error']:.0e}"]
    return cells


def draw(out: Path, plots: Path) -> Page:
    stored = out / COSTS_FILE
    costs = list(map(json.loads, stored.read_bytes().splitlines())) if stored.exists() else []
    versions = dict.fromkeys(f"torch {cost['versions']['torch']}" for cost in costs)
    return Page(
        "What an audit costs",
        [_METHOD, Table(_TITLES, list(map(row_of, costs)))],
        "\n".join(dict.fromkeys(cost["command"] for cost in costs)),
        f"The hardware is in the table; {', '.join(versions)}",
        [COSTS_FILE],
    )


def main(
    sizes: Annotated[list[str] | None, typer.Argument(help="1M, 135M or 7B.")] = None,
    device: str = "cpu",
    repeats: Annotated[int, typer.Option(min=1)] = 3,
    out: Annotated[Path, typer.Option(help="Its results are added to.")] = Path("results/audit"),
) -> None:
    """Time an audit against its runs without the probe. Without sizes, only draw the page."""
    write_page(out, draw)  # as it stands, so that a page of the user's is refused at once
    for size in sizes or ():
        with tempfile.TemporaryDirectory() as folder:
            cost = measure(size, device, repeats, Path(folder))
        with (out / COSTS_FILE).open("a", encoding="utf-8") as file:
            print(json.dumps(cost), file=file)
        write_page(out, draw)
    print((out / "README.md").read_text("utf-8"))
