"""accum-bench verify."""

import contextlib
import os
import shlex
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from accum_bench.errors import ExitStatus, InputError, unknown
from accum_bench.output.json_file import STATUSES, require_writable, write_json
from accum_bench.process import machine
from accum_bench.process.calls import CallFailedError

_PARALLEL = ("ddp", "fsdp2")
_EXAMPLES, _EXAMPLES_ON_RANKS = 50, 25


@dataclass(frozen=True)
class VerifyOptions:
    strategy: str
    ranks: int
    parallel: str
    precisions: list[str]
    device: str
    several_terms: bool
    uneven_ranks: bool
    examples: int | None
    seed: int
    replay: str | None
    timeout: float
    json_file: Path | None


def verify_strategy(options: VerifyOptions) -> ExitStatus:
    _require_valid(options)
    with tempfile.TemporaryDirectory(prefix="accum-bench-") as folder:
        # Or hypothesis leaves a folder of its own in the working directory.
        os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", folder)
        try:
            # What a strategy prints must not mix with the answer.
            with contextlib.redirect_stdout(sys.stderr):
                outcome, device = _outcome(options)
        except CallFailedError as error:
            print(f"{error.log}\naccum-bench: {error}".lstrip(), file=sys.stderr)
            return ExitStatus.LAUNCH_FAILED
        except KeyboardInterrupt:
            return ExitStatus.INTERRUPTED
    command = ["accum-bench", "verify", "--strategy", options.strategy]
    if device != "cpu":
        command += ["--device", device]
    if options.parallel != "ddp":
        command += ["--parallel", options.parallel]
    print(outcome.account(lambda code: shlex.join([*command, "--replay", code])))
    if outcome.verdict and options.ranks == 1 and options.replay is None:
        print("This was one process. Add --ranks 2 to check it under DDP.")
    replay = outcome.smallest and outcome.smallest.code
    answer = outcome.verdict.as_json() | {"cases": outcome.cases, "replay": replay}
    write_json(options.json_file, answer)
    return STATUSES[outcome.verdict.verdict]


def _outcome(options: VerifyOptions) -> tuple[Any, str]:
    from accum_bench.verify.runner import load_strategy, runner_for
    from accum_impls.bench_api import Precision, Scope, UnusableError, read_case, replay, search

    precisions: Any = tuple(dict.fromkeys(options.precisions))
    for name in precisions:
        if name not in get_args(Precision):
            raise InputError("--precision: " + unknown("precision", name, get_args(Precision)))
    try:
        case = None if options.replay is None else read_case(options.replay)
        ranks = case.ranks if case else options.ranks
        if ranks == 1 and (options.parallel != "ddp" or options.uneven_ranks):
            raise InputError("--parallel and --uneven-ranks need --ranks 2 or more.")
        (device,), gpus = machine.choose_devices([options.device])
        if device == "cuda" and ranks > len(gpus):
            raise InputError(f"{ranks} ranks need as many GPUs, and this machine has {len(gpus)}.")
        load_strategy(options.strategy)
        with runner_for(options.strategy, ranks, device, options.parallel, options.timeout) as run:
            if case:
                return replay(run, case), device
            scope = Scope(precisions, ranks, options.several_terms, options.uneven_ranks)
            examples = options.examples or (_EXAMPLES if ranks == 1 else _EXAMPLES_ON_RANKS)
            return search(run, scope, examples, options.seed), device
    except UnusableError as error:
        needs_ranks = any(word in str(error) for word in ("process group", "no_sync"))
        hint = " If it needs DDP, add --ranks 2." if needs_ranks and options.ranks == 1 else ""
        raise InputError(f"{error}{hint}") from None


def _require_valid(options: VerifyOptions) -> None:
    if options.parallel not in _PARALLEL:
        raise InputError("--parallel: " + unknown("kind", options.parallel, _PARALLEL))
    for option in ("ranks", "examples", "timeout"):
        if (value := getattr(options, option)) is not None and not 1 <= value <= 10**6:
            raise InputError(f"--{option} has to be from 1 to 1,000,000, not {value:g}.")
    require_writable(options.json_file)
