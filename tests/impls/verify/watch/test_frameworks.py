"""A framework's own loop under watch: wrong as it comes, and right once it is mended."""

from contextlib import nullcontext

import pytest
import torch

import accum_impls
from accum_impls import verify
from tests.impls.verify.watch.loops import WORDS, K, Model, entropy, outcome, windows

BATCHES = [batch for window in windows(3) for batch in window][:-1]  # so the last window is short


def loss_of(model, batch, is_two_terms):
    ids, labels = batch
    logits = model(ids)
    loss = entropy(logits, labels, "mean")
    return loss + 0.1 * logits.square().mean() if is_two_terms else loss


@pytest.mark.parametrize("is_two_terms", [False, True])
@pytest.mark.parametrize("is_mended", [False, True])
def test_a_lightning_module(is_mended, is_two_terms):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return loss_of(self.model, batch, is_two_terms)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    trainer = lightning.Trainer(
        accelerator="cpu",
        accumulate_grad_batches=K,
        gradient_clip_val=0.05,
        max_epochs=2,
        barebones=True,
    )
    if is_mended:
        accum_impls.make_exact(trainer)
    with verify.watch() as watched:
        trainer.fit(Module(), torch.utils.data.DataLoader(BATCHES, None))
    assert outcome(watched.verdict) == ("pass" if is_mended else "mean_of_means"), watched.verdict


@pytest.mark.parametrize("is_two_terms", [False, True])
@pytest.mark.parametrize("is_mended", [False, True])
def test_an_accelerate_loop(is_mended, is_two_terms):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=K)
    if is_mended:
        accum_impls.make_exact(accelerator)
    model = Model()
    optimizer, loader = (
        torch.optim.AdamW(model.parameters()),
        torch.utils.data.DataLoader(BATCHES, None),
    )
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    with verify.watch() as watched:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch, is_two_terms))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.05)
                optimizer.step()
                optimizer.zero_grad()
    assert outcome(watched.verdict) == ("pass" if is_mended else "mean_of_means"), watched.verdict


def trained(kind, folder, watch, mend=None, **options):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(True)
    torch.manual_seed(0)
    sizes = {
        "vocab_size": WORDS,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    if kind == "t5":
        config = transformers.T5Config(**sizes, d_ff=8, d_kv=8, decoder_start_token_id=0)
        model = transformers.T5ForConditionalGeneration(config)
    else:
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, intermediate_size=8)
        )
    rows = [{"input_ids": x, "labels": y} for batch in BATCHES for x, y in zip(*batch, strict=True)]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=6,  # as many as a row has tokens
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    if mend is not None:
        accum_impls.make_exact(trainer, **mend)
    with watch as watched:
        trainer.train()
    return watched, list(model.parameters())


@pytest.mark.parametrize(
    ("kind", "mend", "options"),
    [
        ("llama", None, {"bf16": True, "gradient_checkpointing": True}),
        ("llama", None, {"label_smoothing_factor": 0.1}),
        ("llama", {"tuned": True}, {}),
        ("t5", {}, {}),
    ],
)
def test_a_right_trainer_passes_and_ends_with_the_same_bits(tmp_path, kind, mend, options):
    watched, weights = trained(kind, tmp_path, verify.watch(), mend, **options)
    watched.verdict.assert_passed()
    assert all(
        map(torch.equal, weights, trained(kind, tmp_path, nullcontext(), mend, **options)[1])
    )


def test_a_wrong_trainer_fails(tmp_path):
    watched, _ = trained("t5", tmp_path, verify.watch(steps=1))
    assert outcome(watched.verdict) in ("not_divided", "mean_of_means")
