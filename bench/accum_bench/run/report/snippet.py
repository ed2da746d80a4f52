"""The lines to copy: the loop that a configuration was measured as, and the same for Trainer."""

import math
from typing import Any

from accum_bench.catalogue import FULL_BATCH, GRAD_CACHED, TUNED, is_users_own
from accum_bench.report.phrases import called
from accum_bench.results.schema import Workload
from accum_bench.workloads.head_names import objective_lines


def training_loop(row: Any, workload: Workload) -> str:
    is_text, size = workload.loss == "causal_lm", row.micro_batch
    has_rows = is_text or bool(workload.head)  # and not ready batches
    names = ["causal_lm"] if is_text else ["Objective"] if workload.head else []
    objective = "causal_lm()"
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
        window = "[collate(rows)]" if has_rows else "[batch]"
    elif has_rows:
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
    share, comments = f"{math.ceil(row.batch / row.ranks)} examples", []
    if row.batch % row.ranks:
        share = f"{row.batch // row.ranks} or {share}"
    if row.ranks > 1:
        share = f"the same {row.batch} examples" if row.strategy == TUNED else share
        share += f" on each of {row.ranks} ranks"
        comments.append(f"the model is in {row.parallel.upper()}")
    if has_rows:
        comments.append("the loader has collate_fn=list; collate() pads to the longest row")
    elif workload.loss == "sums":
        comments.append("objective = Objective(summed_loss, count)")
    else:
        comments.append("objective = WholeBatchObjective(encode, loss)")
    if row.device == "cuda" and not is_text:  # causal_lm() moves its batches itself
        comments.append("the batches are on the GPU")
    return "\n".join(
        [
            *(["import torch"] if dtype else []),
            *([f"from accum_impls import {', '.join(sorted(names))}", ""] if names else []),
            *([f"objective = {objective}"] if is_text else []),
            *(objective_lines(workload.head) if workload.head else []),
            *([f'scaler = torch.amp.GradScaler("{row.device}")'] if scaled else []),
            f"# {'; '.join(comments)}",
            f"for {'rows' if has_rows else 'batch'} in loader:  # {share}",
            *(f"    {line}" for line in body),
        ]
    )


def trainer_lines(row: Any, workload: Workload) -> str | None:
    """None where Trainer would split a loss of the whole batch."""
    rows = math.ceil(row.batch / row.ranks)
    # Trainer's micro-batches are all of one size.
    size = max(each for each in range(1, min(row.micro_batch, rows) + 1) if rows % each == 0)
    if workload.loss == "whole_batch" and size < row.batch:
        return None
    settings = f"per_device_train_batch_size={size}, gradient_accumulation_steps={rows // size},"
    mixed = [f"    {row.precision}=True,"] if row.precision != "fp32" else []
    tuned = f", tuned=True, max_tokens={row.micro_batch * workload.max_length}"
    where = f"  # on {row.ranks} ranks, under {row.parallel.upper()}" if row.ranks > 1 else ""
    if row.batch % row.ranks:
        where += f"; a step then has {rows * row.ranks} rows"
    return "\n".join(
        [
            "import accum_impls",
            "",
            f"args = TrainingArguments({where}",
            f"    {settings}",
            *mixed,
            ")",
            "trainer = Trainer(model, args, collate, dataset)",
            f"accum_impls.make_exact(trainer{tuned if row.strategy == TUNED else ''})",
        ]
    )
