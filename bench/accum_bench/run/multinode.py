"""Launches on several nodes. The first leads the sweep, and the others start what it starts."""

import re
import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path

from accum_bench.errors import ExitStatus, InputError
from accum_bench.process.failures import ChildFailure
from accum_bench.process.nodes import Nodes
from accum_bench.process.torchrun import Placement
from accum_bench.results.schema import Header
from accum_bench.run.job import Job, Progress, Task, recipe_for
from accum_bench.run.launch import launch
from accum_bench.workloads.recipe import RANDOM_PARTS, Recipe

_AGREED = {"workloads", "configurations", "steps", "training"}
_ORDERED = {"device", "ranks", "parallel", "nodes", "steps", "tasks", "timeout"}
# What a rank says when the cause lies on another node.
_CONSEQUENCE = re.compile(r"without a message|by peer|Connection (closed|reset)|SIGABRT|NCCL", re.I)


class MultiNode:
    def __init__(self, nodes: Nodes, header: Header) -> None:
        self._nodes, self._header, self._launches = nodes, header, count()

    def require_agreement(self) -> None:
        own = self._header.model_dump(mode="json", include=_AGREED)
        own |= {
            each.name: each.sha256
            for each in self._header.sources
            if not (each.name.startswith(RANDOM_PARTS) or each.is_writable)
        }
        if self._nodes.is_first:
            others = self._nodes.receive()
            differing = [
                key for key in own for other in others if other.get(key, own[key]) != own[key]
            ]
            self._nodes.send(differing)
        else:
            self._nodes.send(own)
            (differing,) = self._nodes.receive()
        if differing:
            what = f"their {differing[0]}" if differing[0] in _AGREED else differing[0]
            raise InputError(
                f"The nodes differ in {what}. Give each the same options, files and version of "
                "Python, and seed what a workload of your own draws."
            )

    def lead(self, job: Job, on_progress: Callable[[Progress], None]) -> ChildFailure | None:
        if job.nodes == 1:
            return launch(job, on_progress)
        self._nodes.send(job.model_dump(mode="json", include=_ORDERED))
        own = launch(job, on_progress, self._placement())
        self._nodes.send("stop")
        others = [ChildFailure(*each) for each in self._nodes.receive()]
        if own is None:
            return None
        causes = [each for each in (own, *others) if not _CONSEQUENCE.search(each.message)]
        log = "\n\n".join([own.log, *(f"On another node:\n{each.log}" for each in others)])
        return (causes or [own])[0]._replace(log=log)

    def follow(self, recipes: dict[str, Recipe]) -> ExitStatus:
        """Until the first node sends its exit status. Code and data are this node's own."""
        with tempfile.TemporaryDirectory(prefix="accum-bench-") as folder:
            while not isinstance(order := self._nodes.receive()[0], int):
                configurations = self._header.configurations
                first = Task(**order["tasks"][0])
                workload = configurations[first.configuration].workload
                oracles = Path(
                    folder, f"{list(recipes).index(workload)}-{order['device'] == 'cuda'}"
                )
                oracles.mkdir(exist_ok=True)
                job = Job(
                    **{name: order[name] for name in _ORDERED},
                    recipe=recipe_for(recipes, workload, first),
                    configurations=configurations,
                    training=self._header.training,
                    oracle_folder=oracles,
                    is_first_node=False,
                )
                self._nodes.send(launch(job, lambda _: None, self._placement()))
                self._nodes.receive()  # the word to stop
        return ExitStatus(order)

    def finish(self, status: ExitStatus) -> None:
        self._nodes.send(int(status))

    def _placement(self) -> Placement:
        nodes = self._nodes
        options = nodes.rendezvous.for_torchrun(next(self._launches), nodes.is_first, nodes.address)
        return Placement(options, nodes.interfaces, nodes.has_news)
