import datasets
import tokenizers
import transformers
import trl

from accum_bench.frameworks.harness import RANKS, Batch, Run, weights_of


def train(run: Run, retry: bool = False) -> Batch:
    config = trl.SFTConfig(
        output_dir="unused",
        per_device_train_batch_size=run.micro_batch,
        gradient_accumulation_steps=run.k,
        num_train_epochs=run.epochs,
        auto_find_batch_size=retry,
        max_grad_norm=0,
        use_cpu=True,
        bf16=False,
        ddp_backend="gloo" if RANKS > 1 else None,
        gradient_checkpointing=False,
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    # The rows are tokenized already, but SFTTrainer would look for a tokenizer on the hub.
    words = tokenizers.models.WordLevel({"pad": 0, "start": 1, "end": 2}, "pad")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="pad", eos_token="end"
    )
    rows = [{name: values.tolist() for name, values in row.items()} for row in run.rows]
    trainer = trl.SFTTrainer(
        run.model,
        config,
        train_dataset=datasets.Dataset.from_list(rows),
        data_collator=transformers.default_data_collator,
        processing_class=tokenizer,
        optimizers=(run.optimizer, None),
    )
    trainer._get_train_sampler = lambda *_: None  # rows in order; old versions have no option
    run.before_training(trainer)
    trainer.train()
    return weights_of(run.model)
