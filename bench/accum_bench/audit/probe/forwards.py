"""Notes the rows that go into each outermost module, once a gradient comes back through it."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from .fingerprints import countable, fingerprint, rows_of, starts_of, tensors_in
from .patches import Function, around
from .position import being, position
from .precision import widened
from .progress import is_planned
from .settings import mark
from .switches import switch_off_dropping_layers
from .windows import state_now, windows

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


def note_start() -> None:
    """What a window finds when it begins, to compare with what its step finds."""
    taken = None
    for window in windows():
        if window.at_start is None and is_planned(window.steps + 1) and window.is_ready():
            taken = taken or state_now()
            window.at_start = {"weights": window.weights(), "state": taken}


def on_gradient(outputs: list[Tensor], kind: str, entry: dict[str, Any]) -> None:
    """Evaluation without no_grad calls the model too, and its rows are not the step's."""
    waiting = [entry]

    def arrive(_: Tensor) -> None:
        if waiting and position.running_pass is not None:
            position.running_pass[kind].append(waiting.pop())
            if kind == "forwards":
                position.unused_rows -= entry["rows"] or 0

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
    is_watched = torch.is_grad_enabled() and position.is_watched
    entry = _describe(module, args, kwargs) if is_watched else None
    with being(in_forward=True, draws_in_scope=Counter()):
        output = original(module, *args, **kwargs)
    if entry is not None:
        held = output if list(tensors_in(output)) else getattr(output, "__dict__", None)
        outputs = [each for _, each in tensors_in(held) if each.grad_fn is not None]
        on_gradient(outputs[:_MOST_OUTPUTS], "forwards", entry)
        if outputs and entry["rows"]:
            position.unused_rows += entry["rows"]
            _await_row_gradients(outputs[:_MOST_OUTPUTS], entry)
    return output


def _await_row_gradients(outputs: list[Tensor], entry: dict[str, Any]) -> None:
    """The length of each row's gradient, which shows the rows that another run treats otherwise."""

    def arrive(gradient: Tensor | None) -> None:
        if type(gradient) is Tensor and gradient.layout == torch.strided:
            by_row = gradient.detach().reshape(len(gradient), -1)
            entry["row_gradients"] = torch.linalg.vector_norm(by_row, dim=1).tolist()

    for output in outputs:
        if not output.is_nested and output.shape[:1] == (entry["rows"],):
            output.register_hook(arrive)
            return


def _describe(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    name = type(module).__name__.removeprefix("FSDP")
    if id(module) not in _models:
        prefix = f"{name}." if parameter_names else ""
        _models.add(id(module))
        for path, parameter in module.named_parameters():
            parameter_names.setdefault(id(parameter), prefix + path)
    if not position.awaits_backward:
        position.awaits_backward, _random_state[:] = True, [_generator_states()]
    note_start()
    inputs = list(tensors_in({**dict(enumerate(args)), **kwargs}, name))
    for _, each in inputs[:1]:
        if (whole := each._base) is not None and whole.shape[1:] == each.shape[1:] and whole.dim():
            position.note_data_size(len(whole))
    prints = fingerprint(inputs)
    widths = [each.shape[-1] for _, each in inputs if each.dim() == 2]
    return {
        "model": id(module),
        "has_weights": next(module.parameters(), None) is not None,
        "row_gradients": [],
        "rows": rows_of(inputs) if prints else None,
        "width": widths[0] if widths else 0,
        "prints": prints,
        "starts": starts_of(inputs),
        "counts": countable(inputs),
    }


def _generator_states() -> list[Any]:
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    return [each.get_state().tolist() for each in generators]
