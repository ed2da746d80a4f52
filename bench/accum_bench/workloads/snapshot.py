"""Makes a workload's weights and batches once, and stores them for the ranks."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accum_bench.data.rows import window_rows
from accum_bench.errors import InputError
from accum_bench.results.schema import Workload
from accum_bench.suites.suite import BuiltinModel, Suite
from accum_bench.workloads import parts, provenance
from accum_bench.workloads.rebatch import windows_from
from accum_bench.workloads.recipe import StoredRecipe, TextRecipe
from accum_bench.workloads.tasks import BUILT_IN
from accum_impls import Objective, split
from accum_impls.bench_api import counts_in, member, quote, tensors_in

Windows = dict[int, list[Any]]  # for each batch size


def store_task(
    name: str, text: Workload, recipe: TextRecipe, suite: Suite, file: Path
) -> tuple[Workload, StoredRecipe]:
    shape = recipe.model
    assert isinstance(shape, BuiltinModel)
    built = parts.build(name, shape)
    windows = {
        size: [
            BUILT_IN[name].collate(window_rows(recipe.rows, size, window), shape)
            for window in range(suite.steps)
        ]
        for size in _sizes(suite)
    }
    update = _facts(built, windows) | {"name": f"{name} on {text.data}", "head_parameters": 0}
    return text.model_copy(update=update), _store(name, shape, built, windows, file)


def store_users(source: str, suite: Suite, file: Path) -> tuple[Workload, StoredRecipe]:
    built = parts.build(source, suite.builtin_model)
    windows: Windows = {}
    batches, rows_read = built.batches, 0
    try:
        # The largest first, so that an iterator is read only once.
        for size in _sizes(suite):
            windows[size], rows = windows_from(batches, size, suite.steps)
            rows_read = max(rows_read, rows)
            if hasattr(batches, "__next__"):
                batches = windows[size]
        recipe = _store(source, suite.builtin_model, built, windows, file)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    except Exception as error:
        raise InputError(
            f"{source}: reading and counting its batches raised {quote(error)}"
        ) from error
    digest = hashlib.sha256()
    for tensor in tensors_in(windows):
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    name = Path(source).name
    workload = Workload(
        name=name,
        model=type(built.model).__name__,
        data=name,
        data_sha256=digest.hexdigest(),
        rows_read=rows_read,
        rows_used=rows_read,
        **_facts(built, windows),
    )
    return workload, recipe


def attention_mask_of(batch: Any) -> Tensor | None:
    mask = member(batch, "attention_mask")
    return mask if isinstance(mask, Tensor) and mask.ndim in (2, 3) else None


def counts_by_row(objective: Any, batch: Any) -> list[list[float]]:
    """A list for each term. A loss of the whole batch counts rows."""
    rows = split(batch, 1)
    if not isinstance(objective, Objective):
        return [[1] * len(rows)]
    counts = [counts_in(objective.count(row)) for row in rows]
    return [[each.get(name, 0) for each in counts] for name in sorted(set().union(*counts))]


def _sizes(suite: Suite) -> list[int]:
    return sorted({size for sweep in suite.sweeps for size in sweep.batch}, reverse=True)


def _facts(built: parts.Parts, windows: Windows) -> dict[str, Any]:
    has_mask = all(attention_mask_of(b) is not None for each in windows.values() for b in each)
    return {
        "loss": "sums" if isinstance(built.objective, Objective) else "whole_batch",
        "unit": "tokens" if has_mask else "rows",
        "parameters": sum(each.numel() for each in built.model.parameters()),
    }


def _store(
    source: str, shape: BuiltinModel, built: parts.Parts, windows: Windows, file: Path
) -> StoredRecipe:
    row_counts = {
        size: [list(zip(*counts_by_row(built.objective, b), strict=True)) for b in each]
        for size, each in windows.items()
    }
    torch.save((built.model.state_dict(), windows), file)
    return StoredRecipe(
        source=source,
        shape=shape,
        file=file,
        row_counts=row_counts,
        batches_sha256=provenance.of_batches([windows, row_counts, shape]),
        weights_sha256=provenance.of_tensors(
            [
                built.model.state_dict(),
                list(built.model.buffers()),
                built.objective,
                built.reference,
            ]
        ),
    )
