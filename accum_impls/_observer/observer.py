"""Follows clipping, schedulers and optimizer steps, and hands on a record of each step."""

import math
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from .. import _torch
from . import deepspeed_engine, fused_losses, steps
from .backward import MOST_PASSES, Backward
from .gradients import Unit, sample_size
from .movement import Movement
from .patches import Function, Patches
from .records import ClipRecord, StepRecord
from .steps import Clip, Owner, parameters_of

# After the first steps a few parameters stand for all, since each costs some calls in every pass.
_STEPS_IN_FULL, _SAMPLED_LATER = 3, 32
_STEPS_TO_WAIT = 10  # for each step of an optimizer that seldom makes one


class Observer:
    """`on_step` gets each record once its step is over. `on_pass` is called before a pass."""

    def __init__(self, on_step: Callable[[StepRecord], None], on_pass: Callable[[], None]) -> None:
        self._on_step, self._on_pass = on_step, on_pass
        self.backward, self._patches = Backward(), Patches()
        self._handles: dict[Any, Any] = {}
        self._owners: WeakKeyDictionary[Any, Owner] = WeakKeyDictionary()
        self._clips: deque[Clip] = deque(maxlen=MOST_PASSES)
        self._optimizers = 0
        self._stepping: Any = None
        self._record: StepRecord | None = None
        self._loss_scale = 1.0
        self._unsampled: set[int] = set()  # once this step is over

    def start(self) -> None:
        around, clipping = self._patches.around, torch.nn.utils.clip_grad
        around(torch.autograd, "backward", self._backward)
        around(torch.autograd, "grad", self.backward.run_aside)
        around(nn.Module, _torch.MODULE_CALL, self.backward.calls.call)
        around(torch.autograd.Function, "apply", fused_losses.applying)
        around(DataLoader, "__iter__", self.backward.epochs.start)
        around(clipping, _torch.CLIP_WITH_NORM, self._clip)
        around(torch.nn.utils, "clip_grads_with_norm_", self._clip)
        around(clipping, "clip_grad_value_", self._clip)
        around(torch.nn.utils, "clip_grad_value_", self._clip)
        around(torch.amp.GradScaler, "step", self._step_unless_overflowed)
        around(torch.optim.lr_scheduler.LRScheduler, "step", self._schedule)
        around(torch.optim.Optimizer, "__init__", self._make)
        self._handles["before"] = register_optimizer_step_pre_hook(self._before_a_step)
        self._handles["after"] = register_optimizer_step_post_hook(self._after_a_step)

    def stop(self) -> None:
        """Not from `on_step`, since torch is going through its hooks then."""
        self._patches.undo()
        while self._handles:
            self._handles.popitem()[1].remove()
        self.backward, self._stepping = Backward(), None
        self._clips.clear()

    def has_seen(self, count: int) -> bool:
        """Whether every optimizer has made so many steps. One that seldom steps is waited for."""
        made = [each.steps for each in self._owners.values() if each.number is not None]
        idle = [optimizer for optimizer, each in self._owners.items() if each.number is None]
        waiting = {key for each in self.backward.passes for key in each.arrived}
        is_awaited = any(id(each) in waiting for one in idle for each in parameters_of(one))
        has_waited = self.backward.steps >= _STEPS_TO_WAIT * count * max(len(made), 1)
        return has_waited or (min(made, default=0) >= count and not is_awaited)

    def is_in_a_window(self) -> bool:
        passes = self.backward.passes
        return bool(passes) and passes[-1].step == self.backward.steps

    def _backward(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if self.backward.running is None and self._stepping is None:
            self._on_pass()
        if not self._handles:
            return original(*args, **kwargs)
        if (engine := deepspeed_engine.engine_class()) is not None:
            self._patches.around(engine, deepspeed_engine.STEP, self._step_the_engine)
        if fsdp := sys.modules.get("torch.distributed.fsdp.fully_sharded_data_parallel"):
            self._patches.around(fsdp.FullyShardedDataParallel, "clip_grad_norm_", self._clip)
        parameters = (each for one in list(self._owners) for each in parameters_of(one))
        frozen = (
            {id(e) for e in parameters if not e.requires_grad}
            if self.backward.running is None
            else set()
        )
        return self.backward.run(original, frozen, *args, **kwargs)

    def _units(self, parameters: list[Tensor]) -> list[Unit]:
        return steps.units_of(parameters, list(self.backward.calls.sharded))

    def _sampled(self, units: list[Unit]) -> list[Unit]:
        return [each for each in units if each.key not in self.backward.unsampled]

    def _clip(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(("parameters", "max_norm", "total_norm"), args, strict=False)) | kwargs
        limit = float(named.get("max_norm", named.get("clip_value", math.inf)))
        backward, given = self.backward, named.get("parameters", ())
        if self._stepping is not None or not (backward.passes and math.isfinite(limit)):
            return original(*args, **kwargs)  # infinity is the way to log a norm
        parameters: list[Tensor]
        if isinstance(given, nn.Module | Tensor):
            parameters = list(given.parameters()) if isinstance(given, nn.Module) else [given]
        elif args:
            args = (parameters := list(given)), *args[1:]
        else:
            parameters = kwargs["parameters"] = list(given)
        clip = None
        with backward.harmlessly():
            units, norm = self._sampled(self._units(parameters)), named.get("total_norm")
            norm = float(norm) if type(norm) is Tensor else None
            before = steps.samples_of(units, backward.count)[0]
            record = ClipRecord(after_passes=0, limit=limit, norm=norm)
            clip = Clip(backward.passes[-1], record, before, {}, backward.is_changed_late(units))
        result = original(*args, **kwargs)
        if clip is not None:
            with backward.harmlessly():
                clip.after_samples = steps.samples_of(units, backward.count)[0]
                self._clips.append(clip)
        return result

    def _make(self, original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._owners.setdefault(optimizer, Owner())

    def _schedule(self, original: Function, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_in_a_window():
            owner = self._owners.setdefault(_innermost(scheduler.optimizer), Owner())
            owner.scheduler_steps.append(self.backward.passes[-1])
            owner.schedule_length = steps.schedule_length(scheduler)
        return original(scheduler, *args, **kwargs)

    def _before_a_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """The optimizer's own hooks come next, and what they do to the gradient counts."""
        if (handle := self._handles.pop(id(optimizer), None)) is not None:
            handle.remove()
        if self._stepping is None or self._stepping is optimizer:  # or another one steps it
            self._handles[id(optimizer)] = optimizer.register_step_pre_hook(self._after_its_hooks)

    def _after_its_hooks(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._look_at(optimizer)

        def observed() -> Any:  # Lightning runs the last micro-batch in here
            loss = closure()
            if self._stepping is None and self._handles:
                self._look_at(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], observed, *args[2:]), kwargs
        return args, kwargs | {"closure": observed}

    def _after_a_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._stepping is optimizer:
            self._finish(optimizer)

    def _step_unless_overflowed(
        self, original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        before, self._loss_scale = self.backward.steps, float(scaler.get_scale())
        result = original(scaler, optimizer, *args, **kwargs)
        if self.backward.steps == before and self._stepping is None and self._handles:
            self._look_at(optimizer := _innermost(optimizer))
            self._finish(optimizer, was_skipped=True)
        return result

    def _step_the_engine(self, original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        self._loss_scale = deepspeed_engine.loss_scale(engine)
        optimizer, skipped = _innermost(engine.optimizer), engine.skipped_steps
        self._look_at(optimizer, partial(deepspeed_engine.units_of, engine))
        self._stepping = engine
        result = original(engine, *args, **kwargs)
        self._finish(optimizer, was_skipped=engine.skipped_steps > skipped)
        return result

    def _look_at(self, optimizer: Any, find_units: Callable[[], list[Unit]] | None = None) -> None:
        backward, owner = self.backward, self._owners.setdefault(optimizer, Owner())
        self._stepping, self._record = optimizer, steps.empty_record(optimizer, owner)
        record = self._record
        with backward.harmlessly():
            units = find_units() if find_units else self._units(parameters_of(optimizer))
            backward.count = backward.count or sample_size(len(units))
            owner.keys = {unit.key for unit in units}
            passes = [each for each in backward.passes if not owner.keys.isdisjoint(each.arrived)]
            clips = [each for each in self._clips if not owner.keys.isdisjoint(each.before_samples)]
            steps.fill(
                record, optimizer, owner, self._sampled(units), passes, clips, backward.count
            )
            others = {key for each in self._owners.values() for key in each.keys} - owner.keys
            for seen, one in zip(record["passes"], passes, strict=True):
                if theirs := one.keys & others:
                    is_used_up = theirs.isdisjoint(one.arrived)
                    seen["other_optimizer"] = "has stepped" if is_used_up else "will step"
            if record["number"] == _STEPS_IN_FULL and passes:
                kept = units[:: -(-len(units) // _SAMPLED_LATER) | 1]  # odd, for weights and biases
                self._unsampled = owner.keys - {unit.key for unit in (*kept, *units[-1:])}
            if record["clipped"] is None and backward.is_changed_late(units):
                record["is_changed_late"] = True
                if self._loss_scale == 1 and backward.is_rewritten_once(units):
                    record["norm"] = steps.norm_of(units)
            if backward.movement is not None and owner.number == 0:
                record["moved"] = backward.movement.moved()
        record["obstacle"] = backward.obstacle or record["obstacle"]
        if not (record["passes"] or record["obstacle"] or any(e.any() for e in record["at_step"])):
            self._record = None  # a step on nothing, as DeepSpeed makes to set up the optimizer
            return
        if owner.number is None:
            owner.number, self._optimizers = self._optimizers, self._optimizers + 1
        record["optimizer"] = owner.number
        record["loss_scale"], record["gaps"] = self._loss_scale, sorted(backward.gaps)
        record["epoch_batches"] = backward.epochs.batches

    def _finish(self, optimizer: Any, *, was_skipped: bool = False) -> None:
        backward, owner, record = self.backward, self._owners[optimizer], self._record
        self._stepping = self._record = backward.obstacle = None
        if record is None:
            return
        awaited = {key for each in self._owners.values() for key in each.keys}
        backward.use_up(owner.keys, awaited, _STEPS_TO_WAIT * len(self._owners))
        for clip in self._clips:
            left = clip.before_samples.items()
            clip.before_samples = {key: each for key, each in left if key not in owner.keys}
        is_pending = {id(each) for each in backward.passes}
        kept = (e for e in self._clips if e.before_samples and id(e.after) in is_pending)
        self._clips = deque(kept, MOST_PASSES)
        backward.unsampled |= self._unsampled
        owner.steps += not was_skipped
        owner.scheduler_steps.clear()
        if owner.number == 0:
            backward.movement = None
            if (number := owner.steps + 1) == 3 or (number > 1 and number.bit_count() == 1):
                is_plain = backward.engine is None and not backward.calls.sharded
                own = parameters_of(optimizer)
                backward.movement = Movement([*own, *backward.leaves.values()], own * is_plain)
        record["was_skipped"], record["unused_calls"] = was_skipped, backward.calls.take_unused()
        self._on_step(record)


def _innermost(optimizer: Any) -> Any:
    """Of a framework's wrappers."""
    while (inner := vars(optimizer).get("optimizer")) is not None:
        optimizer = inner
    return optimizer
