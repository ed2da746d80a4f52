"""What one backward pass does: the weights that its terms get, and what arrives at each leaf."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._torch import Node
from . import terms
from .gradients import local_sample, on_the_cpu, sample
from .graph import Graph
from .joins import records_of
from .records import PassRecord, TermRecord


@dataclass
class Pass:
    """Its samples are kept by the id of the optimizer's parameter, until that optimizer steps."""

    record: PassRecord
    step: int  # of any optimizer, that came before it
    frozen: set[int]
    arrived: dict[int, Any] = field(default_factory=dict)
    found: set[int] = field(default_factory=set)  # the parameters that held a gradient before it
    keys: set[int] = field(default_factory=set)
    dtypes: set[torch.dtype] = field(default_factory=set)
    obstacle: str | None = None


class Arrivals:
    """Hooks on the leaves' nodes, for one pass only, since `fused` takes any as a user's."""

    def __init__(
        self,
        into: Pass,
        twins: dict[int, Tensor],
        count: int,
        unsampled: set[int],
        hooks: ExitStack,
    ) -> None:
        self._pass, self._twins, self._count, self._hooks = into, twins, count, hooks
        self._before: dict[Node, Tensor | None] = {}
        self._may_be_added_to: dict[Node, bool] = {}
        self._unhooked: dict[int, Tensor] = {}
        self._unsampled, self._asides = unsampled, 0
        self.owners: dict[int, Tensor] = {}

    def follow(self, graph: Graph) -> None:
        for node in graph.leaves:
            if node not in self._before:
                leaf = node.variable
                owner = self._twins.get(id(leaf), leaf)
                if id(owner) in self._unsampled:
                    self._pass.arrived[id(owner)] = None
                    continue
                self.owners[id(owner)] = owner
                self._may_be_added_to[node] = is_plain = (
                    id(leaf) not in self._twins and node in graph.fused
                )
                self._before[node] = local_sample(leaf.grad, self._count) if is_plain else None
                self._hooks.enter_context(node.register_prehook(partial(self._arrive, node)))
                if _torch.gradient_hooks(leaf, after_accumulation=False):
                    self._hooks.enter_context(_first_hook(leaf, partial(self._keep, id(leaf))))

    def held(self) -> dict[int, Tensor | None]:
        return {key: local_sample(each.grad, self._count) for key, each in self.owners.items()}

    def aside(self, found: list[TermRecord], gradients: dict[int, Tensor | None]) -> Pass:
        self._asides += 1
        record = self._pass.record.copy()
        record["terms"], record["aside"] = found, self._asides
        samples = {key: sample(e, self._count) for key, e in gradients.items() if e is not None}
        arrived = dict(zip(samples, on_the_cpu(list(samples.values())), strict=True))
        return replace(self._pass, record=record, arrived=arrived, keys=set(arrived))

    def finish(self) -> None:
        arrived = self._pass.arrived
        arrived.update(zip(list(arrived), on_the_cpu(list(arrived.values())), strict=True))
        self._pass.keys = set(arrived)

    def _keep(self, key: int, gradient: Tensor | None) -> None:
        if type(gradient) is Tensor:
            self._unhooked[key] = sample(gradient, self._count)

    def _arrive(self, node: Node, gradients: tuple[Tensor | None, ...]) -> None:
        leaf, gradient = node.variable, gradients[0]
        if hasattr(gradient, "placements"):
            self._pass.obstacle = "The ranks share the work on each row, as in tensor parallelism."
            return
        found = self._unhooked.pop(id(leaf), None)
        if found is not None and gradient is not None:
            self._pass.record["is_clamped"] |= _is_clamped(found, sample(gradient, self._count))
        elif gradient is not None:
            found = sample(gradient, self._count)
        if self._may_be_added_to[node] and leaf.grad is not None:  # as a fused layer does itself
            before, now = self._before[node], sample(leaf.grad, self._count)
            added = now if before is None else now - before
            found = added if found is None else found + added
        if found is not None:
            key = id(self._twins.get(id(leaf), leaf))
            self._pass.arrived[key] = self._pass.arrived.get(key, 0) + found
            self._pass.dtypes.add(found.dtype)


def _is_clamped(before: Tensor, after: Tensor) -> bool:
    """A hook that zeroes a gradient freezes it, and one element alone may have been scaled."""
    limit = after.abs().max()
    is_cut = (before.abs() > limit).sum() > 1
    return bool(is_cut & (limit > 0)) and torch.equal(before.clamp(-limit, limit), after)


@contextmanager
def _first_hook(leaf: Tensor, hook: Any) -> Iterator[None]:
    """It runs before the script's own hooks, so that what those do to a gradient shows."""
    hooks = _torch.gradient_hooks(leaf, after_accumulation=False)
    earlier = list(hooks)
    with leaf.register_hook(hook):
        for key in earlier:
            hooks[key] = hooks.pop(key)
        yield


class Losses:
    """The terms of one pass, also those that a checkpoint runs again inside it."""

    def __init__(
        self, tested: dict[Any, list[str | None]], gaps: set[str], hooks: ExitStack
    ) -> None:
        self._tested, self._gaps, self._hooks = tested, gaps, hooks
        self._readings: list[terms.Reading] = []
        self._records: list[TermRecord] = []

    def read(self, loss: Tensor, gradient: Any, graph: Graph, cached: set[int]) -> None:
        if loss.numel() != 1:
            is_cached = gradient is not None and gradient.untyped_storage().data_ptr() in cached
            self._records.append(
                terms.plain_record("tensor", "chained" if is_cached else "unread", 1)
            )
            return
        readings = terms.read_terms(loss, graph, cached, self._hooks)
        layout = tuple((each.record["kind"], each.record["form"]) for each in readings)
        if not any(each is not None for each in self._tested.get(layout, ())):
            self._tested[layout] = terms.couplings(readings, graph, loss, self._gaps)
        for reading, found in zip(readings, self._tested[layout], strict=True):
            reading.record["coupling"] = found
        self._readings += readings

    def read_again(self, loss: Tensor, graph: Graph) -> None:
        """The terms inside a checkpoint take its place, and its constants."""
        outer = next((each for each in self._readings if _torch.is_running(each.term.node)), None)
        if outer is not None and loss.numel() == 1:
            self._readings.remove(outer)
            for reading in terms.read_terms(loss, graph, set(), self._hooks):
                reading.record["constants"] += outer.record["constants"]
                reading.record["divisors"] += outer.record["divisors"]
                self._readings.append(reading)

    def aside(self) -> list[TermRecord]:
        """Takes out the terms that have had their gradient already."""
        taken = [each for each in self._readings if each.arrived is not None and each.arrived != 0]
        self._readings = [each for each in self._readings if not any(each is e for e in taken)]
        return records_of(taken)

    def records(self) -> list[TermRecord]:
        return [*records_of(self._readings), *self._records]
