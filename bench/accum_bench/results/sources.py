"""The code and data that a run's results rest on. Results of different sources are never joined."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from accum_bench.errors import InputError
from accum_bench.results import digests
from accum_bench.results.schema import Source

Probes = Mapping[str, Callable[[], str]]  # for each name, what takes its digest anew


class Sources:
    """`probes` are for what every launch loads again, beside accum-bench and the user's files."""

    def __init__(self, found: Iterable[Source] = (), probes: Probes | None = None) -> None:
        self._probes = {**package_probes(["accum_bench", "accum_impls"]), **(probes or {})}
        self._known: dict[str, Source] = {}
        self.add(Source(name=name, sha256=probe()) for name, probe in self._probes.items())
        self.add(found)

    @property
    def all(self) -> list[Source]:
        return list(self._known.values())

    def add(self, read: Iterable[Source]) -> list[Source]:
        """Takes what a launch has read, and returns what is new of it."""
        before = len(self._known)
        for each in read:
            known = self._known.setdefault(each.name, each)
            if known.sha256 != each.sha256 and not known.is_writable:
                raise _changed_meanwhile([each.name])
        return self.all[before:]

    def withdraw_written(self) -> list[Source]:
        """A writable file that has changed is the code's output. Returns records that say so."""
        names = _edited([each for each in self.all if each.is_writable and each.sha256])
        for name in names:
            self._known[name] = self._known[name].model_copy(update={"sha256": ""})
        return [self._known[name] for name in names]

    def require_unchanged(self) -> None:
        probed = [name for name, new in self._probes.items() if new() != self._known[name].sha256]
        if changed := probed + _edited([each for each in self.all if not each.is_writable]):
            raise _changed_meanwhile(changed)


def package_probes(names: Iterable[str]) -> Probes:
    """A version number does not tell whether a checkout was edited."""
    specs = filter(None, map(importlib.util.find_spec, names))
    return {
        f"the code of {spec.name}": partial(digests.of_path, Path(spec.origin).parent)
        for spec in specs
        if spec.origin
    }


def require_resumable(stored: list[Source], now: list[Source], folder: Path) -> None:
    if now and not stored:
        raise InputError(
            f"The run in {folder} was stored without digests of its code and data, so they may "
            f"have changed. Run it again with another --out; accum-bench report {folder} still "
            "draws what it has."
        )
    known = {each.name: each.sha256 for each in stored}
    written = {each.name for each in stored if not each.sha256}
    # A writable one that is new is a file that the code itself made in the first run.
    changed = [e.name for e in now if not e.is_writable and known.get(e.name) != e.sha256]
    if changed := [name for name in changed + _edited(stored) if name not in written]:
        raise InputError(
            f"The results in {folder} no longer hold, since this has changed: {_listing(changed)}. "
            "Undo the change and resume in the same working directory, or start again with "
            "another --out."
        )


def _edited(sources: list[Source]) -> list[str]:
    return [
        each.name
        for each in sources
        if each.path and digests.of_path(Path(each.path).expanduser()) != each.sha256
    ]


def _changed_meanwhile(names: list[str]) -> InputError:
    return InputError(
        f"This changed while the command was running: {_listing(names)}. Nothing measured since "
        "was kept. Start again, or undo the change and finish a stored run with --resume."
    )


def _listing(names: list[str]) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:5]) + (f" and {len(unique) - 5} more" if len(unique) > 5 else "")
