"""What runs in a fresh process: the oracle, or one entrant's check or timed epoch."""

import gc
import importlib
import json
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accum_bench.data.rows import Row
from accum_bench.measure.clock import synchronize
from accum_bench.measure.flops import matmul_rate, useful_flops
from accum_bench.measure.memory import bytes_of, peak_of
from accum_bench.measure.resident import ResidentGrowth
from accum_bench.peers.drivers.epoch import Epoch
from accum_bench.peers.entrants import ENTRANTS
from accum_bench.results.schema import Ceiling, Configuration, EpochCheck, EpochTiming, Precision
from accum_bench.workloads.recipe import TextRecipe, most_ragged_window
from accum_bench.workloads.runtime.text import TextWork
from accum_impls.bench_api import (
    Distance,
    distance,
    float64_copy,
    in_parts,
    is_reweighted,
    oracle_of,
    sketch,
    tolerance_used,
)

_PADDING = 0  # the id that collate() pads with
_WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Trial:
    recipe: TextRecipe
    steps: int
    index: int
    configuration: Configuration
    folder: Path

    @property
    def device(self) -> torch.device:
        return torch.device(self.configuration.device)

    @property
    def rows(self) -> list[Row]:
        return TextWork(self.recipe).rows(self.steps * self.configuration.batch, 0)

    @property
    def rows_before(self) -> list[Row]:
        """A GPU's warm-up. Some kernels are planned anew for each shape, as in real training."""
        return TextWork(self.recipe).rows(self.steps * self.configuration.batch, 1)

    @property
    def checked_rows(self) -> list[Row]:
        """An epoch of one window, so that every sampler has to take the same rows."""
        batch = self.configuration.batch
        return TextWork(self.recipe).rows(batch, most_ragged_window(self.recipe, batch, self.steps))


def compute_oracle(trial: Trial) -> Ceiling:
    """Row by row, since a real batch's logits may not fit in float64. Also the machine's rate."""
    work, rows = TextWork(trial.recipe), trial.checked_rows
    model, targets = work.build_model().to(trial.device), sum(row.targets for row in rows)
    twin = float64_copy(model)
    few = [Row(row.ids[: 5 + 4 * number], 1) for number, row in enumerate(rows[:2])]
    with torch.no_grad():
        whole = work.mean_loss(few, trial.device, "fp64")(twin).item()
        if not math.isclose(work.split_and_whole(few, twin, trial.device)[0], whole, rel_tol=1e-9):
            raise ValueError("this model's loss does not add up over rows, so no split is exact")

    def share(row: Row, model: torch.nn.Module) -> Tensor:
        return work.mean_loss([row], trial.device, "fp64")(model) * (row.targets / targets)

    shares = [partial(share, row) for row in rows]
    oracle: dict[str, Tensor] = {}
    by_row = []
    for each in shares:
        own = oracle_of(twin, [each]).gradient
        by_row.append(sketch(own))
        oracle = {name: part.add_(oracle.get(name, 0)) for name, part in own.items()}
    torch.save(by_row, trial.folder / "rows.pt")
    baseline = distance(in_parts(model, shares, "fp32").gradient, oracle)
    torch.save({name: each.cpu() for name, each in oracle.items()}, trial.folder / "oracle.pt")
    (trial.folder / "baseline.json").write_text(json.dumps(asdict(baseline)))
    return Ceiling(
        useful_flops=useful_flops(model, trial.rows),
        matmul_flops_per_s=matmul_rate(trial.device, trial.configuration.precision),
    )


