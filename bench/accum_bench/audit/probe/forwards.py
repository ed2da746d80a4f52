"""Notes the rows that go into each outermost module, once a gradient comes back through it."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from .fingerprints import countable, fingerprint, rows_of, starts_of, tensors_in
from .patching import Function, around
from .position import being, position
from .precision import widened
from .settings import mark
from .switches import switch_off_dropping_layers

# One run may have these where the other has none.
_WRAPPERS = {"DistributedDataParallel", "OptimizedModule", "LightningModule", "_FabricModule"}
_UNSUPPORTED = {"FullyShardedDataParallel": "FSDP1", "DeepSpeedEngine": "DeepSpeed"}
_MOST_OUTPUTS = 8

parameter_names: dict[int, str] = {}
_models: set[int] = set()
_random_state: list[list[bytes]] = []


def install() -> None:
    around(nn.Module, "_call_impl")(_call)


def end_forward_passes() -> None:
    """Catches the draws that the probe has no replacement for."""
    if position.awaits_backward and _random_state != [_generator_states()]:
        mark("saw-late_draws")
    position.awaits_backward = False


def on_gradient(outputs: list[Tensor], kind: str, entry: dict[str, Any]) -> None:
    """Evaluation without no_grad calls the model too, and its rows are not the step's."""
    waiting = [entry]

    def arrive(_: Tensor) -> None:
        if waiting and position.running_pass is not None:
            position.running_pass[kind].append(waiting.pop())

    for output in outputs:
        output.register_hook(arrive)


def _call(original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if position.in_forward or position.in_loader or position.running_pass is not None:
        return original(module, *args, **kwargs)
    kinds = {kind.__name__ for kind in type(module).__mro__}
    for kind in kinds & _UNSUPPORTED.keys():
        mark(f"unsupported-{_UNSUPPORTED[kind]}")
    if kinds & _WRAPPERS:
        return original(module, *args, **kwargs)
    args, kwargs = tuple(map(widened, args)), {name: widened(each) for name, each in kwargs.items()}
    switch_off_dropping_layers(module)
    entry = _describe(module, args, kwargs) if torch.is_grad_enabled() else None
    buffers = _versions_of_buffers(module) if entry else []
    with being(in_forward=True, draws_in_scope=Counter()):
        output = original(module, *args, **kwargs)
    if any(each._version != version for each, version in buffers):
        mark("saw-moving_buffers")
    if entry is not None:
        held = output if list(tensors_in(output)) else getattr(output, "__dict__", None)
        outputs = [each for _, each in tensors_in(held) if each.grad_fn is not None]
        on_gradient(outputs[:_MOST_OUTPUTS], "forwards", entry)
    return output


def _describe(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    name = type(module).__name__.removeprefix("FSDP")
    if id(module) not in _models:
        prefix = f"{name}." if parameter_names else ""
        _models.add(id(module))
        for path, parameter in module.named_parameters():
            parameter_names.setdefault(id(parameter), prefix + path)
    if not position.awaits_backward:
        position.awaits_backward, _random_state[:] = True, [_generator_states()]
    inputs = list(tensors_in({**dict(enumerate(args)), **kwargs}, name))
    prints = fingerprint(inputs)
    widths = [each.shape[-1] for _, each in inputs if each.dim() == 2]
    return {
        "model": id(module),
        "rows": rows_of(inputs) if prints else None,
        "width": widths[0] if widths else 0,
        "prints": prints,
        "starts": starts_of(inputs),
        "counts": countable(inputs),
    }


def _versions_of_buffers(module: nn.Module) -> list[tuple[Tensor, int]]:
    return [(each, each._version) for each in module.buffers() if not each.is_inference()]


def _generator_states() -> list[Any]:
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    return [each.get_state().tolist() for each in generators]
