"""Lightning divides each mean by k, which is right only for equal lengths."""

import os

import lightning
import torch
from common import (
    DEVICE,
    MICRO_BATCH,
    WORDS,
    K,
    LanguageModel,
    collate,
    mended,
    targets_in,
    token_rows,
)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.count = LanguageModel(), 0

    def training_step(self, batch):
        if "as_the_fix_says" in WORDS:
            self.count += targets_in(batch)
            return self.model(**batch)
        return self.validation_step(batch)

    def validation_step(self, batch):
        return self.model(**batch) / targets_in(batch)

    def on_before_optimizer_step(self, optimizer):
        if "as_the_fix_says" in WORDS:
            for each in self.parameters():
                each.grad *= K / self.count
            self.count = 0

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


rows = token_rows(26 if "short_epoch" in WORDS else 96)
trainer = lightning.Trainer(
    accelerator=DEVICE,
    devices=int(os.environ.get("DEVICES", "1")),
    precision="16-mixed" if DEVICE == "cuda" else "bf16-mixed",
    accumulate_grad_batches=K,
    gradient_clip_val=0.05,
    max_epochs=3,
    callbacks=[
        lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=1, save_last="link")
    ],
)
loaders = [
    torch.utils.data.DataLoader(rows, MICRO_BATCH, each, collate_fn=collate)
    for each in (True, False)
]
mended(trainer).fit(Module(), *loaders)
