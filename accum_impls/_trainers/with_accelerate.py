"""Accelerate has no hooks, so its methods are wrapped on the one Accelerator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch.distributed as dist
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from torch import Tensor

from accum_impls._trainers.accumulator import Accumulator
from accum_impls._trainers.factors import Division
from accum_impls._trainers.job import Job, MicroBatch, Options
from accum_impls._trainers.with_deepspeed import correcting_the_step

_BEFORE_THE_STEP = ("clip_grad_norm_", "clip_grad_value_", "unscale_gradients")
_IN_ACCUMULATE = "Put each micro-batch, with one backward pass, in accelerator.accumulate(model)."
_AT_THE_END = (
    "Clear it after optimizer.step(), and clip it with accelerator.clip_grad_norm_ only if "
    "accelerator.sync_gradients."
)


def install(accelerator: Any, options: Options) -> None:
    require_data_parallel(accelerator)
    _Loop(accelerator, options)


def require_data_parallel(accelerator: Any) -> None:
    kind, config = accelerator.distributed_type, getattr(accelerator, "parallelism_config", None)
    if kind in ("MEGATRON_LM", "XLA") or getattr(config, "non_data_parallel_size", 1) > 1:
        raise ValueError(
            "make_exact works under DDP, FSDP and DeepSpeed ZeRO, and not with XLA, Megatron, or "
            "tensor, context or sequence parallelism."
        )


def ranks_of(accelerator: Any) -> int:
    """On a CPU, Accelerate does not know of the ranks that DeepSpeed averages over."""
    is_deepspeed = accelerator.distributed_type == "DEEPSPEED" and dist.is_initialized()
    return dist.get_world_size() if is_deepspeed else accelerator.num_processes


def engine_of(accelerator: Any) -> Any:
    return getattr(getattr(accelerator, "deepspeed_engine_wrapped", None), "engine", None)


def divisor_of(accelerator: Any, options: dict[str, Any]) -> int:
    """What `accelerator.backward(loss, **options)` divides by."""
    if (engine := engine_of(accelerator)) is None:
        return accelerator.gradient_accumulation_steps
    return engine.gradient_accumulation_steps() if options.get("scale_wrt_gas", True) else 1


def run_backward(
    accelerator: Any, accumulator: Accumulator, backward: Callable[[], Any], is_last: bool
) -> None:
    """Of a loss from `accumulator.add`. The last one's window has been finished."""
    engine = engine_of(accelerator) if is_last else None
    with nullcontext() if engine is None else correcting_the_step(engine, accumulator):
        backward()
    if is_last:
        accumulator.correct()
    else:
        accumulator.note_gradient()


