"""The output folder of a command: a new one, or one whose run is to be finished."""

import errno
import secrets
import shlex
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from accum_bench.errors import ExitStatus, InputError
from accum_bench.output.terminal import ProgressDisplay, print_report, say
from accum_bench.report import own_files
from accum_bench.report.answer import Report
from accum_bench.results import store
from accum_bench.results.schema import Footer, Header, Source
from accum_bench.results.sources import require_resumable

_MAY_DIFFER = {"started", "command", "format", "suite", "workarounds", "sources"}
_STOPS_WRITING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Output:
    folder: Path
    resume: bool = False

    @classmethod
    def chosen(cls, folder: Path | None, resume: bool, prefix: str = "") -> "Output":
        if resume and folder is None:
            raise InputError("--resume needs the folder to finish: --out DIR.")
        name = f"{prefix}{datetime.now():%Y-%m-%d-%H%M%S}-{secrets.token_hex(2)}"
        return cls(folder or Path("results", name), resume)

    @property
    def is_begun(self) -> bool:
        return self.resume and (self.folder / store.FILE_NAME).exists()

    def require_usable(self) -> None:
        if self.is_begun:
            store.first_line(self.folder)
        else:
            store.require_unused(self.folder)

    def begin(self, header: BaseModel, further_files: Iterable[str] = ()) -> None:
        """`further_files` are patterns of what its report has beside the pages and the table."""
        if not self.is_begun:
            store.create(self.folder, header)
            return
        first = store.first_line(self.folder)
        asked = header.model_dump(mode="json")
        if first["kind"] != asked["kind"]:
            raise InputError(f"{self.folder} holds the results of accum-bench {first['kind']}.")
        stored = type(header).model_validate(first).model_dump(mode="json")
        for each in (asked, stored):
            each["environment"].pop("memory_gib")  # it varies from one boot to the next
        for name in asked:
            if name not in _MAY_DIFFER and asked[name] != stored[name]:
                raise InputError(
                    f"This run and the one in {self.folder} differ in their {name}, so their "
                    f"results cannot be joined. That one was: {stored['command']}"
                )
        before, now = ([Source(**each) for each in side["sources"]] for side in (stored, asked))
        if isinstance(header, Header):
            before += store.load(self.folder).of(Source)
        require_resumable(before, now, self.folder)
        own_files.require_real_folder(self.folder / store.LOGS)
        own_files.require_replaceable(
            self.folder, [*own_files.PAGES, "summary.csv", *further_files]
        )
        store.reopen(self.folder)

    def fill(self, work: Callable[[], None], display: ProgressDisplay) -> ExitStatus | None:
        """Runs the work. If it is cut short, says how to go on and returns the exit status."""
        try:
            with display:
                work()
        except KeyboardInterrupt:
            say(self.stopped("Interrupted."))
            return ExitStatus.INTERRUPTED
        except OSError as error:
            if error.errno not in _STOPS_WRITING:
                raise
            say(self.stopped(f"accum-bench: {error.strerror}: {error.filename or 'a file'}."))
            return ExitStatus.LAUNCH_FAILED
        return None

    def finish(self, started: float, write_report: Callable[[Path], Report]) -> ExitStatus:
        """Marks the results as whole, and draws and prints their report."""
        store.append(self.folder, Footer(seconds=round(time.monotonic() - started, 1)))
        report = write_report(self.folder)
        print_report(report, self.folder)
        status, reason = report.outcome
        if reason:
            say(f"accum-bench: {reason}")
        return status

    def stopped(self, why: str) -> str:
        kind = store.first_line(self.folder)["kind"]
        again = shlex.join(["accum-bench", kind, "--resume", "--out", str(self.folder)])
        return f"{why} What was finished is stored. To finish the rest, run: {again}"


def stamp() -> dict[str, Any]:
    return {
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "command": shlex.join(["accum-bench", *sys.argv[1:]]),
    }


def with_stored_options(arguments: list[str]) -> list[str]:
    """`COMMAND --resume --out DIR` alone stands for the options that began that run."""
    rest = [
        each.removeprefix("--out=") for each in arguments[1:] if each not in ("--resume", "--out")
    ]
    if len(rest) != 1 or (Path(rest[0]).is_file() and "--out" not in arguments):
        return arguments
    header = store.first_line(Path(rest[0]))
    if header["kind"] != arguments[0]:
        raise InputError(f"{rest[0]} holds the results of accum-bench {header['kind']}.")
    say(f"Resuming: {header.get('command')}")
    return [*shlex.split(header.get("command", ""))[1:], "--resume", "--out", rest[0]]
