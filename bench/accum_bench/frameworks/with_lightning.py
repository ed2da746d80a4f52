from typing import Any

import lightning

from accum_bench.frameworks.harness import RANKS, Batch, Run, Witness, loader_of, weights_of


class Module(lightning.LightningModule):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.model, self.witness = run.model, run.optimizer

    def training_step(self, batch: Batch) -> Any:
        return self.model(**batch).loss

    def configure_optimizers(self) -> Witness:
        return self.witness


def train(run: Run) -> Batch:
    trainer = lightning.Trainer(
        accumulate_grad_batches=run.k,
        max_epochs=run.epochs,
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp_find_unused_parameters_true" if RANKS > 1 else "auto",
        use_distributed_sampler=False,  # its own is the same, but shuffles
        barebones=True,
    )
    run.before_training(trainer)
    trainer.fit(Module(run), loader_of(run))
    return weights_of(run.model)
