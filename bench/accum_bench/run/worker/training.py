"""Tasks that train. Each is one step, so that the time limit and the progress hold for steps."""

import gc
import math
import random
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler

from accum_bench.results.schema import Record, Trained, TrainedReference, Training
from accum_bench.run.job import Task
from accum_bench.run.worker.checks import shares_of
from accum_bench.run.worker.context import Context
from accum_bench.run.worker.held_out import held_out_loss
from accum_bench.run.worker.parallelize import parallelize
from accum_bench.workloads.runtime.base import Work
from accum_bench.workloads.runtime.stored import StoredWork
from accum_impls.bench_api import autocast, copy_of, recomputing, reseed

Weights = dict[str, Tensor]


class Learner:
    """One model on its way from the first weights, with the rows of one data seed."""

    def __init__(self, context: Context, task: Task) -> None:
        self.plan = next(e for e in context.job.training if task.configuration in e.configurations)
        self.windows = windows_of(context.work, self.plan, task.repeat)
        self.model = copy_of(context.first_model).to(context.device)
        self.wrapped = parallelize(self.model, context.job.parallel, context.job.nodes)
        self.parameters = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.SGD(self.parameters, self.plan.learning_rate)
            if self.plan.optimizer == "sgd"
            else torch.optim.AdamW(
                self.parameters, self.plan.learning_rate, weight_decay=0, fused=True
            )
        )
        takes_scaler = task.stage == "reference" or context.configured(task).takes_scaler
        is_scaled = context.configuration(task).precision == "fp16" and takes_scaler
        self.scaler = GradScaler(context.device.type, enabled=is_scaled)
        self.recomputes = False

    def step(self, accumulate: Callable[[], None], seed: int, device: torch.device) -> None:
        """A step that overflows in fp16 is done again, so that all make as many updates."""
        while True:
            scale = self.scaler.get_scale()
            reseed(seed, device)
            accumulate()
            if self.plan.clip:
                self.scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.parameters, self.plan.clip)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
            if self.scaler.get_scale() >= scale or scale < 1:
                return


def windows_of(work: Work, plan: Training, seed: int) -> list[list[Any]]:
    """Each step's rows. Stored batches stay whole: they differ in width, and may pair rows."""
    pool = [work.rows(plan.batch, plan.first_window + each) for each in range(plan.windows)]
    shuffler, windows = random.Random(seed), list[list[Any]]()
    while len(windows) < plan.steps:
        if not isinstance(work, StoredWork):
            rows = [row for window in pool for row in window]
            shuffler.shuffle(rows)
            pool = [rows[start : start + plan.batch] for start in range(0, len(rows), plan.batch)]
        windows += shuffler.sample(pool, len(pool))
    return windows[: plan.steps]


def train(context: Context, task: Task) -> list[Record]:
    learner, configured = _learner(context, task), context.configured(task)
    precision = context.configuration(task).precision

    def accumulate() -> None:
        loaded = configured.load(learner.windows[task.window], dist.get_rank())
        with configured.checking(precision):
            configured.accumulate(learner.wrapped, loaded, precision, learner.scaler)

    learner.step(accumulate, task.window, context.device)
    if task.window < learner.plan.steps - 1:
        return []
    trained = Trained(
        configuration=task.configuration,
        seed=task.repeat,
        distance=_distance_to_the_reference(context, task, learner.model, task.repeat),
        held_out_loss=held_out_loss(context.work, learner.plan, learner.model, context.device),
    )
    return [trained]


def train_the_reference(context: Context, task: Task) -> list[Record]:
    """The full batch in plain PyTorch, which shares no code with the strategies."""
    learner, own = _learner(context, task), context.configuration(task)
    evaluate = partial(held_out_loss, context.work, learner.plan, learner.model, context.device)
    if task.window == 0 and own.batch not in context.first_losses:
        context.first_losses[own.batch] = evaluate()

    def backward() -> None:
        lean = recomputing(learner.model) if learner.recomputes else nullcontext()
        rows = learner.windows[task.window]
        with lean, context.work.checking(own.precision):
            for share in shares_of(context.work, rows, context.device, own.precision):
                with autocast(own.precision, context.device):
                    loss = share(learner.model)
                if loss.requires_grad:
                    learner.scaler.scale(loss).backward()

    def accumulate() -> None:
        try:
            return backward()
        except torch.OutOfMemoryError:  # as it may, where accumulation is needed
            if learner.recomputes:
                raise
        learner.optimizer.zero_grad()
        learner.recomputes = context.recomputes
        return backward()

    learner.step(accumulate, task.window, context.device)
    if task.window < learner.plan.steps - 1:
        return []
    path, weights = _path(context, task, task.repeat), _weights(learner.model)
    torch.save({name: each.cpu() for name, each in weights.items()}, path.with_suffix(".part"))
    path.with_suffix(".part").rename(path)
    reference = TrainedReference(
        **own.model_dump(include={"workload", "device", "precision", "batch"}),
        seed=task.repeat,
        first_loss=context.first_losses[own.batch],
        held_out_loss=evaluate(),
        moved=_distance(weights, _weights(context.first_model)),
        distance_to_seed_0=_distance_to_the_reference(context, task, learner.model, 0),
    )
    return [reference]


def _learner(context: Context, task: Task) -> Learner:
    if task.window == 0:
        context.learner = None
        gc.collect()  # the last one's model and optimizer
        context.learner = Learner(context, task)
    return context.learner


def _distance_to_the_reference(
    context: Context, task: Task, model: nn.Module, seed: int
) -> float | None:
    path = _path(context, task, seed)
    if not context.has_file(path):
        return None
    own = _distance(_weights(model), torch.load(path, mmap=True, weights_only=True))
    return float(torch.tensor(context.gather(own), dtype=torch.float64).max())  # which keeps a NaN


def _weights(model: nn.Module) -> Weights:
    return {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}


def _distance(weights: Weights, others: Weights) -> float:
    squares = 0.0
    for name, each in weights.items():
        whole = each.full_tensor() if hasattr(each, "full_tensor") else each
        squares += (whole - others[name].to(whole.device)).abs().double().square().sum().item()
    return math.sqrt(squares)


def _path(context: Context, task: Task, seed: int) -> Path:
    own = context.configuration(task)
    return context.job.oracle_folder / f"weights-{own.batch}-{own.precision}-{seed}.pt"
