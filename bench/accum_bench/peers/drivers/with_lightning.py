import lightning
import torch
from torch import Tensor

from accum_bench.data.collate import Batch
from accum_bench.peers.drivers.epoch import Epoch
from accum_impls import make_exact


class _Module(lightning.LightningModule):
    def __init__(self, epoch: Epoch) -> None:
        super().__init__()
        self.model, self._epoch = epoch.model, epoch

    def on_train_start(self) -> None:
        self._epoch.begin()

    def training_step(self, batch: Batch) -> Tensor:
        return self.model(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._epoch.optimizer


def train(epoch: Epoch, exact: bool = False) -> None:
    trainer = lightning.Trainer(
        accelerator=epoch.device.type,
        devices=1,
        precision="bf16-mixed" if epoch.precision == "bf16" else "32-true",
        accumulate_grad_batches=epoch.k,
        max_epochs=1,
        barebones=True,
    )
    if exact:
        make_exact(trainer)
    trainer.fit(_Module(epoch), epoch.loader(epoch.micro_batch))
