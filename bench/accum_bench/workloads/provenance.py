"""Digests of what a workload was made into. They show a change however its files were read."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accum_bench.results import digests
from accum_bench.results.schema import Source
from accum_bench.results.sources import Sources, package_probes
from accum_bench.workloads.recipe import RANDOM_PARTS, HeadRecipe, Recipe, StoredRecipe
from accum_impls.bench_api import attributes_of

_MODEL_FILES = ("config.json", "adapter_config.json", "*.safetensors", "*.bin", "*.index.json")
_DEPTH = 10
_EMPTY_CELL = CellType()


def sources_of(
    recipes: Mapping[str, Recipe], read: Iterable[Source] = (), packages: Iterable[str] = ()
) -> Sources:
    found, probes = list(read), dict(package_probes(packages))
    for name, recipe in recipes.items():
        if isinstance(recipe, StoredRecipe):
            found.append(Source(name=f"the batches of {name}", sha256=recipe.batches_sha256))
            found.append(Source(name=f"{RANDOM_PARTS} {name}", sha256=recipe.weights_sha256))
            continue
        # The ids and labels stand for the data, its columns and the tokenizer.
        head = (recipe.head, recipe.settings) if isinstance(recipe, HeadRecipe) else ""
        tokens = digests.of_bytes([f"{recipe.rows!r}{head}".encode()])
        found.append(Source(name=f"the tokenized rows of {name}", sha256=tokens))
        if isinstance(recipe.model, str):
            probes[f"the model of {name}"] = partial(_of_model, recipe.model)
            probes |= package_probes(["transformers"])
        else:
            shape = digests.of_bytes([recipe.model.model_dump_json().encode()])
            found.append(Source(name=f"the model of {name}", sha256=shape))
    return Sources(found, probes)


def of_batches(batches: Any) -> str:
    return digests.of_bytes(_chunks(batches, {}, _DEPTH, with_scalars=True))


def of_tensors(holder: Any) -> str:
    """Also of those that functions use, such as class weights. Counters and clocks are left out."""
    return digests.of_bytes(_chunks(holder, {}, _DEPTH, with_scalars=False))


def _of_model(source: str) -> str:
    path = Path(source)
    if not path.is_absolute():  # a hub name, whose launches load the cache's revision
        from huggingface_hub import try_to_load_from_cache

        if not isinstance(config := try_to_load_from_cache(source, "config.json"), str):
            return digests.MISSING
        path = Path(config).parent
    if not path.is_dir():
        return digests.of_path(path)
    return digests.of_files(path, (each for name in _MODEL_FILES for each in path.glob(name)))


def _chunks(value: Any, seen: dict[int, Any], depth: int, with_scalars: bool) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield f"{value.dtype} {value.shape}".encode()
        if not (value.is_meta or value.is_quantized or value.is_nested):
            dense = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
            flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
            yield flat.view(torch.uint8).numpy().data
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        if with_scalars or not isinstance(value, np.memmap):  # that is a whole data set
            yield f"{value.dtype} {value.shape}".encode() + value.tobytes()
    elif isinstance(value, str | bytes | int | float | np.generic | None):
        if with_scalars:
            yield ascii(value).encode()
    elif depth and id(value) not in seen:
        seen[id(value)] = value
        for member in _members(value):
            yield from _chunks(member, seen, depth - 1, with_scalars)


def _members(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [each for item in value.items() for each in item]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, FunctionType):
        if (value.__module__ or "").partition(".")[0] in ("torch", "accum_impls"):
            return []
        used = [value.__globals__.get(name) for name in value.__code__.co_names]
        cells = [each.cell_contents for each in value.__closure__ or () if each != _EMPTY_CELL]
        return [*used, *cells, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, type | ModuleType):
        return []
    return attributes_of(value)
