"""accum-bench audit."""

import signal
from pathlib import Path
from typing import TYPE_CHECKING

from accum_bench.audit.guard.scratch import scratch_folder
from accum_bench.audit.options import AuditOptions
from accum_bench.audit.runner import Runner, ScriptError
from accum_bench.errors import ExitStatus
from accum_bench.output.json_file import STATUSES, require_writable, write_json
from accum_bench.output.terminal import say

if TYPE_CHECKING:
    from accum_bench.audit.answer import Answer


def audit_script(options: AuditOptions, json_file: Path | None) -> ExitStatus:
    options.require_valid()
    require_writable(json_file)
    signal.signal(signal.SIGHUP, signal.default_int_handler)  # a closed terminal cleans up too
    with scratch_folder() as folder:
        runner = Runner(options, folder, say)
        try:
            answer = _answer(runner)
        except ScriptError as error:
            if error.log:
                say(f"\nThe end of the script's output:\n{error.log}\n")
            say(f"accum-bench: {error}")
            return error.status
        except KeyboardInterrupt:
            return ExitStatus.INTERRUPTED
        finally:
            for warning in (warnings := runner.sandbox.warnings()):
                say(f"Warning: {warning}")
    guard = runner.sandbox.guard
    print(answer.in_words(guard))
    write_json(json_file, answer.as_json(guard) | {"warnings": warnings})
    return STATUSES[answer.verdict.verdict]


def _answer(runner: Runner) -> "Answer":
    """These import torch, which a refusal need not wait for."""
    if runner.options.is_one_run:
        from accum_bench.audit import one_run

        return one_run.audit(runner)
    from accum_bench.audit import answer, procedure

    return answer.of_two_runs(procedure.audit(runner))
