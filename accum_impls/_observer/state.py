"""Samples of the numbers that the script holds besides the trained weights, by their names."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import data

from .. import _torch

_SAMPLE = 128
_MOST_OBJECTS, _MOST_TENSORS = 30_000, 3000
_MOST_ITEMS = 500
_DEEPEST = 7  # not counting the modules inside a module
_ALIKE = 0.9
_SKIPPED = (
    *(str, bytes, int, type, type(None), ModuleType),
    *(torch.optim.Optimizer, data.Dataset, data.DataLoader),
)
_MODULE_FIELDS = set(vars(nn.Module()))
_WRAPPED = ("module", "_orig_mod")  # one run may have a wrapper where the other has none


def snapshot(parameters: Iterable[Tensor], frames: Iterable[FrameType]) -> dict[str, Any]:
    """`entries` has each path's kind, shape and norm, in the order of the rows of `samples`."""
    trained = {id(each): each for each in parameters}
    by_shape = defaultdict[Any, list[Tensor]](list)
    for each in trained.values():
        if _is_readable(each) and each.numel() >= 16:
            by_shape[each.shape].append(_sample(each))
    entries: dict[str, tuple[str, list[int], float | None]] = {}
    samples = []
    for path, kind, value in islice(_numbers(set(trained), frames), _MOST_TENSORS):
        if path not in entries:
            samples.append(_sample(value))
            if kind == "tensor" and _is_near(samples[-1], by_shape.get(value.shape)):
                kind = "weights"
            entries[path] = (kind, list(value.shape), _norm(value))
    return {"entries": entries, "samples": torch.stack(samples) if samples else None}


def _numbers(seen: set[int], frames: Iterable[FrameType]) -> Iterator[tuple[str, str, Tensor]]:
    """Breadth first, so that each gets its shortest name. Modules go before their tensors."""
    pending = deque(_variables(frames))
    loose = []
    for _ in range(_MOST_OBJECTS):
        if not pending:
            break
        path, value, depth = pending.popleft()
        kind = type(value)  # isinstance would ask a proxy for its class
        if issubclass(kind, (float, Tensor)) or _is_a_small_array(value):
            loose.append((path, value))
        elif not issubclass(kind, _SKIPPED) and id(value) not in seen:
            seen.add(id(value))
            if issubclass(kind, nn.Module):
                yield from _of_a_module(path, value, seen)
                children = _torch.own_modules(value).items()
                pending += ((_joined(path, name), each, depth) for name, each in children)
            if depth < _DEEPEST:
                pending += ((name, each, depth + 1) for name, each in _parts(path, value))
    for path, value in loose:
        if not isinstance(value, Tensor):
            numbers = torch.tensor(
                value if isinstance(value, float) else value.tolist(), device="cpu"
            )
            yield path, "tensor" if numbers.numel() > 1 else "number", numbers
        elif id(value) not in seen and _is_readable(value):
            seen.add(id(value))
            yield path, "tensor" if value.numel() > 1 else "number", value


def _variables(frames: Iterable[FrameType]) -> Iterator[tuple[str, Any, int]]:
    scopes: dict[str, Any] = {}
    for frame in frames:
        if frame.f_locals is not frame.f_globals:
            scopes[f"{frame.f_code.co_name}()."] = frame.f_locals
        if "-packages" not in frame.f_code.co_filename:
            module = frame.f_globals.get("__name__", "__main__")
            scopes.setdefault("" if module.endswith("main__") else f"{module}.", frame.f_globals)
    for prefix, scope in reversed(scopes.items()):
        for name, value in list(scope.items()):
            if not name.startswith("__"):
                yield prefix + name, value, 0


def _of_a_module(path: str, module: Any, seen: set[int]) -> Iterator[tuple[str, str, Tensor]]:
    parameters = _torch.own_parameters(module)
    for name, each in (*parameters.items(), *_torch.own_buffers(module).items()):
        if each is not None and id(each) not in seen and _is_readable(each):
            seen.add(id(each))
            kind = "buffer" if _torch.is_saved_buffer(module, name) else "tensor"
            yield f"{path}.{name}", "weights" if name in parameters else kind, each


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        for key, each in list(islice(dict.items(value), _MOST_ITEMS)):
            if isinstance(key, str):
                yield f"{path}[{key!r}]", each
    elif kind in (list, tuple, deque):
        if len(value) <= _MOST_ITEMS or issubclass(type(value[0]), Tensor):
            for index, each in enumerate(list(islice(value, _MOST_ITEMS))):
                yield f"{path}[{index}]", each
    elif kind is FunctionType:
        if "-packages" not in value.__code__.co_filename:
            for number, cell in enumerate(value.__closure__ or ()):
                with contextlib.suppress(ValueError):  # an empty cell
                    yield f"{path}().{value.__code__.co_freevars[number]}", cell.cell_contents
    elif kind.__dictoffset__:
        own = _MODULE_FIELDS if issubclass(kind, nn.Module) else ()
        for name, each in list(object.__getattribute__(value, "__dict__").items()):
            if name not in own:
                yield _joined(path, name), each


def _joined(path: str, name: str) -> str:
    return path if name in _WRAPPED else f"{path}.{name}"


def _is_a_small_array(value: Any) -> bool:
    is_array = type(value).__name__ == "ndarray" and type(value).__module__ == "numpy"
    return is_array and value.dtype.char in "fd" and 0 < value.size <= 4096


def _is_readable(tensor: Any) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) or type(tensor).__name__ == "DTensor"
    if not is_plain or tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        return False
    if not (tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel()):
        return False
    # FSDP2 frees a gathered parameter's storage, and keeps the tensor.
    return hasattr(tensor, "placements") or tensor.untyped_storage().nbytes() > 0


def _sample(tensor: Any) -> Tensor:
    """Its first elements. A shard may have too few, and the rest is then not a number."""
    local = tensor.detach()
    local = local.to_local() if hasattr(local, "placements") else local
    while local.dim() > 1 and local[:1].numel() >= _SAMPLE:
        local = local[0]
    first = torch.atleast_1d(local)[:_SAMPLE].flatten()[:_SAMPLE]
    sample = torch.full((_SAMPLE,), torch.nan, dtype=torch.float32, device="cpu")
    sample[: len(first)] = first
    return sample


def _norm(tensor: Any) -> float | None:
    """It shows a change beyond the sample, as in a queue or a codebook."""
    if hasattr(tensor, "placements") or tensor.numel() > 2**24:
        return None
    return torch.linalg.vector_norm(tensor.detach()).item()


def _is_near(sample: Tensor, others: list[Tensor] | None) -> bool:
    if not others:
        return False
    alike = torch.cosine_similarity(torch.stack(others).nan_to_num(), sample.nan_to_num()[None])
    return bool(alike.max() > _ALIKE)
