"""The calibration's report, drawn from its stored files alone."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from studies.calibration.catalogue import CORRECT_THROUGH_CHECK, OFF_BY_A_THOUSANDTH
from studies.calibration.records import SUMMARY_FILE, TRIALS_FILE, Calibration
from studies.harness import (
    Block,
    Heading,
    Page,
    Table,
    describe_machine,
)

_PRECISIONS = ["fp64", "fp32", "bf16", "fp16"]
_FLAGS = {
    "accum-bench": "ours_flags",
    "assert_close": "assert_close_flags",
    "norm within 10%": "norm_flags",
}

_INTRODUCTION = """\
The usual checks are torch.testing.assert_close with its defaults, and the gradient's norm within
10%. Both compare with the full batch in the same precision, on the same cases, windows and ranks.
We wrote the specimens as well as the diagnosis, so a fault of another form may be named less often.
Everything ran on a CPU."""
_CASES = """\
Each correct case is drawn by hypothesis, as accum-bench verify draws them, and given to one of
{strategies} correct strategies. bf16 and fp16 are autocast."""
_THROUGH_CHECK = """\
{cases:,} of these cases went through check, with a KL term against a frozen copy, a head of
zeros, a parameter outside the model or equal counts. So did the specimens named "A with B"."""
_FAULTS = """\
Each specimen ran on single cases from the same draw, chosen by their shape so that its fault is
present. The last column is the whole default command, which also runs the fixed cases. A fault in
the model or the loss has no command, and a hang has only the command."""


class Target(NamedTuple):
    name: str
    measured: str
    is_met: bool


def targets_of(folder: Path) -> list[Target]:
    return _targets(*_load(folder))


def _load(folder: Path) -> tuple[Calibration, pd.DataFrame, pd.DataFrame]:
    """The summary, the trials of correct specimens, and those of faulty ones."""
    stored = Calibration.model_validate_json((folder / SUMMARY_FILE).read_bytes())
    trials = pd.read_csv(folder / TRIALS_FILE, keep_default_na=False)
    trials["ours_flags"] = trials.verdict == "fail"
    trials["named"] = trials.cause == trials.true_cause
    return stored, trials[trials.true_cause == ""], trials[trials.true_cause != ""]


def draw(folder: Path, plots: Path) -> Page:
    stored, correct, faulty = _load(folder)
    targets = _targets(stored, correct, faulty)
    blocks: list[Block] = [
        Table(
            ["target", "measured", "met"],
            [[*t[:2], "yes" if t.is_met else "NO"] for t in targets],
        ),
        _INTRODUCTION,
        Heading("False alarms on correct code"),
        *_cases(correct),
        _false_alarms(correct),
        Heading("Faults caught"),
        Table(["precision", "cases", *_FLAGS], _by_precision(faulty)),
        _FAULTS,
        _by_specimen(stored, faulty),
        *_misses(pd.concat([correct, faulty])),
        Heading("Time and memory"),
        *_costs(stored),
    ]
    machine = f"{describe_machine(stored.environment)}; started {stored.started}"
    files = [TRIALS_FILE, SUMMARY_FILE]
    return Page("How good the verifier is", blocks, stored.command, machine, files)


def _targets(stored: Calibration, correct: pd.DataFrame, faulty: pd.DataFrame) -> list[Target]:
    commands = [each for each in stored.commands if each.true_cause]
    caught = dict(faulty.groupby("specimen").ours_flags.all())
    for each in commands:
        caught[each.specimen] = caught.get(each.specimen, True) and each.verdict == "fail"
    slight = faulty[faulty.specimen.isin([each.name for each in OFF_BY_A_THOUSANDTH])].ours_flags
    undecided = correct.verdict == "inconclusive"
    targets = [
        Target(
            "no false alarm in 10,000 correct cases",
            _out_of(correct.ours_flags),
            len(correct) >= 10_000 and not correct.ours_flags.any(),
        ),
        Target("at most 1% of them inconclusive", _out_of(undecided), undecided.mean() <= 0.01),
        Target(
            "every specimen caught, in all its cases",
            _out_of(pd.Series(caught)),
            all(caught.values()),
        ),
        Target(
            "at least 95% of single cases named rightly",
            _out_of(faulty.named),
            faulty.named.mean() >= 0.95,
        ),
        Target(
            "a weighting error of 0.1% caught", _out_of(slight), len(slight) > 0 and slight.all()
        ),
    ]
    if commands:
        named = pd.Series([each.cause == each.true_cause for each in commands])
        slowest = max(each.seconds for each in stored.commands if each.ranks == 1)
        targets += [
            Target(
                "at least 95% named rightly by the command", _out_of(named), named.mean() >= 0.95
            ),
            Target("a default verify in at most 30 s", f"{slowest:.0f} s at most", slowest <= 30),
        ]
    return targets


def _cases(correct: pd.DataFrame) -> list[str]:
    is_checked = correct.specimen.isin([each.name for each in CORRECT_THROUGH_CHECK])
    blocks = [_CASES.format(strategies=correct[~is_checked].specimen.nunique())]
    return [*blocks, _THROUGH_CHECK.format(cases=is_checked.sum())] if is_checked.any() else blocks


def _false_alarms(correct: pd.DataFrame) -> Table:
    groups = [
        (name, correct[(correct.precision == name) & (correct.ranks == 1)]) for name in _PRECISIONS
    ]
    groups += [
        (f"2 ranks, {name}, all four", correct[correct.parallel == name])
        for name in ("ddp", "fsdp2")
    ]
    rows = [
        [name, f"{len(own):,}", *_rates(own), _rate(own.verdict == "inconclusive")]
        for name, own in groups
    ]
    return Table(["precision", "cases", *_FLAGS, "accum-bench inconclusive"], rows)


def _by_precision(faulty: pd.DataFrame) -> list[list[str]]:
    groups = [(name, faulty[faulty.precision == name]) for name in _PRECISIONS]
    return [[name, f"{len(own):,}", *_rates(own)] for name, own in [*groups, ("all", faulty)]]


def _by_specimen(stored: Calibration, faulty: pd.DataFrame) -> Table:
    commands = {each.specimen: each for each in stored.commands if each.true_cause}
    causes = dict(zip(faulty.specimen, faulty.true_cause, strict=True))
    causes |= {name: str(each.true_cause) for name, each in commands.items()}
    rows = []
    for name, cause in sorted(causes.items(), key=lambda item: item[::-1]):
        own, command = faulty[faulty.specimen == name], commands.get(name)
        said = f"{command.cause or command.verdict}, {command.seconds:.0f} s" if command else ""
        rows.append([cause, name, str(len(own) or ""), *_rates(own), _rate(own.named), said])
    return Table(["true cause", "specimen", "cases", *_FLAGS, "named rightly", "the command"], rows)


def _misses(trials: pd.DataFrame) -> list[Block]:
    missed = trials[~trials.named].groupby(["specimen", "verdict", "cause"]).size()
    rows = [[*key, str(count)] for key, count in missed.items()]
    intro = f"Each has its case in the replay column of {TRIALS_FILE}."
    table = Table(["specimen", "verdict", "cause", "cases"], rows)
    return [Heading("Other answers than the true one"), intro, table] if rows else []


def _costs(stored: Calibration) -> list[Block]:
    commands = [
        [str(each.ranks), each.parallel, each.verdict, f"{each.seconds:.0f}"]
        for each in stored.commands
        if not each.true_cause
    ]
    footprints = [
        [
            each.strategy,
            f"{each.parameters / 1e6:.0f}M",
            str(each.k),
            each.verdict,
            f"{each.growth_mib:,.0f}",
            f"{each.growth_mib * 2**20 / (8 * each.parameters):.1f}",
            f"{each.seconds:.0f}",
        ]
        for each in stored.footprints
    ]
    titles = [
        "strategy",
        "parameters",
        "k",
        "verdict",
        "peak growth, MiB",
        "in float64 gradients",
        "seconds",
    ]
    return [
        "accum-bench verify --strategy token_normalized, from start to exit:",
        Table(["ranks", "parallel", "verdict", "seconds"], commands),
        "check on the built-in transformer, with one row of 24 tokens a micro-batch. The growth "
        "of the resident set includes the float64 copy of the model and all activations.",
        Table(titles, footprints),
    ]


def _rates(trials: pd.DataFrame) -> list[str]:
    return [_rate(trials[column]) for column in _FLAGS.values()]


def _rate(flags: pd.Series) -> str:
    if flags.empty:
        return ""
    share = flags.mean()
    # Never rounded to all or none.
    return f"{share:.0%}" if share in (0, 1) or 0.01 <= share <= 0.99 else f"{share:.2%}"


def _out_of(flags: pd.Series) -> str:
    return f"{flags.sum():,} of {len(flags):,} ({_rate(flags)})"
