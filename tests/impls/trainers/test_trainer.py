"""transformers' own models and losses, and what has to keep working around them."""

import copy

import pytest
import torch
import torch.nn.functional as F

from accum_impls import make_exact
from tests.impls.trainers.test_losses import flat, penalty
from tests.support.pretrained import tiny_config
from tests.support.trainers import (
    WORDS,
    Job,
    Net,
    in_stock_trainer,
    in_trainer,
    make_rows,
    steps_of,
    token_mean,
    trainer_for,
    worst_error,
)

transformers = pytest.importorskip("transformers")
SETTINGS = {"t5": {"d_ff": 8, "d_kv": 4, "decoder_start_token_id": 0, "num_decoder_layers": 1}}


def own_loss(output, batch, model):
    return output.loss


def job_for(name, head="CausalLM", config=(), **options):
    torch.manual_seed(0)
    labels = 2 if head == "QuestionAnswering" else WORDS
    config = {"vocab_size": WORDS, "num_labels": labels} | SETTINGS.get(name, {}) | dict(config)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(tiny_config(name, **config))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    rows = []
    for number, row in enumerate(make_rows()):
        ids, labels = row["input_ids"], row["labels"]
        targets = {
            "SequenceClassification": {"labels": ids[0]},
            # Row 10's answer was cut off, so the two terms' counts part inside a window.
            "QuestionAnswering": {
                "start_positions": ids[0] % 7,
                "end_positions": ids[1] % 7 + 9 * (number == 10),
            },
            "PreTraining": {"labels": labels, "next_sentence_label": ids[0] % 2},
        }.get(head, {"labels": labels})
        mask = (torch.arange(7) < max(2, (labels != -100).sum())).long()
        rows.append({"input_ids": ids * mask, "attention_mask": mask, **targets})
    return Job(own_loss, rows, model, **options)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("llama", "CausalLM"),
        ("gpt2", "CausalLM"),
        ("t5", "Seq2SeqLM"),
        ("bert", "SequenceClassification"),
        ("bert", "TokenClassification"),
        ("bert", "MaskedLM"),
        ("bert", "QuestionAnswering"),
    ],
)
@pytest.mark.parametrize("k", [1, 2, 3])
def test_each_head_is_exact_and_logs_its_true_mean(name, head, k):
    job = job_for(name, head, k=k, micro_batch=6 // k)
    expected, losses = job.full_batch()
    assert worst_error(in_stock_trainer(job), expected) < 1e-5
    assert job.logged == pytest.approx(losses, abs=1e-4)


def test_pretraining_has_two_counts():
    assert job_for("bert", "PreTraining").error(in_stock_trainer) < 1e-5


def with_lora(job):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, r=2)
    job.model = peft.get_peft_model(job.model, config)
    return job


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gpt2_under_peft_with_checkpointing(tuned, reentrant):
    job = with_lora(job_for("gpt2", options={"tuned": tuned}))
    expected, _ = job.full_batch()
    job.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    job.model.enable_input_require_grads()
    assert worst_error(in_stock_trainer(job), expected) < 1e-5


