import tempfile
from typing import Any

import transformers

from accum_bench.frameworks.harness import RANKS, Batch, Run, weights_of


def arguments(run: Run, retry: bool) -> dict[str, Any]:
    return {
        "output_dir": tempfile.gettempdir(),  # nothing is saved
        "per_device_train_batch_size": run.micro_batch,
        "gradient_accumulation_steps": run.k,
        "num_train_epochs": run.epochs,
        "auto_find_batch_size": retry,
        "max_grad_norm": 0,
        "use_cpu": True,
        "ddp_backend": "gloo" if RANKS > 1 else None,
        "ddp_find_unused_parameters": True,
        "remove_unused_columns": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def train(run: Run, retry: bool = False, kind: Any = transformers.Trainer) -> Batch:
    trainer = kind(
        run.model,
        transformers.TrainingArguments(**arguments(run, retry)),
        train_dataset=run.rows,
        optimizers=(run.optimizer, None),
    )
    trainer._get_train_sampler = lambda *_: None  # rows in order; old versions have no option
    run.before_training(trainer)
    trainer.train()
    return weights_of(run.model)
