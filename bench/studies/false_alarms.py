"""How often compare flags two runs of the same code, and how often it finds a planted slowdown."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from itertools import permutations, product
from pathlib import Path
from typing import Annotated

import typer

from accum_bench.compare import compare
from accum_bench.compare.changes import Changes
from accum_bench.errors import ExitStatus
from accum_bench.results import store
from accum_bench.results.schema import Timing
from studies.harness import (
    Block,
    Out,
    Page,
    Redraw,
    Table,
    describe_machine,
    run_study,
)

PLANTED = 0.25
LAST_DAY_OF_SHAPING = "2026-12-26"  # later runs had no part in choosing the rule
RUN = (
    "run --device cpu --ranks 1 --batch 8 --micro-batch 2 --micro-batch 4 --strategy naive "
    "--strategy tuned --strategy slowed_strategy.py:planted"
)


def measure(out: Path, runs: int, repeats: int) -> None:
    """Every fourth run is slowed, so that both kinds meet the same moods of the machine."""
    for number in range(runs):
        is_slow = number % 4 == 2
        kept = out / "runs" / f"{number:02}-{'slow' if is_slow else 'same'}"
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(Path(__file__).with_name("slowed_strategy.py"), folder)
            subprocess.run(
                [
                    sys.executable,
                    "-m",
                    "accum_bench",
                    *RUN.split(),
                    f"--repeats={repeats}",
                    "--out=out",
                ],
                cwd=folder,
                env=os.environ | {"SLOWDOWN": str(PLANTED if is_slow else 0)},
                stdout=subprocess.DEVNULL,
                check=True,
            )
            kept.mkdir(parents=True)
            shutil.copy(Path(folder, "out", store.FILE_NAME), kept)


def slowed_throughout(run: Path, folder: Path) -> Path:
    """A copy in which every step took longer, and the yardstick did not."""
    results = store.load(run)
    store.create(copy := folder / run.name, results.header)
    for record in results.records:
        slower = {}
        if isinstance(record, Timing):
            slower["seconds_by_rank"] = [each * (1 + PLANTED) for each in record.seconds_by_rank]
        store.append(copy, record.model_copy(update=slower))
    return copy


def draw(out: Path, plots: Path) -> Page:
    same, slow = (sorted(out.glob(f"runs/*-{kind}")) for kind in ("same", "slow"))
    unchanged = [compare(*pair, 0.1) for pair in permutations(same, 2)]
    slowed = [compare(*pair, 0.1) for pair in product(same, slow)]
    with tempfile.TemporaryDirectory() as folder:
        copies = {run: slowed_throughout(run, Path(folder)) for run in same}
        throughout = [compare(old, copies[new], 0.1) for old, new in permutations(same, 2)]
    named = sum(any("planted" in line for line in each.worse) for each in slowed)
    header = store.load(same[0]).header
    role = "These runs are held out: compare's rule was fixed before they were first scored."
    if header.started[:10] <= LAST_DAY_OF_SHAPING:
        role = (
            "compare's rule was shaped on these runs, so the figures flatter it. The runs in "
            "false-alarms-held-out are a fair measure."
        )
    table = Table(
        ["NEW", "comparisons", "worse (exit 1)", "cannot tell (exit 3)", "passed (exit 0)"],
        [
            _row("identical code", unchanged),
            _row(f"one strategy of three made {PLANTED:.0%} slower", slowed),
            _row(f"every stored step time × {1 + PLANTED}", throughout),
        ],
    )
    blocks: list[Block] = [
        role,
        table,
        "For identical code, exit 1 is a false alarm. In the other rows, exit 0 is a miss. "
        f"The slowed strategy was named in {named} comparisons.",
        f"These are all pairs of {len(same)} unchanged runs, in both orders, and of those with "
        f"{len(slow)} slowed runs. Pairs share runs, so they are not independent. Each run has "
        f"naive, tuned and the slowed strategy at micro-batches of 2 and 4 rows, in "
        f"{header.repeats} launches of 3 steps, and compare has its default threshold. The slowed "
        f"strategy spins for {PLANTED:.0%} of its own time.",
    ]
    command = f"nox -s false_alarms -- --runs {len(same + slow)} --repeats {header.repeats}"
    machine = describe_machine(header.environment)
    return Page("How far compare can be trusted", blocks, command, machine, ["runs"])


def _row(title: str, comparisons: list[Changes]) -> list[object]:
    counts = Counter(each.status for each in comparisons)
    statuses = ExitStatus.CHECK_FAILED, ExitStatus.INCONCLUSIVE, ExitStatus.DONE
    return [title, len(comparisons), *(counts[each] for each in statuses)]


def main(
    out: Out = Path("results/false-alarms"),
    runs: Annotated[int, typer.Option(min=3)] = 16,
    repeats: Annotated[int, typer.Option(min=1, help="Launches in a run.")] = 3,
    redraw: Redraw = False,
) -> None:
    """Measure how often compare flags identical code, and how often it finds a slowdown."""
    run_study(out, partial(measure, out, runs, repeats), draw, redraw)
