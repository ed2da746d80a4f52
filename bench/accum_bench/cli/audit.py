"""accum-bench audit."""

import signal
import sys
import tempfile
from pathlib import Path

from accum_bench.audit import environment, files
from accum_bench.audit.request import Request
from accum_bench.audit.running import Runner, ScriptError
from accum_bench.cli.answer import STATUSES, require_writable, write_json
from accum_bench.errors import ExitStatus


def audit_script(request: Request, json_file: Path | None) -> ExitStatus:
    request.require_valid()
    require_writable(json_file)
    signal.signal(signal.SIGHUP, signal.default_int_handler)  # a closed terminal cleans up too
    with tempfile.TemporaryDirectory(prefix="accum-bench-") as name:
        runner = Runner(request, Path(name).resolve(), _say)
        ignored = [str(runner.folder), *environment.download_caches()]
        snapshot = files.Snapshot.take(files.roots_of(request.command), ignored)
        try:
            from accum_bench.audit import account, auditing

            conclusion = auditing.audit(runner)
        except ScriptError as error:
            if error.log:
                _say(f"\nThe end of the script's output:\n{error.log}\n")
            _say(f"accum-bench: {error}")
            return error.status
        except KeyboardInterrupt:
            return ExitStatus.INTERRUPTED
        finally:
            for warning in (warnings := snapshot.warnings()):
                _say(f"Warning: {warning}")
    print(account.in_words(conclusion))
    if runner.guarded:
        kept = files.listing(sorted(runner.guarded))
        print(f"\nKept as they were, though the script wrote to them: {kept}")
    write_json(json_file, account.as_json(conclusion) | {"warnings": warnings})
    return STATUSES[conclusion.verdict.verdict]


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
