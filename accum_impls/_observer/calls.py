"""The script's calls of its models, and the epochs of its loaders."""

import contextlib
import inspect
from collections import Counter, deque
from collections.abc import Callable
from types import CodeType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from .. import _torch
from .._containers import tensors_in
from . import source
from .graph import CALL, Call, ends_of_calls
from .patches import Function

_MOST_CALLS, _MOST_OUTPUTS = 4096, 64


class Calls:
    def __init__(self, on_call: Callable[[nn.Module], None]) -> None:
        self.is_paused = False  # during backward, where a checkpoint calls them again
        self.sharded: WeakSet[nn.Module] = WeakSet()  # FSDP's units
        self.recent: deque[Call] = deque(maxlen=_MOST_CALLS)
        self._on_call = on_call
        self._models: WeakSet[nn.Module] = WeakSet()
        self._outermost: nn.Module | None = None
        self._trains = self._has_run_a_layer = False
        self._batch_norm: str | None = None

    def call(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.is_paused:
            return original(module, *args, **kwargs)
        if self._outermost is None:
            return self._call_outermost(original, module, args, kwargs)
        self._has_run_a_layer = True
        if self._trains and self._batch_norm is None:
            self._note_batch_norm(module, self._outermost)
        return original(module, *args, **kwargs)

    def take_batch_norm(self) -> str | None:
        found, self._batch_norm = self._batch_norm, None
        return found

    def take_unused(self) -> int:
        """Calls of a model that is being trained, whose results no backward pass has used."""
        calls, self.recent = self.recent, deque(maxlen=_MOST_CALLS)
        trained = {each.module for each in calls if each.is_reached}
        return sum(each.module in trained and not each.is_reached for each in calls)

    def _call_outermost(self, original: Function, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._trains = torch.is_grad_enabled()
        if self._trains:
            self._meet(module)
        # DDP may be called only to sync, and then runs none of its layers.
        self._outermost, self._has_run_a_layer = module, not _torch.own_modules(module)
        try:
            output = original(module, *args, **kwargs)
        finally:
            self._outermost = None
        if self._trains and next(module.parameters(), None) is not None:
            with contextlib.suppress(Exception):  # then the rows are unknown
                self._describe(module, [kwargs.get("input_ids"), *args, kwargs], output)
        return output

    def _meet(self, model: nn.Module) -> None:
        self._on_call(model)
        self._note_batch_norm(model, model)
        if model not in self._models:
            self._models.add(model)
            self.sharded |= WeakSet(each for each in model.modules() if _torch.is_fsdp(each))
        for each in model.modules() if _torch.is_compiled(model) else ():  # whose calls are unseen
            self._note_batch_norm(each, model)

    def _note_batch_norm(self, layer: Any, model: nn.Module) -> None:
        if _torch.is_batch_norm(layer) and (layer.training or layer.running_mean is None):
            path = next((name for name, each in model.named_modules() if each is layer), "")
            self._batch_norm = self._batch_norm or f"{path} ({type(layer).__name__})".strip()

    def _describe(self, module: nn.Module, inputs: Any, output: Any) -> None:
        nodes: list[Any] = [
            each.grad_fn for each in tensors_in(output, 1) if each.grad_fn is not None
        ]
        given = [each for each in tensors_in(inputs, 2) if each.dim() and not each.is_nested]
        data = [each for each in given if each.grad_fn is None and each.numel()]
        shapes = [tuple(each.shape) for each in data]
        summed = data[0].detach().sum() if data and type(data[0]) is Tensor else None
        call = Call(
            id(module), shapes, shapes[0][0] if shapes else 0, summed, inputs[0] is not None
        )
        if summed is not None and data[0].dtype == torch.float32 and data[0].dim() > 1:
            call.is_centred = _is_centred(data[0].detach().flatten(1))
        for node in nodes[:_MOST_OUTPUTS]:
            node.metadata.setdefault(CALL, call)
            ends_of_calls.add(type(node))
        if nodes and module.training and self._has_run_a_layer:
            self.recent.append(call)


def _is_centred(rows: Tensor) -> Tensor:
    sums, noise = rows.sum(1), 1e-5 * torch.linalg.vector_norm(rows)
    return (sums.sum().abs() < noise) & (sums.abs().max() > 1000 * noise)


class Epochs:
    """An epoch starts where a `for` in the training loop's own function starts its loader anew.

    A generator or a second line that restarts the loader makes an endless stream on purpose.
    """

    def __init__(self) -> None:
        self.batches: int | None = None
        self._starts: Counter[tuple[CodeType, int]] = Counter()
        self._has_trained = False

    def start(self, original: Function, loader: Any) -> Any:
        frame = next(source.frames(), None)
        if frame is not None and torch.is_grad_enabled():
            place = frame.f_code, frame.f_lineno
            if not self._has_trained:
                self._starts.clear()
                with contextlib.suppress(Exception):  # a stream has no length
                    self.batches = len(loader)
            is_a_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
            if not is_a_generator and (place in self._starts or not self._has_trained):
                self._starts[place] += 1
        return original(loader)

    def current(self) -> int:
        self._has_trained = True
        running = {frame.f_code for frame in source.frames()}
        return sum(count for (code, _), count in self._starts.items() if code in running)
