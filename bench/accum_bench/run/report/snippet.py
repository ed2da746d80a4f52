"""The lines to copy: the training loop that a configuration was measured as."""

import math
from typing import Any

from accum_bench.catalogue import FULL_BATCH, GRAD_CACHED, TUNED, is_users_own
from accum_bench.report.phrases import called
from accum_bench.results.schema import Workload


def training_loop(row: Any, workload: Workload) -> str:
    is_text, size = workload.loss == "causal_lm", row.micro_batch
    names, objective = (["causal_lm"] if is_text else []), "causal_lm()"
    strategy = called(row.strategy)
    if workload.loss == "whole_batch" and not is_users_own(row.strategy):
        strategy = GRAD_CACHED  # any other passes only where k is 1
    elif row.strategy in (FULL_BATCH, "undivided"):  # which passes only as the full batch
        strategy = "token_normalized"
    if row.strategy == TUNED:
        strategy, objective = "fused", "causal_lm(chunked_head=True)"
        names.append(cut := "pack" if row.is_packed else "split_by_tokens")
        own = f", rank=rank, ranks={row.ranks}" if row.ranks > 1 else ""
        window = f"{cut}(collate(rows), {size * workload.max_length}{own})"
    elif row.strategy == FULL_BATCH:
        window = "[collate(rows)]" if is_text else "[batch]"
    elif is_text:
        window = f"[collate(rows[i : i + {size}]) for i in range(0, len(rows), {size})]"
    else:
        names.append("split")
        window = f"split(batch, {size})"
    if not is_users_own(row.strategy):
        names.append(strategy)

    scaled = row.precision == "fp16"
    options = (", scaler=scaler" if scaled else "") + (", sync_each=True" if row.sync_each else "")
    accumulate = [f"{strategy}(model, window, objective{options})"]
    if dtype := {"bf16": "bfloat16", "fp16": "float16"}.get(row.precision):
        accumulate = [
            f'with torch.autocast("{row.device}", torch.{dtype}):',
            f"    {accumulate[0]}",
        ]
    step = ["scaler.step(optimizer)", "scaler.update()"] if scaled else ["optimizer.step()"]
    body = [f"window = {window}", *accumulate, *step, "optimizer.zero_grad()"]
    share = f"{math.ceil(row.batch / row.ranks)} examples"
    if row.ranks > 1:
        share = f"the same {row.batch} examples" if row.strategy == TUNED else share
        share += f" on each of {row.ranks} ranks, with the model in {row.parallel.upper()}"
    return "\n".join(
        [
            *(["import torch"] if dtype else []),
            *([f"from accum_impls import {', '.join(sorted(names))}", ""] if names else []),
            *([f"objective = {objective}"] if is_text else []),
            *([f'scaler = torch.amp.GradScaler("{row.device}")'] if scaled else []),
            f"for rows in loader:  # {share}; collate() pads to the longest"
            if is_text
            else f"for batch in loader:  # {share}",
            *(f"    {line}" for line in body),
        ]
    )
