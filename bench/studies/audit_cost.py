"""Times an audit against its two runs without the probe, and weighs a step's record."""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from accum_bench.audit.options import AuditOptions
from accum_bench.audit.runner import Runner
from accum_bench.errors import InputError, refusing
from accum_bench.process import machine
from accum_bench.report import own_files
from accum_bench.report.phrases import describe_hardware

PAGE = """# What an audit costs

[A Llama with random weights](../../bench/audit_cost/train.py) takes three steps of 16 rows, whole
and as 4 × 4. "Plain" is those two runs without the probe, and the limit is 1.5 × plain + 5 s. Plain
runs and audits take turns. Times are medians, with their range.

| parameters | hardware | repeats | plain, s | audit, s | audit ÷ limit | a step's record, MB | verdict | error |
|---|---|--:|--:|--:|--:|--:|---|--:|
{rows}

```sh
{commands}
```

The raw times are in [costs.jsonl](costs.jsonl).
"""  # noqa: E501


def seconds_of(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - started


def measure(size: str, device: str, repeats: int, folder: Path) -> dict[str, Any]:
    script = str(Path(__file__).with_name("train.py"))
    request = AuditOptions(
        [sys.executable, script, size, device, "{micro_batch}", "{accum_steps}"], 16, 4
    )
    audit = [sys.executable, "-m", "accum_bench", "audit", "--batch=16", "--micro-batch=4"]
    audit += ["--json", str(folder / "answer.json"), "--", *request.command]
    records = Runner(request, folder, print).run(request.accumulated).records  # and a warm-up
    plain, audited = [], []
    for _ in range(repeats):
        splits = (request.reference, request.accumulated)
        plain.append(sum(seconds_of(request.command_for(split)) for split in splits))
        audited.append(seconds_of(audit))
    answer = json.loads((folder / "answer.json").read_text())
    environment = machine.describe(machine.choose_devices([device])[1])
    return {
        "command": shlex.join(["nox", "-s", "audit_cost", "--", *sys.argv[1:]]),
        "size": size,
        "hardware": describe_hardware(environment),
        "versions": environment.versions,
        "plain_s": plain,
        "audit_s": audited,
        "record_bytes": max(path.stat().st_size for path in records.iterdir()),
        "verdict": answer["verdict"],
        "error": answer["error"],
    }


def row_of(cost: dict[str, Any]) -> str:
    times = [cost["plain_s"], cost["audit_s"]]
    cells = [cost["size"], cost["hardware"], len(times[0])]
    cells += [f"{median(each):.1f} ({min(each):.1f}–{max(each):.1f})" for each in times]
    cells += [f"{median(times[1]) / (1.5 * median(times[0]) + 5):.2f}"]
    cells += [f"{cost['record_bytes'] / 1e6:.1f}", cost["verdict"], f"{cost['error']:.0e}"]
    return "| " + " | ".join(map(str, cells)) + " |"


def page_of(costs: list[dict[str, Any]]) -> str:
    commands = "\n".join(dict.fromkeys(cost["command"] for cost in costs))
    return PAGE.format(rows="\n".join(map(row_of, costs)), commands=commands)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", help="1M, 135M or 7B; none only redraws the page")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("results/audit"), help="is added to")
    options = parser.parse_args()
    stored = options.out / "costs.jsonl"
    try:
        costs = list(map(json.loads, stored.read_bytes().splitlines())) if stored.exists() else []
        page = page_of(costs)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{stored} is not a list of audits' costs. Choose another --out."
        ) from error
    # As it stands, so that a page of the user's is refused at once.
    own_files.write(options.out, {"README.md": page.encode()})
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as folder:
            costs.append(measure(size, options.device, options.repeats, Path(folder)))
        with stored.open("a", encoding="utf-8") as file:
            print(json.dumps(costs[-1]), file=file)
        own_files.write(options.out, {"README.md": page_of(costs).encode()})
    print(page_of(costs))


if __name__ == "__main__":
    with refusing("audit_cost"):
        main()
