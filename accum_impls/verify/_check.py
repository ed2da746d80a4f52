"""`check`: one strategy on the user's own model and batch."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from accum_impls import _torch
from accum_impls._objective import Objective
from accum_impls.verify._control_group import ControlGroup
from accum_impls.verify._errors import NOT_THE_COPY, StrategyRaisedError, UnusableError, blaming
from accum_impls.verify._examination import examine
from accum_impls.verify._layout import Layout, lay_out
from accum_impls.verify._model.copies import copy_of
from accum_impls.verify._model.randomness import keeping_random_state
from accum_impls.verify._model.tensor_hooks import refuse_shared_state
from accum_impls.verify._precision import Precision, callers_autocast_off, coarsest
from accum_impls.verify._preflight import Preflight, run_preflight, with_outside, within_memory
from accum_impls.verify._signatures import Strategy, require_signature, takes_scaler
from accum_impls.verify._stages import complete
from accum_impls.verify._subject import Reference, Subject
from accum_impls.verify._verdict import Verdict


def check(
    strategy: Strategy,
    model: nn.Module,
    batch: Any,
    objective: Objective,
    *,
    split: Callable[[Any], Iterable[Any]],
    wrap: Callable[[nn.Module], nn.Module | None] | None = None,
    reference: Reference | None = None,
) -> Verdict:
    """Checks whether a strategy gives the full batch's gradient on your model, and if not, why.

    It works on copies, at the given weights and at others. Autocast around the call is applied to
    the check. On several ranks, call it on each.

    Args:
        strategy: A function of `(model, micro_batches, objective)` that leaves the window's
            gradient in `.grad`.
        model: The plain model, without DDP or FSDP2 around it.
        batch: All rows of one window. On several ranks it may also be this rank's share.
        objective: An `Objective` that gives the summed loss and its count.
        split: A function that cuts the batch into micro-batches.
        wrap: On several ranks, a function that wraps the model, such as DistributedDataParallel.
        reference: A function of `(model, batch)` that gives the whole batch's mean loss in your
            usual way. Without it, the objective's count is trusted.

    Returns:
        A `Verdict`. A wrong gradient is a verdict, and not an exception.

    Raises:
        ValueError: If the input cannot be checked, as when the strategy raises or has the wrong
            signature, or the objective's loss is a mean.
    """
    require_signature(strategy)
    model = _plain(model)
    if not (
        callable(getattr(objective, "loss", None)) and callable(getattr(objective, "count", 0))
    ):
        raise UnusableError("The objective has to be an Objective(loss, count) of two functions.")
    refuse_shared_state(model, strategy)
    device = next(model.parameters()).device
    autocast = _autocast_around_call(device)
    with _leaving_as_it_was(model, device):
        control = ControlGroup(distributed=wrap is not None)
        subject = Subject(
            strategy,
            _same_on_all_ranks(model, control),
            objective,
            control,
            wrap,
            reference,
            autocast,
            autocast_around_window=True,
            with_scaler=autocast == "fp16" and takes_scaler(strategy),
        )
        return _check(subject, lay_out(batch, split, control, device))


def _check(subject: Subject, given: Layout) -> Verdict:
    with blaming("The objective's count", ". It is given the whole batch too."):
        totals = subject.counts(given.parts)
        subject.counts(given.micro_batches)
    if subject.reference is not None and len(given.parts) > 1 and len(totals) > 1:
        raise UnusableError(
            "The ranks' batches differ in shape, so the reference cannot see them as one. Pass "
            "the whole batch on every rank, and let split return this rank's micro-batches."
        )
    subject = with_outside(subject, given)
    trial = subject.control.agree(run_preflight(subject, given))
    layout = within_memory(subject, given, trial)
    notes = []
    if subject.reference is None:
        notes.append("The objective's count was trusted; pass reference= to check it too.")
    if trial.is_random:
        # With the same draws in every call, at least the weighting can be judged.
        subject = replace(subject, is_random=True, reference=None)
        layout = Layout(given.micro_batches, given.by_rank)
    elif len(layout.parts) > len(given.parts):
        notes.append(f"To save memory, the full batch was computed in {len(layout.parts)} parts.")
    subject, first, obstacle = _examine_twice(subject, layout, trial)
    verdict = complete(subject, layout, given, first)
    notes = notes if verdict.verdict != "fail" else []
    if (
        subject.wrap is None
        and dist.is_available()
        and dist.is_initialized()
        and dist.get_world_size() > 1
    ):
        notes.append("There are several ranks but no wrap=, so this one was checked on its own.")
    if obstacle:
        notes.append(f"It cannot run in float64, and was judged as it is: {obstacle}")
    return replace(verdict, notes=(*verdict.notes, *notes))


def _examine_twice(
    subject: Subject, layout: Layout, trial: Preflight
) -> tuple[Subject, Verdict, str | None]:
    """The same window twice in a row. Also returns why float64 could not be used, if so."""
    if (obstacle := trial.obstacle_to_float64) is None:
        try:
            return subject, examine(subject, [layout, layout]), None
        except StrategyRaisedError as error:
            if subject.control.size > 1:  # one rank may have left the others in a collective
                raise
            obstacle = str(error)
    subject = replace(subject, without_float64=trial.own_precision)
    return subject, examine(subject, [layout, layout]), obstacle


def _plain(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UnusableError(f"The model is a {type(model).__name__}, and has to be an nn.Module.")
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    if any(isinstance(each, (DistributedDataParallel, *sharded)) for each in model.modules()):
        raise UnusableError(
            "The model is wrapped already. Pass the plain one, and the wrapper as wrap=, "
            "for example wrap=DistributedDataParallel."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UnusableError("The model has lazy parameters. Run it once before the check.")
    if next(model.parameters(), None) is None:
        raise UnusableError("The model has no parameters.")
    return _torch.without_compile(model)


def _autocast_around_call(device: torch.device) -> Precision:
    if torch.is_autocast_enabled(device.type):
        return coarsest([torch.get_autocast_dtype(device.type)])
    return "fp32"


def _same_on_all_ranks(model: nn.Module, control: ControlGroup) -> nn.Module:
    if control.size > 1:
        tensors = (*model.parameters(), *model.buffers())
        fingerprint = math.fsum(
            each.detach().double().nan_to_num(0, 0, 0).sum() for each in tensors
        )
        if len(set(control.gather(fingerprint))) > 1:
            model = copy_of(model)
            control.share_weights(model)
    return model


@contextmanager
def _leaving_as_it_was(model: nn.Module, device: torch.device) -> Iterator[None]:
    # Set aside, so that they are safe from a strategy that reaches past the copy, and it shows.
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    for parameter, _ in gradients:
        parameter.grad = None
    try:
        with (
            keeping_random_state(device),
            torch.inference_mode(False),
            callers_autocast_off(device),
        ):
            yield
        if any(parameter.grad is not None for parameter, _ in gradients):
            raise UnusableError(NOT_THE_COPY)
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
