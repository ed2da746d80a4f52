"""Tasks that run whole training steps: accumulation, AdamW and clearing the gradients."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import TypeVar

import torch
from torch.amp import GradScaler

from accum_bench.measure.clock import seconds_of
from accum_bench.measure.memory import bytes_of, peak_of
from accum_bench.measure.yardstick import yardstick
from accum_bench.results.schema import Memory, Record, Timing
from accum_bench.run.job import Task
from accum_bench.run.worker.context import Rig
from accum_impls.verify._model.copies import tensors_in

Reading = TypeVar("Reading")


def warm_up(rig: Rig, task: Task) -> list[Record]:
    _read_a_step(rig, task, lambda step: step())
    return []


def time_step(rig: Rig, task: Task) -> list[Record]:
    # A GPU builds kernels for each new shape. That can take longer than the step, and would be
    # charged to whichever configuration met the window first.
    if rig.device.type == "cuda":
        warm_up(rig, task)
    seconds = _read_a_step(rig, task, partial(seconds_of, device=rig.device))
    return [
        Timing(
            configuration=task.configuration,
            repeat=task.repeat,
            window=task.window,
            tokens=rig.work.piece(rig.work.collate(rig.rows(task))).tokens,
            threads=torch.get_num_threads(),
            seconds_by_rank=rig.gather(seconds),
            yardstick_seconds=max(rig.gather(yardstick())) if rig.device.type == "cpu" else None,
        )
    ]


def measure_memory(rig: Rig, task: Task) -> list[Record]:
    """On the window with this configuration's largest micro-batch, in a step that is not timed."""

    def largest_micro_batch(task: Task) -> int:
        pieces = rig.entrant(task).split(rig.load(task))
        sizes = (sum(t.nbytes for t in tensors_in(each)) for each in pieces)
        return max(rig.gather(max(sizes, default=0)))

    windows = (task.model_copy(update={"window": window}) for window in range(rig.job.steps))
    task = max(windows, key=largest_micro_batch)
    instrument = partial(peak_of, device=rig.device, resident=_resident_bytes(rig))
    peaks = rig.gather(_read_a_step(rig, task, instrument))
    return [
        Memory(
            configuration=task.configuration,
            window=task.window,
            allocated_by_rank=[peak.allocated for peak in peaks],
            reserved_by_rank=[peak.reserved for peak in peaks if peak.reserved] or None,
        )
    ]


def _read_a_step(
    rig: Rig, task: Task, instrument: Callable[[Callable[[], None]], Reading]
) -> Reading:
    entrant, loaded, precision = (
        rig.entrant(task),
        rig.load(task),
        rig.configuration(task).precision,
    )
    optimizer = rig.optimizer
    if task.configuration not in rig.scalers:
        rig.scalers[task.configuration] = GradScaler(
            rig.device.type, enabled=precision == "fp16" and entrant.takes_scaler
        )
    scaler = rig.scalers[task.configuration]

    def step() -> None:
        entrant.accumulate(rig.wrapped, loaded, precision, scaler)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    # A step that overflows skips the optimizer and would read too well, so it is done again.
    while (scale := scaler.get_scale()) >= 1:
        reading = instrument(step)
        if scaler.get_scale() >= scale:
            return reading
    raise FloatingPointError("fp16 overflows at every loss scale")


def _resident_bytes(rig: Rig) -> int:
    state = (tensor for entry in rig.optimizer.state.values() for tensor in entry.values())
    total = bytes_of(chain(rig.model.parameters(), rig.model.buffers(), state))
    if rig.job.parallel == "ddp":  # DDP's buckets hold one more copy of the gradient
        total += sum(each.nbytes for each in rig.model.parameters() if each.requires_grad)
    return total
