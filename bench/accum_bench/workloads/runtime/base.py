"""What a rank needs of a workload. kinds.py finds the one for a recipe."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from accum_bench.results.schema import Piece
from accum_impls.bench_api import Precision, copy_of_batch, map_tensors


class Work(Protocol):
    """A row is whatever `rows` returns and `collate` takes."""

    def build_model(self) -> nn.Module: ...

    def rows(self, batch: int, window: int) -> list[Any]: ...

    def few_rows(self) -> list[Any]:
        """For a step that only has to run."""
        ...

    def collate(self, rows: list[Any]) -> Any: ...

    def micro_batches(self, rows: list[Any], size: int, rank: int, ranks: int) -> list[Any]:
        """What a data loader would hand this rank, on the CPU."""
        ...

    def objective(self, strategy: str, ranks: int, precision: Precision) -> Any: ...

    def mean_loss(
        self, rows: list[Any], device: torch.device, precision: Precision
    ) -> Callable[[nn.Module], Tensor]:
        """For the oracle: the loss of these rows as one batch."""
        ...

    def split_and_whole(
        self, rows: list[Any], twin: nn.Module, device: torch.device
    ) -> tuple[float, float | None]:
        """The objective's loss from the rows apart, and from them together if that can differ
        from `mean_loss`."""
        ...

    def checking(self, precision: Precision) -> AbstractContextManager[Any]:
        """Goes around whatever is compared with the oracle."""
        ...

    def piece(self, batch: Any) -> Piece: ...


def placed(batch: Any, device: torch.device, precision: Precision) -> Any:
    """On the device, and in float64 for a check of the logic."""

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=device.type != "cpu")

    return map_tensors(move, copy_of_batch(batch, float64=True) if precision == "fp64" else batch)
