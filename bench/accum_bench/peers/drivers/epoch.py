"""What every framework is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from accum_bench.data.collate import collate
from accum_bench.data.rows import Row
from accum_bench.results.schema import Precision


@dataclass(frozen=True)
class Epoch:
    """Nothing is clipped, logged or saved. `begin` is called once the framework is set up."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    rows: list[Row]
    batch: int
    micro_batch: int
    max_length: int
    precision: Precision
    device: torch.device
    begin: Callable[[], None]

    @property
    def k(self) -> int:
        return self.batch // self.micro_batch

    def loader(self, rows: int) -> DataLoader[Any]:
        """In the rows' own order, which is a random one."""
        dataset: Any = self.rows
        return DataLoader(dataset, rows, collate_fn=collate, pin_memory=self.device.type == "cuda")
