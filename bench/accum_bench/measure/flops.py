"""The arithmetic that a step cannot do without, and how fast this machine multiplies."""

import time
from typing import Any

import torch

from accum_bench.data.rows import Row
from accum_bench.measure.clock import synchronize
from accum_bench.results.schema import Precision


def useful_flops(model: Any, rows: list[Row]) -> float:
    """A dense model's products in both passes: no padding, and logits for targets only."""
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    matrices = (p for p in model.parameters() if p.ndim > 1 and p is not embedding)
    body = sum(each.numel() for each in matrices if each is not head)
    attention = model.config.get_text_config().num_hidden_layers * head.shape[1]
    return 6.0 * sum(
        body * len(row.ids) + attention * len(row.ids) ** 2 + head.numel() * row.targets
        for row in rows
    )


def matmul_rate(device: torch.device, precision: Precision) -> float:
    """The best FLOP/s of a few square products."""
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    rates = []
    for size in (512, 1024, 2048) if device.type == "cpu" else (4096, 8192):
        left, right, product = torch.randn(3, size, size, device=device, dtype=dtype)
        deadline = time.perf_counter() + 0.5
        while time.perf_counter() < deadline:
            synchronize(device)
            start = time.perf_counter()
            torch.mm(left, right, out=product)
            synchronize(device)
            rates.append(2 * size**3 / (time.perf_counter() - start))
    return max(rates)
