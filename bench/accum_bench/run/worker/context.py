"""The model, optimizer and batches that the tasks of one launch share."""

import gc
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler

from accum_bench.catalogue import is_users_own
from accum_bench.results.schema import SHARDED, TRAINING_STAGES, Configuration, Record
from accum_bench.run.job import Job, Task
from accum_bench.run.worker.parallelize import parallelize
from accum_bench.run.worker.recomputation import can_recompute
from accum_bench.run.worker.strategies import ConfiguredStrategy
from accum_bench.user_code.loader import load_own_strategy
from accum_bench.workloads.runtime.base import Work
from accum_bench.workloads.runtime.kinds import work_of
from accum_bench.workloads.runtime.stored import StoredWork
from accum_impls.bench_api import Distance, Precision, float64_copy, refuse_shared_state

Value = TypeVar("Value")


class Context:
    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device = job, device
        # The configurations whose logic has passed in this launch, and their error in float64.
        self.exact: dict[int, Distance] = {}
        self.scalers: dict[int, GradScaler] = {}
        self.learner: Any = None  # the training under way
        self.first_losses: dict[int, float] = {}  # on the held-out rows of each batch size

    def set_up(self) -> list[Record]:
        """A model that cannot run at all fails here, once, and not in every configuration."""
        for name in filter(is_users_own, (each.strategy for each in self.job.configurations)):
            strategy = load_own_strategy(name)  # what its import changes in torch holds for all
            if isinstance(self.work, StoredWork):
                refuse_shared_state(self.work.original, strategy)
        if self.job.tasks[0].stage not in TRAINING_STAGES:  # each training has its own model
            self._run_two_small_windows(self.wrapped, "fp32")
        # The modules imported so far would make a full collection inside a timed step very slow.
        gc.collect()
        gc.freeze()
        return []

    @cached_property
    def work(self) -> Work:
        return work_of(self.job.recipe)

    @cached_property
    def first_model(self) -> nn.Module:
        """What each training starts from. It waits on the CPU, to leave a GPU its memory."""
        return self.new_model().cpu()

    @cached_property
    def model(self) -> nn.Module:
        return self.new_model()

    @cached_property
    def wrapped(self) -> nn.Module:
        return parallelize(self.model, self.job.parallel, self.job.nodes)

    @cached_property
    def recomputes(self) -> bool:
        """The same on all ranks, whose collectives it could change."""
        return all(self.gather(can_recompute(self.work, self.device)))

    @cached_property
    def twin(self) -> nn.Module:
        is_sharded = self.job.parallel in SHARDED
        recompute = self.recomputes
        return float64_copy(self.new_model() if is_sharded else self.model, recompute=recompute)

    @cached_property
    def wrapped_twin(self) -> nn.Module:
        wrapped = parallelize(self.twin, self.job.parallel, self.job.nodes)
        self._run_two_small_windows(wrapped, "fp64")
        return wrapped

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        # A rate of 0 does all the work, and leaves every configuration the verified weights.
        return torch.optim.AdamW(self.wrapped.parameters(), lr=0.0, fused=True)

    def drop_twin(self) -> None:
        """Or its memory could make a configuration fail that would fit alone."""
        vars(self).pop("wrapped_twin", None)
        if vars(self).pop("twin", None) is not None:
            gc.collect()

    def configuration(self, task: Task) -> Configuration:
        return self.job.configurations[task.configuration]

    def configured(self, task: Task) -> ConfiguredStrategy:
        own = self.configuration(task)
        return ConfiguredStrategy(
            own.strategy, own.micro_batch, self.work, own.sync_each, self.job.ranks
        )

    def rows(self, task: Task) -> list[Any]:
        return self.work.rows(self.configuration(task).batch, task.window)

    def load(self, task: Task) -> list[Any]:
        return self.configured(task).load(self.rows(task), dist.get_rank())

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.job.ranks
        dist.all_gather_object(values, value)
        return values

    def has_file(self, path: Path) -> bool:
        """The first node makes the oracle's files. Another gets its copy when it first asks."""
        if self.job.nodes == 1:
            return path.exists()
        holders = self.gather(path.exists())
        if any(holders) and not all(holders):
            source = holders.index(True)
            content = [path.read_bytes() if dist.get_rank() == source else b""]
            dist.broadcast_object_list(content, source)
            if not holders[dist.get_rank()]:
                unfinished = path.with_suffix(f".{dist.get_rank()}.part")
                unfinished.write_bytes(content[0])
                unfinished.rename(path)
        return any(holders)

    def new_model(self) -> nn.Module:
        model = self.work.build_model().to(self.device)
        if self.job.nodes > 1:  # another kind of CPU may draw other random weights
            source = self.gather(self.job.is_first_node).index(True)
            for parameter in model.parameters():
                dist.broadcast(parameter.detach(), source)
        return model

    def _run_two_small_windows(self, model: nn.Module, precision: Precision) -> None:
        """DDP rebuilds its buckets in the second window, which must not be counted or timed."""
        configured = ConfiguredStrategy("token_normalized", 2, self.work)
        loaded = configured.load(self.work.few_rows())
        for _ in range(2):
            with configured.checking(precision):
                configured.accumulate(model, loaded, precision, None)
            model.zero_grad()
