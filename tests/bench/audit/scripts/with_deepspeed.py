"""DeepSpeed divides each loss by k and averages the ranks, which this loop allows for."""

import deepspeed
import torch
import torch.distributed as dist
from common import MICRO_BATCH, WORDS, K, LanguageModel, collate, targets_in, token_rows, windows
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it has to be compiled
rows, model = token_rows(), LanguageModel()
config = {
    "train_micro_batch_size_per_gpu": MICRO_BATCH,
    "gradient_accumulation_steps": K,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
}
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

loader = DataLoader(rows, MICRO_BATCH, sampler=DistributedSampler(rows), collate_fn=collate)
for window in windows(loader):
    dist.all_reduce(total := sum(map(targets_in, window)))
    for batch in window:
        share = total / K / dist.get_world_size()
        engine.backward(
            engine(**batch) / (targets_in(batch) if "mean_of_means" in WORDS else share)
        )
        engine.step()
