"""Builds a case's model and batches and examines a strategy on them, on one rank or on each."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from accum_impls._objective import Objective
from accum_impls.verify._cases.case import Case, Window, rows_of
from accum_impls.verify._cases.losses import CLASS_WEIGHTS, objective_and_reference
from accum_impls.verify._cases.toy_model import ToyLM, make_batch
from accum_impls.verify._control_group import ControlGroup
from accum_impls.verify._errors import StrategyRaisedError
from accum_impls.verify._examination import examine
from accum_impls.verify._layout import Layout
from accum_impls.verify._model.randomness import keeping_random_state, reseed
from accum_impls.verify._signatures import Strategy, takes_scaler
from accum_impls.verify._subject import Subject, times
from accum_impls.verify._verdict import Verdict

Runner = Callable[[Case, bool], Verdict]  # the case, and whether to diagnose


def run_case(
    strategy: Strategy,
    case: Case,
    with_diagnosis: bool = True,
    *,
    device: str = "cpu",
    parallel: str = "ddp",
) -> Verdict:
    """A strategy that raises gets a fail without a cause."""
    subject, layouts = build(strategy, case, device, parallel)
    threads = torch.get_num_threads()
    try:
        # The model is tiny, and on a busy machine threads that wait for each other are very slow.
        torch.set_num_threads(1)
        with keeping_random_state(subject.device):
            return examine(subject, layouts, with_diagnosis=with_diagnosis)
    except StrategyRaisedError as error:
        return Verdict("fail", explanation=f"{error}.")
    finally:
        torch.set_num_threads(threads)


def build(
    strategy: Strategy, case: Case, device: str = "cpu", parallel: str = "ddp"
) -> tuple[Subject, list[Layout]]:
    cpu = torch.device("cpu")
    with keeping_random_state(cpu):
        reseed(case.seed, cpu)
        dtype = torch.float64 if case.precision == "fp64" else torch.float32
        model = ToyLM(case.model).to(device, dtype)
    place = model.direction.device
    objective, reference = objective_and_reference(case.loss, case.model.vocabulary, place)
    wrap: Callable[[nn.Module], Any] | None = None
    if case.ranks > 1 and parallel == "ddp":
        wrap = partial(DistributedDataParallel, find_unused_parameters=case.model.unused_layer)
    elif case.ranks > 1:
        wrap = shard
    subject = Subject(
        strategy,
        model,
        Objective(partial(times, case.loss_factor, objective.loss), objective.count),
        ControlGroup(distributed=case.ranks > 1),
        wrap,
        partial(times, case.loss_factor, reference),
        autocast="fp32" if case.precision == "fp64" else case.precision,
        with_scaler=case.precision == "fp16" and takes_scaler(strategy),
        epsilon_at=CLASS_WEIGHTS[case.loss][0] if case.loss in CLASS_WEIGHTS else 1,
    )
    seeds = enumerate(case.windows, start=case.seed)
    return subject, [_lay_out(case, window, seed, model.direction) for seed, window in seeds]


def _lay_out(case: Case, window: Window, seed: int, like: torch.Tensor) -> Layout:
    rows, vocabulary = rows_of(window), case.model.vocabulary
    if case.left_padded:  # or padding would predict a first token, and make it a target
        width = max(map(len, rows))
        rows = [row if len(row) == width else "." + row[1:] for row in rows]
    batch = make_batch(
        rows,
        vocabulary,
        left_padded=case.left_padded,
        repeats=case.repeats,
        seed=seed,
        device=like.device,
    )
    batch["noise"] = batch["noise"].to(like)
    sizes = [case.repeats * len(piece) for rank in window for piece in rank]
    fields = zip(*(value.split(sizes) for value in batch.values()), strict=True)
    pieces = (dict(zip(batch, values, strict=True)) for values in fields)
    return Layout([batch], [[next(pieces) for _ in rank] for rank in window])


def shard(model: Any) -> Any:
    from torch.distributed.fsdp import fully_shard

    mesh = _mesh(model.direction.device.type)
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@cache
def _mesh(device_type: str) -> Any:
    return dist.device_mesh.init_device_mesh(device_type, (dist.get_world_size(),))
