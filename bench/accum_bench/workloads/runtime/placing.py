from typing import Any

import torch
from torch import Tensor

from accum_impls._batches.containers import map_tensors
from accum_impls.verify._model.copies import copy_of_batch
from accum_impls.verify._precision import Precision


def placed(batch: Any, device: torch.device, precision: Precision) -> Any:
    """On the device, and in float64 for a check of the logic."""

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=device.type != "cpu")

    return map_tensors(move, copy_of_batch(batch, float64=True) if precision == "fp64" else batch)