class _Batches:
    """What the prepared loaders give. Their classes are watched, since resuming makes new ones."""

    latest: Any = None
    given = 0

    @classmethod
    def watch(cls) -> None:
        for kind in (DataLoaderShard, DataLoaderDispatcher):
            if not hasattr(kind.__iter__, "notes_batches"):
                kind.__iter__ = cls._noting(kind.__iter__)

    @classmethod
    def _noting(cls, iterate: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
        @wraps(iterate)
        def noting(loader: Any) -> Iterator[Any]:
            for batch in iterate(loader):
                cls.latest, cls.given = batch, cls.given + 1
                yield batch
            cls.latest = None

        vars(noting)["notes_batches"] = True
        return noting


class _Loop:
    """A window ends where `accumulate` says. In a loop without that, it ends at the step."""

    def __init__(self, accelerator: Any, options: Options) -> None:
        self._accelerator, self._count = accelerator, options.count
        job = Job(
            lambda: accelerator._models,
            lambda: accelerator._optimizers,
            ranks_of(accelerator),
            is_sharded=accelerator.distributed_type in ("DEEPSPEED", "FSDP"),
        )
        self._accumulator = Accumulator(job, options.separate_terms)
        self._passes_in_block: int | None = None
        self._longest = 1
        self._is_manual = self._has_held_back = False
        self._given_at_last_pass = self._used = _Batches.given
        _Batches.watch()
        accelerator.backward = partial(self._backward, accelerator.backward)
        accelerator.accumulate = partial(self._accumulate, accelerator.accumulate)
        accelerator.free_memory = partial(self._starting_again, accelerator.free_memory)
        accelerator.join_uneven_inputs = _refuse_uneven_inputs
        for name in _BEFORE_THE_STEP:
            setattr(accelerator, name, self._ending_a_window(getattr(accelerator, name)))

    @contextmanager
    def _accumulate(self, accumulate: Callable[..., Any], *models: Any) -> Iterator[None]:
        self._passes_in_block, self._is_manual = 0, False
        try:
            with accumulate(*models):
                yield
        except BaseException:
            self._accumulator.clear()
            raise
        finally:
            self._passes_in_block = None
        if self._accelerator.sync_gradients and len(self._accumulator):
            self._end_the_window()  # its last micro-batch was skipped, and so was the step

    def _backward(self, backward: Callable[..., Any], loss: Tensor, **options: Any) -> None:
        accelerator, accumulator = self._accelerator, self._accumulator
        self._require_a_known_loop()
        divisor, syncs = divisor_of(accelerator, options), accelerator.sync_gradients
        self._is_manual = self._passes_in_block is None and engine_of(accelerator) is None
        is_last = syncs and (not self._is_manual or self._has_held_back)
        self._has_held_back = not syncs
        if len(accumulator):
            accumulator.require_an_intact_gradient(_AT_THE_END)
        else:
            accumulator.require_no_gradient(f"{_IN_ACCUMULATE} {_AT_THE_END}")
        batch = self._fresh_batch()
        count = None if self._count is None else self._count(batch)
        # A loop that accumulates by itself shows its k only at its first step.
        k = max(divisor, self._longest, 2) if self._is_manual else divisor
        weighted = accumulator.add(loss, MicroBatch(batch, Division(k, divisor), divisor, count))
        if is_last:
            self._finish()
        run_backward(accelerator, accumulator, partial(backward, weighted, **options), is_last)

    def _require_a_known_loop(self) -> None:
        optimizers = self._accelerator._optimizers
        if not optimizers or self._accelerator.has_lomo_optimizer:
            raise ValueError(
                "make_exact needs an optimizer that has gone through accelerator.prepare, and that "
                "steps after the backward pass."
            )
        for each in optimizers:
            if not hasattr(each.step, "ends_a_window"):
                each.step = _as_a_method(self._ending_a_window(each.step), each)
        if self._passes_in_block is not None:
            self._passes_in_block += 1
            if self._passes_in_block > 1:
                raise ValueError(
                    "One micro-batch called accelerator.backward twice, and make_exact cannot tell "
                    "which optimizer each loss is for. Add the losses, and call it once."
                )

    def _fresh_batch(self) -> Any:
        is_fresh = _Batches.given > self._given_at_last_pass and _Batches.latest is not None
        self._given_at_last_pass = _Batches.given
        if self._count is not None and not is_fresh:
            raise ValueError(
                "count= is given the batch that a prepared loader has just yielded, and there is "
                "none. Pass the loader through accelerator.prepare, and do not read it ahead."
            )
        return _Batches.latest if is_fresh else None

    def _finish(self) -> None:
        accumulator, division = self._accumulator, None
        self._used += len(accumulator)
        if self._is_manual:
            if len(accumulator) > 1 and self._used > _Batches.given:
                accumulator.refuse(
                    "A step had more backward passes than batches from a prepared loader, so they "
                    f"may be several losses of one micro-batch. {_IN_ACCUMULATE}"
                )
            self._longest = max(self._longest, len(accumulator))
            divisor = self._accelerator.gradient_accumulation_steps
            division = Division(max(self._longest, divisor), divisor, is_up_to_the_user=True)
        accumulator.finish(division)

    def _end_the_window(self) -> None:
        self._accumulator.require_an_intact_gradient(_AT_THE_END)
        self._finish()
        self._accumulator.correct()

    def _ending_a_window(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def ending(*args: Any, **kwargs: Any) -> Any:
            is_open = len(self._accumulator) and engine_of(self._accelerator) is None
            if is_open and self._accelerator.sync_gradients:
                self._end_the_window()
            return method(*args, **kwargs)

        vars(ending)["ends_a_window"] = True
        return ending

    def _starting_again(self, free_memory: Callable[..., Any], *objects: Any) -> Any:
        self._accumulator.clear()
        return free_memory(*objects)


def _as_a_method(function: Callable[..., Any], owner: Any) -> MethodType:
    """A scheduler that is made later asks `step` for its `__func__`."""
    return MethodType(wraps(function)(lambda _, *args, **kwargs: function(*args, **kwargs)), owner)


def _refuse_uneven_inputs(*_: Any, **__: Any) -> None:
    raise ValueError(
        "make_exact needs the same number of micro-batches on each rank. Leave even_batches on, "
        "in place of join_uneven_inputs."
    )
