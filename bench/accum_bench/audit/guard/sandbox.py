"""Which guard an audit's runs are under, and what happens to their files before and after."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from accum_bench.audit.guard import denials, landlock, launch, scratch
from accum_bench.audit.guard.caches import caches
from accum_bench.audit.guard.kinds import GUARDS, LANDLOCK, OVERLAY, PROBE, UNGUARDED_COMMAND, Guard
from accum_bench.audit.guard.snapshot import Snapshot
from accum_bench.audit.probe.files.programs import loads_the_probe
from accum_bench.audit.probe.settings import DOWNLOADS, LAYERS, MARKS, TEMPORARY, Settings
from accum_bench.errors import InputError


@dataclass
class Sandbox:
    guards: list[Guard] = field(default_factory=lambda: list(GUARDS))  # those left to try
    denial: str | None = None  # the complaint about a write that Landlock denied in the last run
    _marks: set[str] = field(default_factory=set)
    _snapshot: Snapshot | None = None
    _unkept: dict[Path, str] = field(default_factory=dict)

    @property
    def guard(self) -> Guard:
        return self.guards[0]

    def command_for(self, command: list[str], run: Settings) -> list[str]:
        if self.guard is PROBE:
            if not loads_the_probe(command):
                raise InputError(UNGUARDED_COMMAND.format(program=command[0]))
            ignored = [os.path.dirname(run.folder)]
            self._snapshot = self._snapshot or Snapshot.take(run.work, ignored)
        return [*launch.launcher(), *command]

    def finish(self, command: list[str], run: Settings) -> None:
        self.denial = denials.first_denial(Path(run.folder)) if self.guard is LANDLOCK else None
        self._marks.update(os.listdir(Path(run.folder, MARKS)))
        for name in (LAYERS, TEMPORARY):  # first, as the caches may need the room
            scratch.remove(Path(run.folder, name))
        for cache in caches(command):
            try:
                for added in cache.adopt(Path(run.folder, DOWNLOADS)):
                    if self._snapshot:
                        self._snapshot.ignored.append(str(added))
            except OSError as error:
                self._unkept[cache.path] = error.strerror or str(error)
        scratch.remove(Path(run.folder, DOWNLOADS))

    def step_down(self, marks: set[str], log: str, *, has_crashed: bool) -> str | None:
        """Why the run is to be made again under the next guard, if it is."""
        if self.guard is PROBE:
            return None
        if "guarded" not in marks:
            reason = f"The {self.guard.name} guard is not available here ({log or 'it hung'})."
            if len(self.guards) == 1:
                raise InputError(reason)
        elif (
            has_crashed
            and self.guards[:2] == [OVERLAY, LANDLOCK]
            and OVERLAY.may_have_caused(log)
            and landlock.is_available()
        ):
            reason = "The overlay may have caused a crash, so the run is made again with Landlock."
            del self.guards[2:]  # a crash is no reason to do without the kernel
        else:
            return None
        self.guards.pop(0)
        return reason

    def warnings(self) -> list[str]:
        found = self._snapshot.warnings() if self._snapshot else []
        found += denials.warnings(self._marks)
        return found + [
            f"A download could not be added to {path} ({reason}), so it may be made again."
            for path, reason in self._unkept.items()
        ]
