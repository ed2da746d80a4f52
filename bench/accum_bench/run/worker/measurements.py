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
from accum_bench.run.worker.context import Context
from accum_impls.bench_api import tensors_in

Reading = TypeVar("Reading")


def warm_up(context: Context, task: Task) -> list[Record]:
    _read_a_step(context, task, lambda step: step())
    return []


def time_step(context: Context, task: Task) -> list[Record]:
    # A GPU builds kernels for each new shape. That can take longer than the step, and would be
    # charged to whichever configuration met the window first.
    if context.device.type == "cuda":
        warm_up(context, task)
    seconds = _read_a_step(context, task, partial(seconds_of, device=context.device))
    return [
        Timing(
            configuration=task.configuration,
            repeat=task.repeat,
            window=task.window,
            tokens=context.work.piece(context.work.collate(context.rows(task))).tokens,
            threads=torch.get_num_threads(),
            seconds_by_rank=context.gather(seconds),
            yardstick_seconds=max(context.gather(yardstick()))
            if context.device.type == "cpu"
            else None,
        )
    ]


def measure_memory(context: Context, task: Task) -> list[Record]:
    """On the window with this configuration's largest micro-batch, in a step that is not timed."""

    def largest_micro_batch(task: Task) -> int:
        pieces = context.configured(task).split(context.load(task))
        sizes = (sum(t.nbytes for t in tensors_in(each)) for each in pieces)
        return max(context.gather(max(sizes, default=0)))

    windows = (task.model_copy(update={"window": window}) for window in range(context.job.steps))
    task = max(windows, key=largest_micro_batch)
    instrument = partial(peak_of, device=context.device, resident=_resident_bytes(context))
    peaks = context.gather(_read_a_step(context, task, instrument))
    return [
        Memory(
            configuration=task.configuration,
            window=task.window,
            allocated_by_rank=[peak.allocated for peak in peaks],
            reserved_by_rank=[peak.reserved for peak in peaks if peak.reserved] or None,
        )
    ]


def _read_a_step(
    context: Context, task: Task, instrument: Callable[[Callable[[], None]], Reading]
) -> Reading:
    configured, loaded, precision = (
        context.configured(task),
        context.load(task),
        context.configuration(task).precision,
    )
    optimizer = context.optimizer
    if task.configuration not in context.scalers:
        context.scalers[task.configuration] = GradScaler(
            context.device.type, enabled=precision == "fp16" and configured.takes_scaler
        )
    scaler = context.scalers[task.configuration]

    def step() -> None:
        configured.accumulate(context.wrapped, loaded, precision, scaler)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    # A step that overflows skips the optimizer and would read too well, so it is done again.
    while (scale := scaler.get_scale()) >= 1:
        reading = instrument(step)
        if scaler.get_scale() >= scale:
            return reading
    raise FloatingPointError("fp16 overflows at every loss scale")


def _resident_bytes(context: Context) -> int:
    state = (tensor for entry in context.optimizer.state.values() for tensor in entry.values())
    total = bytes_of(chain(context.model.parameters(), context.model.buffers(), state))
    if context.job.parallel == "ddp":  # DDP's buckets hold one more copy of the gradient
        total += sum(each.nbytes for each in context.model.parameters() if each.requires_grad)
    return total
