"""TRL's trainers, and the balance loss that they add by themselves."""

import pytest
import torch

from tests.impls.trainers.test_trainer import job_for, transformers
from tests.support.pretrained import save_tokenizer
from tests.support.trainers import WORDS, arguments_for, steps_of, trainer_for, worst_error


def trl_trainer(job, folder, name, rows, **settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    save_tokenizer(folder, WORDS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="?")
    settings |= {"bf16": False, "gradient_checkpointing": False}
    config = getattr(trl, f"{name}Config")(**arguments_for(job) | settings)
    parts = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    if name == "DPO":
        torch.manual_seed(5)
        parts["ref_model"] = type(job.model)(job.model.config)
    return trainer_for(job, getattr(trl, f"{name}Trainer"), args=config, **parts)


@pytest.mark.parametrize("padding_free", [False, True])
@pytest.mark.parametrize("tuned", [False, True])
def test_sft_is_exact_and_keeps_its_metrics(tmp_path, tuned, padding_free):
    def history(job):
        rows = [
            {
                name: row[name][row["attention_mask"] > 0].tolist()
                for name in ("input_ids", "labels")
            }
            for row in job.rows
        ]
        settings = {"padding_free": padding_free, "max_length": None}
        trainer = trl_trainer(job, tmp_path, "SFT", rows, **settings)
        return steps_of(trainer, job), trainer.state.log_history[:-1]

    job = job_for("gpt2", options={"tuned": tuned})
    expected, losses = job.full_batch()
    steps, logs = history(job)
    _, whole = history(job_for("gpt2", k=1, micro_batch=6, options=None))
    assert worst_error(steps, expected) < 1e-5
    assert job.logged == pytest.approx(losses, abs=1e-4)
    assert [each.keys() for each in logs] == [each.keys() for each in whole]
    for name in ("num_tokens", "entropy", "mean_token_accuracy")[: 3 if tuned else 1]:
        assert [e[name] for e in logs] == pytest.approx([e[name] for e in whole], abs=1e-5)


@pytest.mark.parametrize("micro_batch", [1, 2])
def test_dpo_is_exact_and_its_sft_and_aot_terms_are_refused(tmp_path, micro_batch):
    rows = [
        {"prompt": "a b", "chosen": " 1 2 3 4"[: 2 + n % 4 * 2], "rejected": f" {n % 5} 0"}
        for n in range(7)
    ]

    def steps(k, micro_batch, options, **settings):
        job = job_for("llama", k=k, micro_batch=micro_batch, options=options)
        return steps_of(trl_trainer(job, tmp_path, "DPO", rows, **settings), job)

    assert worst_error(steps(4 // micro_batch, micro_batch, {}), steps(1, 4, None)) < 1e-5
    for losses in (["sigmoid", "sft"], ["aot"]):
        with pytest.raises(ValueError, match="depends on other rows"):
            steps(4 // micro_batch, micro_batch, {}, loss_type=losses)


@pytest.mark.parametrize("micro_batch", [1, 2, 3])
@pytest.mark.parametrize("name", ["mixtral", "jetmoe", "mixtral in TRL"])
def test_a_balance_loss_is_refused(name, micro_batch, tmp_path):
    config = {"output_router_logits": True, "num_local_experts": 4, "kv_channels": 8}
    job = job_for(name.split()[0], config=config, micro_batch=micro_batch)
    job.model.set_experts_implementation("eager")
    if job.model(job.rows[0]["input_ids"][None]).aux_loss is None:
        pytest.skip("in this release the model has no balance loss")
    rows = [{"input_ids": each["input_ids"].tolist()} for each in job.rows]
    trainer = trl_trainer(job, tmp_path, "SFT", rows) if "TRL" in name else trainer_for(job)
    with pytest.raises(ValueError, match="balance loss is a statistic"):
        trainer.train()
    assert trainer.state.global_step == 0
