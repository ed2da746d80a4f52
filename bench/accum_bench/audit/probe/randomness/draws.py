"""Makes torch's draws for a batch the same however the batch is split."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..patches import Function, argument, around
from ..position import key_of, place_of_call, position
from ..settings import mark, settings
from .row_noise import bits_for, uniform

# From a draw's arguments: the tensor to fill, and how random bits become its values.
_Plan = tuple[Tensor, Callable[[Tensor], Tensor]]
_permutations: Counter[tuple[str, int, bool]] = Counter()


def install() -> None:
    from torch.utils import _device

    _device._device_constructors()  # it caches these functions, and has to have the real ones
    torch.manual_seed(0)
    around(torch, "seed")(lambda _: torch.manual_seed(0).initial_seed())
    around(torch, "randperm")(_permutation)
    plans: list[tuple[Any, str, Callable[..., _Plan | None]]] = [
        (torch, "rand", lambda *a, **k: (torch.empty(*a, **k), uniform)),
        (torch, "randn", lambda *a, **k: (torch.empty(*a, **k), _normal)),
        (torch, "rand_like", lambda *a, **k: (torch.empty_like(*a, **k), uniform)),
        (torch, "randn_like", lambda *a, **k: (torch.empty_like(*a, **k), _normal)),
        (torch, "randint", _integers),
        (torch, "randint_like", _integers_like),
        (torch, "normal", _normal_around),
        (torch, "bernoulli", _coins),
        (torch, "multinomial", _choices),
        (Tensor, "bernoulli", _coins),
        (Tensor, "multinomial", _choices),
        (Tensor, "bernoulli_", lambda self, p=0.5: (self, lambda bits: uniform(bits) < p)),
        (Tensor, "normal_", lambda self, mean=0, std=1: (self, lambda b: mean + std * _normal(b))),
        (Tensor, "uniform_", _between),
        (Tensor, "exponential_", lambda self, lambd=1: (self, lambda b: -uniform(b).log() / lambd)),
    ]
    for owner, name, plan in plans:
        around(owner, name)(_by_rows(name, plan))


def _is_for_a_batch() -> bool:
    return (position.has_optimizer or position.in_loader) and position.sample is None


def _by_rows(kind: str, plan: Callable[..., _Plan | None]) -> Function:
    def draw(original: Function, *args: Any, **kwargs: Any) -> Tensor:
        if not _is_for_a_batch():
            return original(*args, **kwargs)
        position.draws_indices |= kind in ("randint", "multinomial") and not position.in_forward
        options = {name: value for name, value in kwargs.items() if name != "generator"}
        try:
            planned = plan(*args, **options)
        except TypeError:  # a form that is not known here, or one that torch will refuse
            planned = None
        if planned is not None and type(planned[0]) is Tensor and not planned[0].is_complex():
            result, values = planned
            shape = tuple(result.shape)
            whole_window = (settings().accum_steps, settings().micro_batch)
            if kind == "randint" and shape == whole_window:
                shape = (result.numel(),)
            if (bits := bits_for(kind, shape, result.device)) is not None:
                result.detach().copy_(values(bits.reshape(result.shape)).detach())
                return result
        position.note_draw()
        return original(*args, **kwargs)

    return draw


def _normal(bits: Tensor) -> Tensor:
    return torch.special.ndtri(uniform(bits))


def _between(self: Tensor, low: float = 0, to: float = 1) -> _Plan:
    return self, lambda bits: low + (to - low) * uniform(bits)


def _range(args: tuple[Any, ...], options: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    bounds = [*args, *(options.pop(name) for name in ("low", "high") if name in options)]
    low, high = map(int, [0, *bounds][-2:])
    if high <= low:
        raise TypeError
    return lambda bits: low + bits % (high - low)


def _integers(*args: Any, **options: Any) -> _Plan:
    size, bounds = (options.pop("size"), args) if "size" in options else (args[-1], args[:-1])
    values = _range(bounds, options)
    return torch.empty(size, **{**options, "dtype": options.get("dtype") or torch.int64}), values


def _integers_like(input: Tensor, *bounds: Any, **options: Any) -> _Plan:
    values = _range(bounds, options)
    return torch.empty_like(input, **options), values


def _normal_around(mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> _Plan:
    result = (
        torch.empty_like((mean + std).detach()) if size is None else torch.empty(size, **options)
    )
    return result, lambda bits: mean + std * _normal(bits)


def _coins(input: Tensor, p: float | None = None) -> _Plan:
    return torch.empty_like(input), lambda bits: uniform(bits) < (input if p is None else p)


def _choices(input: Tensor, num_samples: int, replacement: bool = False) -> _Plan | None:
    if num_samples > 1 and not replacement:
        return None
    result = input.new_empty((*input.shape[:-1], num_samples), dtype=torch.int64)

    def values(bits: Tensor) -> Tensor:
        edges = input.detach().double().cumsum(-1)
        return torch.searchsorted(edges, uniform(bits).double() * edges[..., -1:])

    return result, values


def _permutation(original: Function, *args: Any, **kwargs: Any) -> Tensor:
    """`randperm(n)[:rows]` goes on through one order for the whole step."""
    position.note_shuffle(size := argument(args, kwargs, 0, "n", 0))
    if not _is_for_a_batch() or kwargs.get("generator") is not None or "out" in kwargs:
        return original(*args, **kwargs)
    if size in settings().row_counts:
        mark("saw-late_draws")  # mixup: the fingerprint does not show which rows are paired
        return original(*args, **kwargs)
    position.draws_indices |= position.steps == 1
    key = (place_of_call(), position.steps, torch.is_grad_enabled())
    order = original(size, generator=torch.Generator().manual_seed(key_of(key)), device="cpu")
    order = order.roll(-_permutations[key] * settings().micro_batch)
    _permutations[key] += 1
    return order.to(kwargs.get("device") or torch.empty(0).device, kwargs.get("dtype"))