def shifted(output, batch, model=None, **options):
    logits, labels = output.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
    return F.cross_entropy(logits, labels, **options)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_loss_function_that_divides_by_trainers_count(name):
    def summed(output, labels, num_items_in_batch):
        return shifted(output, {"labels": labels}, reduction="sum") / num_items_in_batch

    assert job_for(name).error(lambda job: in_stock_trainer(job, compute_loss_func=summed)) < 1e-5


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("change", ["fewer labels", "a penalty", "a penalty over k", "a row mean"])
@pytest.mark.parametrize("k", [2, 3])
def test_a_subclass_that_builds_on_the_stock_loss(name, change, k):
    def with_labels(batch):
        kept = batch["labels"].masked_fill(batch["labels"] == 5, -100)
        return {**batch, "labels": kept} if change == "fewer labels" else batch

    def extra(output, model):
        if change == "a row mean":
            return output.logits[:, 0].pow(2).mean()
        return 0 if change == "fewer labels" else penalty(model)

    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **count):
            loss, output = super().compute_loss(model, with_labels(inputs), True, **count)
            added = extra(output, model)
            return loss + (
                added / self.args.gradient_accumulation_steps if "k" in change else added
            )

    job = job_for(name, k=k, micro_batch=6 // k)
    expected, losses = job.full_batch(lambda o, b, m: shifted(o, with_labels(b)) + extra(o, m))
    assert worst_error(in_stock_trainer(job, kind=Own), expected) < 1e-5
    assert job.logged == pytest.approx(losses, abs=1e-4)


def test_a_model_of_ones_own_that_needs_trainers_count():
    class Counted(Net):
        def forward(self, input_ids, labels, num_items_in_batch=0, **_):
            logits = super().forward(input_ids)
            summed = F.cross_entropy(*flat(logits, {"labels": labels}), reduction="sum")
            return {"loss": summed / num_items_in_batch, "logits": logits}

    job = Job(lambda output, batch, _: token_mean(output["logits"], batch), model=Counted())
    assert job.error(in_stock_trainer) < 1e-6


def test_class_weights_that_add_up_to_trainers_count():
    rows = [row | {"labels": torch.tensor(n % 2)} for n, row in enumerate(make_rows(8))]

    def weighted(logits, batch, _):
        return F.cross_entropy(logits[:, 0, :2], batch["labels"], logits.new_tensor([1, 3]))

    assert Job(weighted, rows, k=2).error(in_trainer) < 1e-6


def test_tuned_takes_the_inputs_as_a_subclass_prepares_them():
    class Own(transformers.Trainer):
        def _prepare_inputs(self, batch):
            return {**batch, "labels": batch["labels"].masked_fill(batch["labels"] == 5, -100)}

    job = job_for("gpt2", options={"tuned": True})
    expected, _ = job.full_batch(lambda o, b, m: shifted(o, Own._prepare_inputs(None, b)))
    assert worst_error(in_stock_trainer(job, kind=Own), expected) < 1e-5


def test_label_smoothing_over_as_many_classes_as_micro_batches():
    settings = {"label_smoothing_factor": 0.2}
    job = job_for("bert", "SequenceClassification", k=WORDS, micro_batch=1, settings=settings)

    def smoothed(output, batch, _):
        return F.cross_entropy(output.logits, batch["labels"], label_smoothing=0.2)

    assert job.error(in_stock_trainer, smoothed) < 1e-5


def test_label_smoothing():
    job = job_for("gpt2", settings={"label_smoothing_factor": 0.2})
    assert job.error(in_stock_trainer, lambda *a: shifted(*a, label_smoothing=0.2)) < 1e-5


@pytest.mark.parametrize("way", ["by k", "by its share", "class weights by the labels"])
def test_a_subclass_that_has_mended_itself_is_not_corrected_twice(way):
    weights = torch.linspace(1, 2, WORDS)

    def weighted(logits, batch, _=None, count=None):
        summed = F.cross_entropy(*flat(logits, batch), weights.to(logits), reduction="sum")
        return summed / (count or (batch["labels"] != -100).sum())

    class Mended(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits, count = model(**inputs), (inputs["labels"] != -100).sum()
            if way == "by k":
                return token_mean(logits, inputs) / self.args.gradient_accumulation_steps
            if way == "by its share":
                return token_mean(logits, inputs) * count / num_items_in_batch
            return weighted(logits, inputs, count=num_items_in_batch)

    job = Job(weighted if "class" in way else token_mean)
    assert job.error(lambda job: in_stock_trainer(job, kind=Mended)) < 1e-6


@pytest.mark.parametrize("tuned", [False, True])
def test_clipping_sees_the_exact_gradient(tuned):
    job = job_for("gpt2", settings={"max_grad_norm": 0.01}, options={"tuned": tuned})
    expected, _ = job.full_batch()
    trainer = trainer_for(job)
    assert worst_error(steps_of(trainer, job), [0.01 * g / g.norm() for g in expected]) < 1e-5
    norms = [each["grad_norm"] for each in trainer.state.log_history if "grad_norm" in each]
    assert norms == pytest.approx([each.norm().item() for each in expected], rel=1e-4)


@pytest.mark.parametrize("tuned", [False, True])
def test_bf16(tuned, device):
    job = job_for("gpt2", settings={"bf16": True}, options={"tuned": tuned}, device=device)
    assert job.error(in_stock_trainer) < 0.02


@pytest.mark.parametrize("tuned", [False, True])
def test_a_resumed_run_ends_with_the_same_weights_and_evaluates(tmp_path, tuned):
    settings = {"output_dir": tmp_path, "save_strategy": "steps", "save_steps": 2}
    settings |= {"learning_rate": 0.01, "eval_strategy": "epoch", "num_train_epochs": 2}
    weights = []
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        job = job_for("gpt2", settings=settings, options={"tuned": tuned, "max_tokens": None})
        trainer = trainer_for(job, optimizers=(None, None), eval_dataset=job.rows[4:8])
        trainer.train(checkpoint)
        weights.append(torch.nn.utils.parameters_to_vector(job.model.parameters()))
    assert torch.equal(*weights)
    batch = torch.utils.data.default_collate(job.rows[4:8])
    plain = Job(own_loss, job.rows, copy.deepcopy(job.model), options=None)
    assert (
        trainer.evaluate()["eval_loss"] == trainer_for(plain).evaluate(job.rows[4:8])["eval_loss"]
    )
    assert job.model(**batch).loss.isfinite()


def test_a_second_call_changes_nothing():
    def twice(job):
        trainer = trainer_for(job)
        assert make_exact(trainer) is trainer
        make_exact(trainer.accelerator)
        with pytest.raises(ValueError, match="other options"):
            make_exact(trainer, tuned=True)
        return steps_of(trainer, job)

    assert job_for("gpt2").error(twice) < 1e-5


def test_a_compiled_language_model_shows_its_count_in_a_trial():
    settings = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
    job = job_for("gpt2", config={"num_hidden_layers": 1, "use_cache": False}, settings=settings)
    job.rows = job.rows[:12]
    assert job.error(in_stock_trainer) < 1e-5


def test_saved_tensors_that_can_be_fetched_only_once():
    class Offloading(transformers.Trainer):
        def training_step(self, *arguments):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], list.pop):
                return super().training_step(*arguments)

    assert job_for("gpt2").error(lambda job: in_stock_trainer(job, kind=Offloading)) < 1e-5


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("max_tokens", [None, 9, 1000])
def test_tuned_is_exact_with_rows_of_other_widths(name, max_tokens):
    def trimmed(rows):
        batch = torch.utils.data.default_collate(rows)
        return {n: v[:, : batch["attention_mask"].sum(1).max()] for n, v in batch.items()}

    job = job_for(name, options={"tuned": True, "max_tokens": max_tokens})
    expected, losses = job.full_batch()
    passes = []
    job.model.register_forward_pre_hook(lambda *_: passes.append(1))
    trainer = trainer_for(job, data_collator=trimmed)
    assert worst_error(steps_of(trainer, job), expected) < 1e-5
    assert job.logged == pytest.approx(losses, abs=1e-4)
    if max_tokens == 1000:
        passes.clear()
        trainer.train()
        assert len(passes) == len(expected)


def test_tuned_refuses_what_it_would_skip():
    with pytest.raises(ValueError, match="compute_loss_func"):
        trainer_for(job_for("gpt2", options={"tuned": True}), compute_loss_func=print)
    with pytest.raises(ValueError, match="is for causal language models"):
        trainer_for(job_for("bert", "MaskedLM", options={"tuned": True}))


@pytest.mark.parametrize(
    ("module", "name"), [("trl", "GRPOTrainer"), ("sentence_transformers", "BaseTrainer")]
)
def test_other_trainers_are_refused_by_name(module, name):
    kind = type(name, (transformers.Trainer,), {"__module__": f"{module}.trainer"})
    with pytest.raises(ValueError, match=f"refuses .* {name}"):
        trainer_for(Job(), type("Mine", (kind,), {}))


@pytest.mark.parametrize("given", [Net(), transformers.Trainer, None])
def test_anything_else_is_refused(given):
    with pytest.raises(ValueError, match="takes a Trainer of"):
        make_exact(given)
