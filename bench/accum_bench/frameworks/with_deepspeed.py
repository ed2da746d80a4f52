import os
from typing import Any

import deepspeed
import torch.distributed as dist

from accum_bench.frameworks.harness import Batch, Run, loader_of, weights_of


def start(run: Run, stage: int) -> Any:
    if not dist.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    # gloo alone will do. This faster path has to be compiled, and leaves files in /dev/shm.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": run.micro_batch,
        "gradient_accumulation_steps": run.k,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1_000_000},
    }
    return deepspeed.initialize(model=run.model, optimizer=run.optimizer, config=config)[0]


def finish(engine: Any) -> Batch:
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        weights = weights_of(engine.module)
    engine.destroy()
    return weights


def train(run: Run, stage: int) -> Batch:
    engine = start(run, stage)
    for _ in range(run.epochs):
        for batch in loader_of(run):
            engine.backward(engine(**batch).loss)
            engine.step()
    return finish(engine)