def check(trial: Trial) -> EpochCheck:
    """The gradient is taken in fp32, where rounding cannot hide a wrong weighting."""
    runner, precision = _Runner(trial), trial.configuration.precision
    gradient: dict[str, Tensor] = {}

    def keep_gradient(*_: Any) -> None:
        for name, parameter in runner.model.named_parameters():
            gradient[name] = parameter.new_zeros(()) if parameter.grad is None else parameter.grad

    def peak(rows: list[Row], precision: Precision) -> int:
        state = [each for entry in runner.optimizer.state.values() for each in entry.values()]
        resident = bytes_of([*runner.model.parameters(), *runner.model.buffers(), *state])
        return peak_of(partial(runner.train, rows, precision), trial.device, resident).allocated

    # Afterwards, since Lightning runs its last backward inside the optimizer's step.
    with runner.optimizer.register_step_post_hook(keep_gradient):
        allocated = peak(trial.checked_rows, "fp32")
    oracle, by_row = (torch.load(trial.folder / f"{n}.pt", mmap=True) for n in ("oracle", "rows"))
    observed = distance(gradient, oracle)
    seen = sketch({name: gradient[name].expand(each.shape) for name, each in oracle.items()})
    baseline = Distance(**json.loads((trial.folder / "baseline.json").read_text()))
    gradient.clear()
    if trial.steps > 1 or precision != "fp32":
        allocated = peak(trial.rows, precision)
    return EpochCheck(
        configuration=trial.index,
        error=observed.relative,
        baseline_error=baseline.relative,
        tolerance_used=tolerance_used(observed, baseline, "fp32"),
        is_reweighted=is_reweighted(by_row, torch.stack(by_row).sum(0), seen),
        allocated=allocated,
    )


def time_epoch(trial: Trial, repeat: int) -> EpochTiming:
    """From the end of the framework's set-up to the end of its last optimizer step."""
    runner, precision = _Runner(trial), trial.configuration.precision
    if trial.device.type == "cuda":
        runner.train(trial.rows_before, precision)
    gc.collect()
    gc.freeze()
    times: list[float] = []
    inputs: list[Tensor] = []

    def read_clock(*_: Any) -> None:
        if len(times) in (0, trial.steps):
            synchronize(trial.device)
        times.append(time.perf_counter())

    embedding = runner.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    runner.optimizer.register_step_post_hook(read_clock)
    runner.train(trial.rows, precision, read_clock)
    seen = Counter(token for each in inputs for token in each.flatten().tolist())
    due = Counter(token for row in trial.rows for token in row.ids)
    tokens, positions = due.total(), seen.total()
    del seen[_PADDING], due[_PADDING]
    return EpochTiming(
        configuration=trial.index,
        repeat=repeat,
        seconds=times[-1] - times[0],
        threads=torch.get_num_threads(),
        tokens=tokens,
        positions=positions,
        passes=len(inputs),
        same_work=seen == due and len(times) == 1 + trial.steps,
        resident_growth=runner.growth.bytes(),
    )


class _Runner:
    """A model and its optimizer, warmed up under the entrant."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._entrant = trial, ENTRANTS[trial.configuration.strategy]
        self._driver = importlib.import_module(self._entrant.driver)
        self.model: Any = TextWork(trial.recipe).build_model().to(trial.device)
        # A rate of 0 does all the work, and leaves every entrant the verified weights.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.0, fused=True)
        self.growth = ResidentGrowth()
        size = trial.configuration.micro_batch
        rows = trial.rows[: min(2 * size, trial.configuration.batch)]
        width = max(2, _WARM_UP_TOKENS // size)
        # Ragged within and between micro-batches, since padding can take a path of its own.
        short = [Row(row.ids[: max(2, width - n % 2 - n // size)], 1) for n, row in enumerate(rows)]
        self.train(short, trial.configuration.precision)

    def train(
        self, rows: list[Row], precision: Precision, begin: Callable[[], None] = lambda: None
    ) -> None:
        own = self._trial.configuration
        epoch = Epoch(
            model=self.model,
            optimizer=self.optimizer,
            rows=rows,
            batch=min(own.batch, len(rows)),
            micro_batch=own.micro_batch,
            max_length=self._trial.recipe.max_length,
            precision=precision,
            device=self._trial.device,
            begin=begin,
        )
        self._driver.train(epoch, **self._entrant.settings)
        self.model.zero_grad()
        for patched in ("forward", "_original_forward"):  # or the next epoch would wrap it again
            vars(self.model).pop(patched, None)
