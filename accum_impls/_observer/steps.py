"""An optimizer's gradient when it is clipped and at its step, and the step's record."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .gradients import Unit, local_sample, on_the_cpu, sample_of, unit_of
from .passes import Pass
from .records import ClipRecord, PassRecord, StepRecord

_LENGTHS = ("T_max", "total_steps", "total_iters", "num_training_steps")
Samples = dict[int, Tensor]


@dataclass
class Clip:
    after: Pass  # the last one before it
    record: ClipRecord
    before_samples: Samples
    after_samples: Samples
    is_changed_late: bool


@dataclass
class Owner:
    """What is known of one optimizer."""

    number: int | None = None  # in the order of the first steps
    steps: int = 0
    keys: set[int] = field(default_factory=set)
    scheduler_steps: deque[Pass] = field(
        default_factory=lambda: deque(maxlen=4096)
    )  # the pass before
    schedule_length: int | None = None


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def units_of(parameters: list[Tensor], sharded: list[Any]) -> list[Unit]:
    """FSDP1's gradient arrives at a flat parameter, of which these are parts."""
    left, flats = {id(each): each for each in parameters}, {}
    order = {id(each): number for number, each in enumerate(parameters)}
    for flat, size, parts in filter(None, map(_torch.fsdp1_shards, sharded)):
        own = [(left.pop(id(each)), start) for each, start in parts if id(each) in left]
        if own and flat.requires_grad:
            gradients = [(each.grad, start, each.numel()) for each, start in own]
            flats[order[id(own[0][0])]] = Unit(id(flat), size, gradients)
    units = [flats[number] for number in sorted(flats)]  # in one order on all ranks
    trained = (each for each in left.values() if each.requires_grad or each.grad is not None)
    return [*units, *(unit_of(each) for each in trained if each.numel())]


def samples_of(units: list[Unit], count: int) -> tuple[Samples, Samples]:
    """The elements and the masks of those that are held here."""
    found = [sample_of(unit, count) for unit in units]
    values = on_the_cpu([each for each, _ in found])
    keys = [unit.key for unit in units]
    return dict(zip(keys, values, strict=True)), dict(zip(keys, (e for _, e in found), strict=True))


def norm_of(units: list[Unit]) -> float | None:
    """None for shards, whose norm would take a collective."""
    parts = [part for unit in units for part in unit.parts if part[0] is not None]
    if not parts or any(length != unit.size for unit in units for _, _, length in unit.parts):
        return None
    return float(torch.nn.utils.get_total_norm([part for part, _, _ in parts]))  # type: ignore[misc]


def schedule_length(scheduler: Any) -> int | None:
    functions = getattr(scheduler, "lr_lambdas", ())
    places = [vars(scheduler), *(getattr(each, "keywords", {}) for each in functions)]
    found = (place.get(name) for place in places for name in _LENGTHS)
    return next((each for each in found if isinstance(each, int)), None)


def empty_record(optimizer: Any, owner: Owner) -> StepRecord:
    group, is_running = optimizer.param_groups[0], dist.is_available() and dist.is_initialized()
    rate = None if group.get("lr") is None else float(group["lr"])
    is_sgd = isinstance(optimizer, torch.optim.SGD)
    return StepRecord(
        optimizer=owner.number or 0, number=owner.steps + 1,
        rank=dist.get_rank() if is_running else 0, ranks=dist.get_world_size() if is_running else 1,
        rate=rate, sgd_rate=float(group.get("initial_lr", rate)) if is_sgd else None,
        schedule_length=owner.schedule_length, epoch_batches=None,
        sizes=[], passes=[], held=[], at_step=[], clipped=None, clips=[], norm=None,
        is_changed_late=False, unused_calls=0, weights=math.nan, precision="fp32", loss_scale=1.0,
        was_skipped=False, moved=None, gaps=[], obstacle=None,
    )  # fmt: skip


def fill(
    record: StepRecord,
    optimizer: Any,
    owner: Owner,
    units: list[Unit],
    passes: list[Pass],
    clips: list[Clip],
    count: int,
) -> None:
    """With the gradient as it is now, and what led to it."""
    keys, (at_step, held) = [unit.key for unit in units], samples_of(units, count)
    # A fused optimizer is handed gradients that are still scaled.
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        at_step = {key: each / float(scale) for key, each in at_step.items()}
    record["sizes"], record["held"] = [unit.size for unit in units], [held[key] for key in keys]
    record["at_step"] = [at_step[key] for key in keys]
    pairs = zip(passes, [None, *passes], strict=False)
    record["passes"] = [_as_seen_by(owner, keys, *each) for each in pairs]
    places = {id(each): number for number, each in enumerate(passes, 1)}
    for clip in clips:
        clip.record = clip.record.copy()  # another optimizer's record may hold it
        clip.record["after_passes"] = places.get(id(clip.after), len(passes))
    record["clips"] = [clip.record for clip in clips]
    if last := [clip for clip in clips if clip.record["after_passes"] == len(passes)]:
        before = at_step | {k: v for clip in last[::-1] for k, v in clip.before_samples.items()}
        after = at_step | {k: v for clip in last for k, v in clip.after_samples.items()}
        record["clipped"] = [before[key] for key in keys], [after[key] for key in keys]
        record["is_changed_late"] = last[0].is_changed_late
    if (weights := local_sample(next(iter(parameters_of(optimizer)), None), count)) is not None:
        record["weights"] = float(weights.sum())
    dtypes = {dtype for each in passes for dtype in each.dtypes}
    for name, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16)):
        record["precision"] = name if dtype in dtypes else record["precision"]
    record["obstacle"] = next(filter(None, (each.obstacle for each in passes)), None)


def _as_seen_by(owner: Owner, keys: list[int], one: Pass, earlier: Any) -> PassRecord:
    own = one.record.copy()
    own["arrived"] = [one.arrived.get(key) for key in keys]
    own["found_a_gradient"] = not one.found.isdisjoint(keys)
    own["frozen"] = len(one.frozen & owner.keys)
    own["is_shared"] = not one.keys <= owner.keys
    own["scheduler_steps"] = sum(each is earlier for each in owner.scheduler_steps)
    return own
