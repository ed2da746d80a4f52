"""The model, optimizer and batches that the tasks of one launch share."""

import gc
from functools import cached_property
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

from accum_bench.data.rows import Row, window_rows
from accum_bench.job import Job, Task
from accum_bench.schema import Configuration, Record
from accum_bench.worker.entrants import Batch, Entrant
from accum_bench.workloads import huggingface
from accum_bench.workloads.transformer import Transformer
from accum_impls.verify.float64 import float64_copy
from accum_impls.verify.precision import Precision

Value = TypeVar("Value")


class Rig:
    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device = job, device
        self.scalers: dict[int, GradScaler] = {}

    def set_up(self) -> list[Record]:
        """A model that cannot run at all fails here, once, and not in every configuration."""
        self._run_two_small_windows(self.wrapped, "fp32")
        # The modules imported so far would make a full collection inside a timed step very slow.
        gc.collect()
        gc.freeze()
        return []

    @cached_property
    def model(self) -> nn.Module:
        torch.manual_seed(0)  # random weights have to be the oracle's in every launch
        source = self.job.recipe.model
        model = huggingface.load_model(source) if isinstance(source, str) else Transformer(source)
        return model.to(self.device).train()

    @cached_property
    def wrapped(self) -> nn.Module:
        return self._wrap(self.model)

    @cached_property
    def twin(self) -> nn.Module:
        return float64_copy(self.model, recompute=True)

    @cached_property
    def wrapped_twin(self) -> nn.Module:
        wrapped = self._wrap(self.twin)
        self._run_two_small_windows(wrapped, "fp64")
        return wrapped

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        # A rate of 0 does all the work, and leaves every configuration the verified weights.
        return torch.optim.AdamW(self.model.parameters(), lr=0.0, fused=True)

    def drop_twin(self) -> None:
        """Or its memory could make a configuration fail that would fit alone."""
        vars(self).pop("wrapped_twin", None)
        if vars(self).pop("twin", None) is not None:
            gc.collect()

    def configuration(self, task: Task) -> Configuration:
        return self.job.configurations[task.configuration]

    def entrant(self, task: Task) -> Entrant:
        configuration = self.configuration(task)
        return Entrant(
            configuration.strategy, configuration.micro_batch, self.job.recipe.max_length
        )

    def rows(self, task: Task) -> list[Row]:
        return window_rows(self.job.recipe.rows, self.configuration(task).batch, task.window)

    def load(self, task: Task) -> list[Batch]:
        return self.entrant(task).load(self.rows(task), dist.get_rank(), self.job.ranks)

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.job.ranks
        dist.all_gather_object(values, value)
        return values

    def _wrap(self, model: nn.Module) -> nn.Module:
        return model if self.job.ranks == 1 else DistributedDataParallel(model)

    def _run_two_small_windows(self, model: nn.Module, precision: Precision) -> None:
        """DDP rebuilds its buckets in the second window, which must not be counted or timed."""
        entrant = Entrant("token_normalized", 1, self.job.recipe.max_length)
        loaded = entrant.load([Row(self.job.recipe.rows[0].ids[:8], first_target=1)])
        for _ in range(2):
            entrant.accumulate(model, loaded, precision, None)
            model.zero_grad()
