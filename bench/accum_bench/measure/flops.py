"""The arithmetic that a step cannot do without, and how fast this machine multiplies."""

import time
from typing import Any

import torch
from torch import nn

from accum_bench.data.rows import Row
from accum_bench.measure.clock import synchronize
from accum_bench.results.schema import Precision


def is_dense(model: Any) -> bool:
    """Whether `useful_flops` holds for it."""
    has_experts = any("expert" in name for name, _ in model.named_modules())
    return not has_experts and isinstance(model.get_output_embeddings(), nn.Linear)


def useful_flops(model: Any, rows: list[Row]) -> float:
    """A dense model's products in both passes: no padding, and logits for targets only."""
    head = model.get_output_embeddings().weight
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    matrices = (p for p in model.parameters() if p.ndim > 1 and id(p) not in tables)
    body = sum(each.numel() for each in matrices if each is not head)
    blocks = (len(each) for each in model.modules() if isinstance(each, nn.ModuleList))
    attention = next(blocks, 0) * head.shape[1]
    return 6.0 * sum(
        body * len(row.ids) + attention * len(row.ids) ** 2 + head.numel() * row.targets
        for row in rows
    )


def matmul_rate(device: torch.device, precision: Precision, seconds: float = 0.5) -> float:
    """The best FLOP/s of a few square products, each tried for about that many seconds."""
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    rates = []
    for size in (512, 1024, 2048) if device.type == "cpu" else (4096, 8192):
        left, right, product = torch.randn(3, size, size, device=device, dtype=dtype)
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            synchronize(device)
            start = time.perf_counter()
            torch.mm(left, right, out=product)
            synchronize(device)
            rates.append(2 * size**3 / (time.perf_counter() - start))
    return max(rates)
