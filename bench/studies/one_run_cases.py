"""The scripts of the audit's tests under `watch`, each with the cause that two runs give it."""

import contextlib
import io
import json
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from accum_impls import verify

SCRIPTS = Path(__file__).parents[2] / "tests/bench/audit/scripts"
_MOST_STEPS = 12
# A script, and its words for each answer. A word with a star is explained in `NEEDS_MORE`.
_CASES = {
    "plain": {
        "pass": "fp16 fused two_optimizers zeros, bf16 divides_late short_epoch, by_hand, "
        "own_clipping, one_is_empty, short_epoch drops_short, equal constant*",
        "mean_of_means": "mean_of_means, by_hand mean_of_means",
        "not_divided": "by_hand not_divided, equal own_clipping not_divided",
        "divided_twice": "by_hand divided_twice",
        "miscounted_denominator": "before_the_shift",
        "gradients_lost": "by_hand clears_inside",
        "clipped_per_micro_batch": "by_hand clips_inside, equal own_clipping clips_inside",
        "scheduler_units": "by_hand schedules_inside, equal flat_at_first schedules_inside",
        "short_window": "short_epoch fixed_k, short_epoch carries_short",
        "stale_gradients": "never_clears",
        "non_finite": "mean_of_means one_is_empty by_hand fp16",
        "wrong_scale": "a_quarter*",
    },
    "noisy": {
        "pass": ", mixup, late_noise",
        "mean_of_means": "masked_mean",
        "not_divided": "penalty, not_divided",
        "batch_coupled": "batch_norm, negatives, late_rows whitened",
        "moving_state": "spectral_norm",
        "wrong_scale": "slow_second*",
    },
    "epochs": {
        "pass": ", drops, whole, by_hand, stream",
        "short_window": "from_zero, carries one_counter, one_counter, whole fixed_k, "
        "subset carries, stream fixed_k, in_order fixed_k, even ends_early",
    },
    "terms": {
        "pass": "",
        "not_divided": "whole_drift, whole_decay",
        "mean_of_means": "own_boxes, own_shares",
        "miscounted_denominator": "guards_each_count, counts_the_prompt",
        "moving_state": "cools_inside, starts_early, frozen_at_first*",
        "batch_coupled": "spread, root, floor",
    },
    "updates": {
        "pass": ", step_hook, rate_over_k*",
        "moving_state": "ema_inside, centre_inside, baseline_inside, decays_inside, "
        "syncs_by_micro_batch*",
        "optimizer_settings": "decay_times_k*, rate_by_rows*, rate_over_k* same_decay",
        "clipped_per_micro_batch": "clips_inside",
        "wrong_scale": "clips_the_sum*",
    },
    "adversaries": {"stale_gradients": "", "gradients_lost": "clears_each_time"},
    "with_trainer": {
        "pass": "lora saved bf16, bert own_loss, gpt2 equal make_exact, trl",
        "not_divided": "bert, trl own_mean",
        "miscounted_denominator": "gpt2 equal",
    },
    "with_accelerate": {"pass": "", "mean_of_means": "mean_of_means", "short_window": "accumulate"},
    "with_lightning": {"pass": "as_the_fix_says short_epoch", "mean_of_means": ""},
    "ranks": {
        "pass": "masks, fsdp2",
        "per_rank_denominator": "fsdp2 per_rank",
        "world_size_factor": "masks averaged",
        "not_synced": "masks never_syncs",
    },
    "with_deepspeed": {"pass": "", "mean_of_means": "mean_of_means"},
}
_ON_RANKS = ("ranks", "with_deepspeed")
NEEDS_MORE = {
    "constant": "a constant denominator may be meant",
    "a_quarter": "it is right at this k, and wrong at any other",
    "frozen_at_first": "at this k its switch falls between two windows",
    "slow_second": "a constant factor may be meant",
    "rate_over_k": "SGD's rate may or may not have been divided by k",
    "syncs_by_micro_batch": "the teacher moves once in 25 steps, which may be meant",
    "decay_times_k": "any weight decay may be meant",
    "rate_by_rows": "any rate may be meant",
    "clips_the_sum": "the clipping limit may allow for the later division",
}


class _EnoughError(Exception):
    pass


def verdicts() -> Iterator[dict[str, Any]]:
    for script, answers in _CASES.items():
        for due, cases in answers.items():
            for case in cases.split(","):
                words = case.replace("*", "").split()
                run = _audited if script in _ON_RANKS else _watched
                with tempfile.TemporaryDirectory() as folder:
                    found = run(SCRIPTS / f"{script}.py", words, folder)
                why = next((NEEDS_MORE[each[:-1]] for each in case.split() if "*" in each), None)
                got = found["cause"] if found["verdict"] == "fail" else found["verdict"]
                yield {"case": " ".join([script, *words]), "due": due, "got": got, "hidden": why}


def _watched(script: Path, words: list[str], folder: str) -> dict[str, Any]:
    steps, before = list[None](), (sys.argv, list(sys.path), os.getcwd())

    def count(*_: Any) -> None:
        steps.append(None)
        if len(steps) > _MOST_STEPS:  # some scripts never end
            raise _EnoughError

    sys.argv = [str(script), "4", "4", *words]
    sys.path.insert(0, str(SCRIPTS))
    sys.modules.pop("common", None)
    os.chdir(folder)
    torch.manual_seed(0)
    try:
        with (
            verify.watch() as watched,
            register_optimizer_step_post_hook(count),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.suppress(_EnoughError),
        ):
            runpy.run_path(str(script), run_name="__main__")
    finally:
        sys.argv, sys.path[:] = before[:2]
        os.chdir(before[2])
    return watched.verdict.as_json()


def _audited(script: Path, words: list[str], folder: str) -> dict[str, Any]:
    answer = Path(folder, "answer.json")
    command = [sys.executable, "-m", "accum_bench", "audit", "--json", str(answer), "--"]
    command += [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", str(script), "4", "2", *words]
    subprocess.run(command, env=os.environ | {"DS_ACCELERATOR": "cpu"}, capture_output=True)
    return json.loads(answer.read_text())
