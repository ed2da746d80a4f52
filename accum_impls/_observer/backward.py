"""Every backward pass since the steps that used up the earlier ones."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from .. import _torch
from . import deepspeed_engine, source
from .calls import Calls, Epochs
from .gradients import Unit, local_sample, sample_size
from .graph import Graph
from .movement import Movement
from .passes import Arrivals, Losses, Pass
from .patches import Function
from .records import PassRecord

MOST_PASSES = 4096  # without a step
_OFFLOADED = "The loss's saved tensors are offloaded, and can be read only by backward itself."
_OWN_BACKWARD = "Without engine.backward, DeepSpeed divides the gradient where that cannot be read."


class Backward:
    def __init__(self) -> None:
        self.passes: deque[Pass] = deque(maxlen=MOST_PASSES)
        self.calls, self.epochs = Calls(self._meet), Epochs()
        self.leaves: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.steps = 0  # of all optimizers
        self.count = 0  # of the elements in a sample
        self.unsampled: set[int] = set()
        self.gaps: set[str] = set()
        self.obstacle: str | None = None
        self.movement: Movement | None = None
        self.engine: Any = None
        self.running: tuple[Arrivals, Losses] | None = None
        self._left: dict[int, tuple[Tensor | None, int]] = {}  # each `.grad` after its last pass
        self._tested: dict[Any, list[str | None]] = {}

    @contextmanager
    def harmlessly(self) -> Iterator[None]:
        """What cannot be read costs the verdict, and never the training run."""
        try:
            with torch.no_grad():
                yield
        except Exception as error:
            self.obstacle = self.obstacle or f"Reading it raised {error!r:.200}."

    def run(
        self, original: Function, frozen: set[int], tensors: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """In place of `torch.autograd.backward`. `frozen` are the parameters that are so now."""
        roots = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
        if not all(isinstance(each, Tensor) and each.grad_fn is not None for each in roots):
            return original(tensors, *args, **kwargs)
        if self.running is not None:  # inside a reentrant checkpoint
            with self.harmlessly():
                self.running[0].follow(graph := Graph([each.grad_fn for each in roots]))
                for root in roots:
                    self.running[1].read_again(root, graph)
            return original(tensors, *args, **kwargs)
        record = PassRecord(
            site=source.site(), aside=0, terms=[], rows=0, inputs=math.nan, arrived=[], frozen=0,
            epoch=self.epochs.current(), is_shared=False, found_a_gradient=False,
            other_optimizer="", is_clamped=False,
            scheduler_steps=0, batch_norm=self.calls.take_batch_norm(),
        )  # fmt: skip
        one = Pass(record, self.steps, frozen)
        with ExitStack() as hooks:
            hooks.callback(self._end)
            self.calls.is_paused = True
            with self.harmlessly():
                self._begin(one, roots, args[0] if args else kwargs.get("grad_tensors"), hooks)
            result = original(tensors, *args, **kwargs)
            if self.running is not None:
                with self.harmlessly():
                    self._finish(one, *self.running)
        return result

    def run_aside(
        self, original: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """In place of `torch.autograd.grad`. make_exact keeps terms apart by it."""
        if self.running is None or not isinstance(inputs, list | tuple):
            return original(outputs, inputs, *args, **kwargs)
        found = original(outputs, inputs, *args, **kwargs)
        with self.harmlessly():
            arrivals, losses = self.running
            if all(isinstance(each, nn.Parameter) for each in inputs) and (terms := losses.aside()):
                self.passes.append(
                    arrivals.aside(terms, dict(zip(map(id, inputs), found, strict=True)))
                )
        return found

    def is_changed_late(self, units: list[Unit]) -> bool:
        """Whether something has changed a gradient since backward left it."""
        for unit in units:
            if unit.key in self._left and (leaf := self.leaves.get(unit.key)) is not None:
                before, now = self._left[unit.key][0], local_sample(leaf.grad, self.count)
                if before is not None and (now is None or not torch.equal(before, now)):
                    return True
        return False

    def is_rewritten_once(self, units: list[Unit]) -> bool:
        left = (
            (self.leaves.get(e.key), self._left[e.key][1]) for e in units if e.key in self._left
        )
        gradients = ((leaf.grad, version) for leaf, version in left if leaf is not None)
        return all(g is None or _torch.version_of(g) <= version + 1 for g, version in gradients)

    def use_up(self, keys: set[int], awaited: set[int], patience: int) -> None:
        """What an optimizer has stepped on is forgotten, and so is what none has come for."""
        self.steps += 1
        for each in self.passes:
            each.arrived = {key: v for key, v in each.arrived.items() if key not in keys}
        self.passes = deque(
            (
                each
                for each in self.passes
                if not awaited.isdisjoint(each.arrived)
                or (each.arrived and self.steps - each.step < patience)
            ),
            MOST_PASSES,
        )
        self._left = {k: v for k, v in self._left.items() if k not in keys and k in self.leaves}

    def _meet(self, model: nn.Module) -> None:
        engine = deepspeed_engine.engine_class()
        if engine is not None and isinstance(model, engine):
            self.engine = model
        if self.movement is not None:
            with self.harmlessly():
                self.movement.at_the_start()

    def _begin(self, one: Pass, roots: list[Tensor], given: Any, hooks: ExitStack) -> None:
        if self.movement is not None:
            self.movement.before_a_pass()
        graph = Graph([each.grad_fn for each in roots])
        for call in graph.calls:
            call.is_reached = True
        inputs = next((each.inputs for each in graph.calls if each.inputs is not None), math.nan)
        one.record["rows"], one.record["inputs"] = graph.rows, float(inputs)
        self.count = self.count or sample_size(len(graph.leaves))
        twins = {id(a): b for each in self.calls.sharded for a, b in _torch.fsdp2_twins(each)}
        flats = filter(None, map(_torch.fsdp1_shards, self.calls.sharded))
        twins |= {id(flat): flat for flat, _, _ in flats}
        arrivals = Arrivals(one, twins, self.count, self.unsampled, hooks)
        self.running = arrivals, (losses := Losses(self._tested, self.gaps, hooks))
        arrivals.follow(graph)
        if not self.passes or self.passes[-1].step != self.steps:
            held = arrivals.held().items()
            one.found = {key for key, each in held if each is not None and each.any()}
        if not graph.can_be_read():
            one.obstacle = _OFFLOADED
            return
        if not getattr(self.engine, "_running_engine_backward", True):
            one.obstacle = _OWN_BACKWARD
        outside = (each.grad for each in self.leaves.values() if not isinstance(each, nn.Parameter))
        cached = {each.untyped_storage().data_ptr() for each in outside if type(each) is Tensor}
        gradients = list(given) if isinstance(given, list | tuple) else [given] * len(roots)
        for root, gradient in zip(roots, gradients, strict=False):
            losses.read(root, gradient, graph, cached)

    def _finish(self, one: Pass, arrivals: Arrivals, losses: Losses) -> None:
        arrivals.finish()
        self.passes.append(one)
        one.record["terms"] = losses.records()
        self.leaves.update(arrivals.owners)
        for key, held in arrivals.held().items() if self.engine is None else ():
            gradient = arrivals.owners[key].grad
            self._left[key] = held, 0 if gradient is None else _torch.version_of(gradient)

    def _end(self) -> None:
        self.running, self.calls.is_paused = None, False
