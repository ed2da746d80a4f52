"""Exact accumulation in Lightning: `lightning_module.py [MICRO_BATCH] [K] [RANKS]`.

The module is an ordinary one. Only the line with make_exact is new.
"""

import sys

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import accum_impls


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50))

    def training_step(self, ids):
        logits = self.model(ids)[:, :-1].transpose(1, 2)
        loss = F.cross_entropy(logits, ids[:, 1:], ignore_index=0)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


micro_batch, k, ranks = [*map(int, sys.argv[1:]), *(4, 4, 1)[len(sys.argv) - 1 :]]
torch.manual_seed(0)
rows = [torch.randint(1, 50, (length,)) for length in torch.randint(3, 30, (42,))]
loader = torch.utils.data.DataLoader(
    rows, micro_batch, collate_fn=lambda rows: pad_sequence(rows, True)
)
trainer = lightning.Trainer(
    accumulate_grad_batches=k,
    gradient_clip_val=1.0,
    devices=ranks,
    max_epochs=3,
    logger=False,
    enable_checkpointing=False,
)
accum_impls.make_exact(trainer)
trainer.fit(Module(), loader)
