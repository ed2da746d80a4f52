"""Trains under watch on two ranks, once for each case, and writes each rank's outcomes."""

import json
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import accum_impls
from accum_impls import verify
from tests.impls.verify.watch.loops import K, Layer, Model, count, entropy, outcome, windows

KINDS = ["ddp", "fsdp2", "fsdp2 bf16", "fsdp1", "fsdp1 own_parameters bf16"]
if find_spec("deepspeed"):
    KINDS += ["zero 0", "zero 1", "zero 2", "zero 3", "zero 2 bf16"]
CASES = dict.fromkeys(KINDS, "pass")
CASES |= {f"{kind} per_rank": "per_rank_denominator" for kind in KINDS[::2]}
CASES |= {f"{kind} averaged": "world_size_factor" for kind in KINDS[1::2]}
CASES |= {f"{kind} mixes_rows": "batch_coupled" for kind in ("fsdp1", "fsdp2", *KINDS[8:9])}
CASES |= {"ddp never_syncs": "not_synced", "ddp same_rows": "inconclusive"}
CASES |= {"fsdp2 never_clears": "stale_gradients", "ddp stream": "pass", "ddp by_hand": "pass"}


def wrapped(model, words):
    dtype = torch.bfloat16 if "bf16" in words else None
    if "fsdp2" in words:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for part in (model.head, model):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    elif "fsdp1" in words:
        from torch.distributed import fsdp

        model = fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Linear]),
            device_id=torch.device("cpu"),
            use_orig_params="own_parameters" in words,
            mixed_precision=fsdp.MixedPrecision(dtype),
        )
    elif "ddp" in words and "by_hand" not in words:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    if "zero" in words:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it has to be compiled
        zero = {"stage": int(words[1]), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": K}
        config |= {"zero_optimization": zero, "bf16": {"enabled": bool(dtype)}}
        model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    return model, optimizer


def train(words):
    torch.manual_seed(0)
    middle = Layer(lambda x: x - x.mean((0, 1))) if "mixes_rows" in words else None
    model, optimizer = wrapped(Model(middle), words)
    for window in windows(2, seed=0 if "same_rows" in words else dist.get_rank()):
        total = count(window)
        if "per_rank" not in words:
            dist.all_reduce(total)
            total = total / (1 if "averaged" in words else 2)
        if "stream" in words:
            loss = lambda model, batch: entropy(model(batch[0]), batch[1])  # noqa: E731
            stream = accum_impls.Stream(model, accum_impls.Objective(loss, lambda b: count([b])))
            for batch in window:
                stream.add(batch)
            stream.finish()
        for number, (ids, labels) in enumerate([] if "stream" in words else window, 1):
            waits = hasattr(model, "no_sync") and (number < K or "never_syncs" in words)
            with model.no_sync() if waits and "ddp" in words else nullcontext():
                loss = entropy(model(ids).float(), labels) / total
                if "zero" in words:
                    model.backward(loss * K)
                    model.step()
                else:
                    loss.backward()
        for each in model.parameters() if "by_hand" in words else ():
            dist.all_reduce(each.grad)
            each.grad /= 2
        if "fsdp1" in words:
            model.clip_grad_norm_(0.05)
        elif "zero" not in words:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        if "zero" not in words:
            optimizer.step()
        if "zero" not in words and "never_clears" not in words:
            optimizer.zero_grad()
    local = (getattr(each, "ds_tensor", each) for each in model.parameters())
    return [getattr(each, "to_local", each.detach)().clone() for each in local]


def main():
    dist.init_process_group("gloo")
    found = {}
    for case, due in CASES.items():
        with verify.watch() as watched:
            weights = train(case.split())
        is_same = due != "pass" or all(map(torch.equal, weights, train(case.split())))
        found[case] = [outcome(watched.verdict), is_same, str(watched.verdict)]
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.barrier()


if __name__ == "__main__":
    main()
