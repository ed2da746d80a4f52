"""The lines to copy: the training loop that a configuration was measured as."""

import math
from typing import Any

from accum_bench.catalogue import FULL_BATCH, TUNED


def training_loop(row: Any, max_length: int) -> str:
    names, objective = ["causal_lm"], "causal_lm()"
    # `undivided` passes only where k is 1, and there it is the full batch.
    strategy = "token_normalized" if row.strategy in (FULL_BATCH, "undivided") else row.strategy
    size = row.micro_batch
    if row.strategy == TUNED:
        strategy, objective = "fused", "causal_lm(chunked_head=True)"
        names.append("split_by_tokens")
        window = f"split_by_tokens(collate(rows), {size * max_length})"
    elif row.strategy == FULL_BATCH:
        window = "[collate(rows)]"
    else:
        window = f"[collate(rows[i : i + {size}]) for i in range(0, len(rows), {size})]"

    scaled = row.precision == "fp16"
    accumulate = [f"{strategy}(model, window, objective{', scaler=scaler' if scaled else ''})"]
    if dtype := {"bf16": "bfloat16", "fp16": "float16"}.get(row.precision):
        accumulate = [
            f'with torch.autocast("{row.device}", torch.{dtype}):',
            f"    {accumulate[0]}",
        ]
    step = ["scaler.step(optimizer)", "scaler.update()"] if scaled else ["optimizer.step()"]
    body = [f"window = {window}", *accumulate, *step, "optimizer.zero_grad()"]
    share = f"{math.ceil(row.batch / row.ranks)} examples"
    if row.ranks > 1:
        share += f" on each of {row.ranks} ranks, with the model in DDP"
    return "\n".join(
        [
            *(["import torch"] if dtype else []),
            f"from accum_impls import {', '.join(sorted([*names, strategy]))}",
            "",
            f"objective = {objective}",
            *([f'scaler = torch.amp.GradScaler("{row.device}")'] if scaled else []),
            f"for rows in loader:  # {share}; collate() pads to the longest",
            *(f"    {line}" for line in body),
        ]
    )
