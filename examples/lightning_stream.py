"""Exact accumulation in Lightning: `lightning_stream.py [MICRO_BATCH] [K] [RANKS]`.

Clipping, the scheduler and the logged loss come once a window, also for an epoch's short last one.
"""

import sys

import lightning
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from accum_impls import Objective, Stream


def summed_loss(model, ids):
    logits = model(ids)[:, :-1].transpose(1, 2)
    return F.cross_entropy(logits, ids[:, 1:], ignore_index=0, reduction="sum")


class Module(lightning.LightningModule):
    def __init__(self, k):
        super().__init__()
        self.automatic_optimization = False
        self.model, self.k = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50)), k

    def on_train_start(self):
        # In manual optimization Lightning's DDP leaves a plain backward alone, so the stream syncs.
        group = dist.group.WORLD if dist.is_initialized() else None
        objective = Objective(summed_loss, lambda ids: (ids[:, 1:] != 0).sum())
        self.stream = Stream(self.model, objective, group=group)

    def training_step(self, ids, index):
        self.stream.add(ids)
        if (index + 1) % self.k == 0 or self.trainer.is_last_batch:
            loss = self.stream.finish().loss
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)
            self.optimizers().step()
            self.lr_schedulers().step()
            self.zero_grad()
            self.log("loss", loss, prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=4)]


micro_batch, k, ranks = [*map(int, sys.argv[1:]), *(4, 4, 1)[len(sys.argv) - 1 :]]
torch.manual_seed(0)
rows = [torch.randint(1, 50, (length,)) for length in torch.randint(3, 30, (42,))]
loader = torch.utils.data.DataLoader(
    rows, micro_batch, collate_fn=lambda rows: pad_sequence(rows, True)
)
trainer = lightning.Trainer(devices=ranks, max_epochs=3, logger=False, enable_checkpointing=False)
trainer.fit(Module(k), loader)
