import ignite.distributed
import ignite.engine

from accum_bench.frameworks.harness import Batch, Run, loader_of, weights_of


def train(run: Run) -> Batch:
    trainer = ignite.engine.create_supervised_trainer(
        ignite.distributed.auto_model(run.model, find_unused_parameters=True),
        run.optimizer,
        loss_fn=lambda output, _: output.loss,
        prepare_batch=lambda batch, **_: (batch, None),
        model_fn=lambda model, batch: model(**batch),
        gradient_accumulation_steps=run.k,
    )
    trainer.run(loader_of(run), run.epochs)
    return weights_of(run.model)
