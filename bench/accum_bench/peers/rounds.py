"""The order of the trials: the entrants take turns, round after round."""

import random
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from accum_bench.output.terminal import Display
from accum_bench.peers import trials
from accum_bench.peers.entrants import ENTRANTS
from accum_bench.process.failures import ChildFailure
from accum_bench.process.isolation import Isolation
from accum_bench.results import store
from accum_bench.results.schema import EpochCheck, EpochTiming, Failure, Stage
from accum_bench.results.sources import Sources
from accum_bench.workloads.recipe import TextRecipe


class Rounds:
    def __init__(
        self,
        results: store.Results,
        recipe: TextRecipe,
        out: Path,
        folder: Path,
        timeout: float,
        display: Display,
        sources: Sources,
    ) -> None:
        header, self._stored = results.header, results
        self._header, self._out, self._display, self._sources = header, out, display, sources
        self._trials = [
            trials.Trial(recipe, header.steps, index, each, folder)
            for index, each in enumerate(header.configurations)
        ]
        drivers = dict.fromkeys(ENTRANTS[each.strategy].driver for each in header.configurations)
        modules = [trials.__name__, *drivers, "transformers.models.auto.modeling_auto"]
        self._isolation = Isolation(header.configurations[0].device, modules, timeout)
        self._done, self._total = 0, 1 + len(self._trials) * (1 + header.repeats)

    def run(self) -> None:
        with closing(self._isolation):
            self._run()

    def _run(self) -> None:
        if not self._attempt("oracle", "float64 oracle", trials.compute_oracle, self._trials[0]):
            return
        shuffler, running = random.Random(0), self._trials
        for repeat in range(self._header.repeats):
            title = f"round {repeat + 1}/{self._header.repeats}"
            timings = [
                self._attempt("timing", title, trials.time_epoch, each, repeat)
                for each in shuffler.sample(running, len(running))
            ]
            running = self._survivors(list(filter(None, timings)), narrows=repeat == 0)
            self._total = self._done + len(running) * (self._header.repeats - repeat)
        for each in running:
            self._attempt("rounding", "checking", trials.check, each)

    def _survivors(self, timings: list[EpochTiming], narrows: bool) -> list[trials.Trial]:
        """The first round finds each entrant's best size. Only that and the limit go on."""
        fastest_first = [
            self._trials[each.configuration] for each in sorted(timings, key=lambda t: t.seconds)
        ]
        best = {each.configuration.strategy: each for each in reversed(fastest_first)}
        return [
            each
            for each in sorted(fastest_first, key=lambda each: each.index)
            if not narrows
            or each is best[each.configuration.strategy]
            or each.configuration.micro_batch == self._header.configurations[0].micro_batch
        ]

    def _attempt(
        self,
        stage: Stage,
        title: str,
        function: Callable[..., Any],
        trial: trials.Trial,
        *args: int,
    ) -> Any:
        """The trial's record, or None if it failed."""
        kind: Any = {"timing": EpochTiming, "rounding": EpochCheck}.get(stage)
        for record in self._stored.of(kind) if kind else ():
            if record.configuration == trial.index and getattr(record, "repeat", 0) == sum(args):
                self._done += 1
                return record  # from before --resume
        own = trial.configuration
        entrant = f"{own.strategy}, micro-batch {own.micro_batch}"
        label = title if stage == "oracle" else f"{title}: {entrant}"
        self._display.show(self._done, self._total, label)
        found = self._isolation.run(function, trial, *args)
        self._sources.require_unchanged()
        self._done += 1
        if not isinstance(found, ChildFailure):
            store.append(self._out, found)
            return found
        status, message, log = found
        failure = Failure(configuration=trial.index, stage=stage, status=status, message=message)
        store.append(self._out, failure)
        path = store.keep_log(self._out, status, log)
        self._display.say(f"{status}: {label}: {message} (see {path})")
        return None
