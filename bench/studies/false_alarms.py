"""How often compare flags two runs of the same code, and how often it finds a planted slowdown."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import permutations, product
from pathlib import Path

from accum_bench.compare import compare
from accum_bench.compare.changes import Changes
from accum_bench.errors import ExitStatus, InputError, refusing
from accum_bench.report import own_files
from accum_bench.report.phrases import describe_hardware
from accum_bench.results import store
from accum_bench.results.schema import Timing
from accum_impls import token_normalized

PLANTED = 0.25
LAST_DAY_OF_SHAPING = "2026-12-26"  # later runs had no part in choosing the rule
RUN = (
    "run --device cpu --ranks 1 --batch 8 --micro-batch 2 --micro-batch 4 --strategy naive "
    "--strategy tuned --strategy false_alarms.py:planted"
)


def planted(model, micro_batches, objective):
    start = time.perf_counter()
    token_normalized(model, micro_batches, objective)
    end = start + (time.perf_counter() - start) * (1 + float(os.environ["SLOWDOWN"]))
    while time.perf_counter() < end:
        pass


def measure(out: Path, runs: int, repeats: int) -> None:
    """Every fourth run is slowed, so that both kinds meet the same moods of the machine."""
    for number in range(runs):
        is_slow = number % 4 == 2
        kept = out / "runs" / f"{number:02}-{'slow' if is_slow else 'same'}"
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(__file__, folder)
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
                env=os.environ | {"SLOWDOWN": str(PLANTED * is_slow)},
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


def page(out: Path) -> str:
    same, slow = (sorted(out.glob(f"runs/*-{kind}")) for kind in ("same", "slow"))
    unchanged = [compare(*pair, 0.1) for pair in permutations(same, 2)]
    slowed = [compare(*pair, 0.1) for pair in product(same, slow)]
    with tempfile.TemporaryDirectory() as folder:
        copies = {run: slowed_throughout(run, Path(folder)) for run in same}
        throughout = [compare(old, copies[new], 0.1) for old, new in permutations(same, 2)]
    named = sum(any("planted" in line for line in each.worse) for each in slowed)
    header = store.load(same[0]).header
    environment, repeats = header.environment, header.repeats
    command = f"nox -s false_alarms -- --runs {len(same + slow)} --repeats {repeats}"
    role = "These runs are held out: `compare`'s rule was fixed before they were first scored."
    if header.started[:10] <= LAST_DAY_OF_SHAPING:
        role = (
            "`compare`'s rule was shaped on these runs, so the figures flatter it. See the "
            "[held-out runs](../false-alarms-held-out/README.md) for a fair measure."
        )
    return (
        f"# How far `compare` can be trusted\n\n{role}\n\n"
        "| NEW | comparisons | worse (exit 1) | cannot tell (exit 3) | passed (exit 0) |\n"
        "|---|---|---|---|---|\n"
        + table_row("identical code", unchanged)
        + table_row(f"one strategy of three made {PLANTED:.0%} slower", slowed)
        + table_row(f"every stored step time × {1 + PLANTED}", throughout)
        + "\nFor identical code, exit 1 is a false alarm. In the other rows, exit 0 is a miss. "
        f"The slowed strategy was named in {named} comparisons.\n\n"
        f"These are all pairs of {len(same)} unchanged runs, in both orders, and of those with "
        f"{len(slow)} slowed runs. Pairs share runs, so they are not independent. Each run is "
        f"`accum-bench {RUN}`, with {repeats} launches of 3 steps, and `compare` has its "
        f"default threshold. The slowed strategy spins for {PLANTED:.0%} of its own time.\n\n"
        f"```sh\n{command}\n```\n\n{describe_hardware(environment)}; torch "
        f"{environment.versions['torch']}. The raw results are in [runs](runs).\n"
    )


def table_row(title: str, comparisons: list[Changes]) -> str:
    counts = Counter(each.status for each in comparisons)
    statuses = ExitStatus.CHECK_FAILED, ExitStatus.INCONCLUSIVE, ExitStatus.DONE
    return f"| {title} | {len(comparisons)} | {' | '.join(str(counts[e]) for e in statuses)} |\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/false-alarms"))
    parser.add_argument("--runs", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3, help="launches in a run")
    parser.add_argument("--redraw", action="store_true", help="use the runs that --out holds")
    options = parser.parse_args()
    if not options.redraw:
        store.require_unused(options.out)
        measure(options.out, options.runs, options.repeats)
    elif not any(options.out.glob("runs/*-same")):
        raise InputError(f"{options.out} holds no runs to draw.")
    text = page(options.out)
    own_files.write(options.out, {"README.md": text.encode()})
    print(text)


if __name__ == "__main__":
    with refusing("false_alarms"):
        main()
