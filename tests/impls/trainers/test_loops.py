"""What is particular to Lightning and to loops in Accelerate."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from tests.impls.trainers.test_losses import EXACT, flat, mask
from tests.support.trainers import (
    Job,
    accelerator_for,
    in_lightning,
    lightning_for,
    make_rows,
    module_for,
    token_mean,
    worst_error,
)


def clipped(job):
    return [0.01 * each / each.norm() for each in job.full_batch()[0]]


def prepared(job, **settings):
    accelerator, recorder = accelerator_for(job, **settings), job.recorder()
    loader = DataLoader(job.rows, job.micro_batch)
    return accelerator, *accelerator.prepare(job.model, recorder, loader), recorder.steps


def test_lightning_clips_the_exact_gradient_and_knows_its_steps():
    job = Job(settings={"gradient_clip_val": 0.01})
    module = module_for(job)
    assert worst_error(in_lightning(job, module), clipped(job)) < 1e-5
    assert module.trainer.estimated_stepping_batches == module.trainer.global_step == 4
    assert not {"training_step", "log"} & vars(module).keys()


def test_lightning_logs_the_epochs_mean_over_its_targets():
    job = Job()
    module = module_for(job)
    in_lightning(job, module)
    (expected,) = Job(k=10).full_batch()[1]
    assert module.trainer.callback_metrics["loss_epoch"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["token mean", "two counts"])
def test_lightning_in_fp16_with_a_scaler(name, device):
    plugins = pytest.importorskip("lightning.pytorch.plugins")
    kind = getattr(plugins, "MixedPrecision", None) or plugins.MixedPrecisionPlugin
    plugin = kind("16-mixed", device, torch.amp.GradScaler(device, init_scale=2.0**13))
    plugin.autocast_context_manager = lambda: torch.autocast(device, torch.float16)
    rows = make_rows(empty=(0,))
    rows[1]["labels"][1:] = -100  # a first count of 1 must not make the later ones overflow
    job = Job(EXACT[name], rows, settings={"plugins": [plugin]}, device=device)
    assert job.error(in_lightning) < 3e-3


def test_lightning_with_a_dict_a_skipped_step_and_a_stream_of_batches():
    job = Job(rows=make_rows(empty=(4, 5)))
    module = module_for(job)

    def step(batch):
        loss = token_mean(job.model(**batch), batch)
        return {"loss": loss, "rows": 2} if mask(batch).any() else None

    module.training_step, module.on_train_batch_end = step, lambda *_: None
    lightning_for(job).fit(module, (each for each in DataLoader(job.rows, 2)))
    assert worst_error(module.recorder.steps, job.full_batch()[0]) < 1e-6


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_a_subclass_in_either_package_and_a_log_of_ones_own(package):
    job, logged = Job(), []
    package = pytest.importorskip(package)

    class Module(package.LightningModule):
        def training_step(self, batch):
            self.log_dict({"loss": (loss := token_mean(job.model(**batch), batch))})
            return loss

        def log(self, *args, **options):
            logged.append(float(args[1]))

        def configure_optimizers(self):
            return recorder

    recorder = job.recorder()
    kind = type("Own", (package.Trainer,), {"__module__": "my_lightning"})
    trainer = kind(accumulate_grad_batches=3, max_epochs=1, barebones=True, accelerator="cpu")
    job.mend(trainer).fit(Module(), DataLoader(job.rows, 2))
    expected, losses = job.full_batch()
    assert worst_error(recorder.steps, expected) < 1e-6
    assert logged[2] == pytest.approx(losses[0], rel=1e-5)


def test_lightning_follows_a_schedule_of_k():
    callbacks = pytest.importorskip("lightning.pytorch.callbacks")
    schedule = callbacks.GradientAccumulationScheduler({0: 2, 1: 3})
    job = Job(k=1, settings={"callbacks": [schedule], "max_epochs": 2})
    expected = Job(k=2).full_batch()[0] + Job(k=3).full_batch()[0]
    assert worst_error(in_lightning(job), expected) < 1e-6


def test_lightnings_trainer_can_be_sent_to_other_processes():
    job = Job()
    trainer = lightning_for(job)
    assert type(pickle.loads(pickle.dumps(trainer)).callbacks[0]).__name__ == "MakeExact"
    module = module_for(job)
    copy.deepcopy(trainer).fit(module, DataLoader(job.rows, 2))
    assert worst_error(module.recorder.steps, job.full_batch()[0]) < 1e-6


def test_lightning_refuses_manual_optimization_and_clipping_inside_a_window():
    module = module_for(job := Job(k=1))
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="automatic optimization"):
        in_lightning(job, module)
    module = module_for(job := Job())
    module.on_after_backward = lambda: torch.nn.utils.clip_grad_norm_(module.parameters(), 0.01)
    with pytest.raises(ValueError, match="clipped before its window ended"):
        in_lightning(job, module)
    assert not module.recorder.steps


@pytest.mark.parametrize("clips_in_torch", [False, True])
def test_accelerate_clips_the_exact_gradient(clips_in_torch):
    accelerator, model, optimizer, loader, steps = prepared(job := Job())
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(token_mean(model(**batch), batch))
            if accelerator.sync_gradients:
                owner = torch.nn.utils if clips_in_torch else accelerator
                owner.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
    assert worst_error(steps, clipped(job)) < 1e-5


@pytest.mark.parametrize("rows", [make_rows(), [make_rows(2, ())[n % 2] for n in range(16)]])
@pytest.mark.parametrize("way", ["sum", "share"])
@pytest.mark.parametrize("accumulates", [False, True])
def test_a_loop_that_counts_its_window_is_not_corrected_twice(way, accumulates, rows):
    accelerator, model, optimizer, loader, steps = prepared(job := Job(rows=rows))
    batches = list(loader)
    for window in (batches[start : start + 3] for start in range(0, len(batches), 3)):
        count = sum(mask(each).sum() for each in window)
        for batch in window:
            logits = model(**batch)
            if way == "sum":
                loss = F.cross_entropy(*flat(logits, batch), reduction="sum") * 3 / count
            else:
                loss = token_mean(logits, batch) * (mask(batch).sum() / count) * 3
            if accumulates:
                accelerator.sync_gradients = batch is window[-1]
            accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    assert worst_error(steps, job.full_batch()[0]) < 1e-6


@pytest.mark.parametrize("count", [None, lambda batch: mask(batch).sum()])
@pytest.mark.parametrize("divisor", [1, 3])
def test_a_loop_that_steps_every_k_batches_by_itself(divisor, count):
    job = Job(options={"count": count})
    accelerator, model, optimizer, loader, steps = prepared(job, gradient_accumulation_steps=1)
    for number, batch in enumerate(loader, start=1):
        accelerator.backward(token_mean(model(**batch), batch) / divisor)
        if number % 3 == 0 or number == len(loader):
            accelerator.clip_grad_norm_(model.parameters(), 0.01 if divisor == 1 else 1e9)
            optimizer.step()
            optimizer.zero_grad()
    assert worst_error(steps, clipped(job) if divisor == 1 else job.full_batch()[0]) < 1e-5


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("clears first", "cleared or clipped"),
        ("always clips", "cleared or clipped"),
        ("two losses", "backward twice"),
    ],
)
def test_accelerate_refuses_a_broken_loop(fault, cause):
    accelerator, model, optimizer, loader, steps = prepared(Job())

    def loop():
        for batch in loader:
            with accelerator.accumulate(model):
                if fault == "clears first":
                    optimizer.zero_grad()
                for _ in range(1 + (fault == "two losses")):
                    accelerator.backward(token_mean(model(**batch), batch))
                if fault == "always clips":
                    accelerator.clip_grad_norm_(model.parameters(), 0.01)
                optimizer.step()

    with pytest.raises(ValueError, match=cause):
        loop()
    assert not steps


@pytest.mark.filterwarnings("error")
def test_a_scheduler_can_be_made_after_training_has_begun():
    accelerator, model, optimizer, loader, _ = prepared(Job(k=1))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(token_mean(model(**batch), batch))
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    assert scheduler.last_epoch == 1


def test_two_losses_of_one_batch_are_not_taken_for_a_window():
    accelerator, model, optimizer, loader, _ = prepared(Job(), gradient_accumulation_steps=1)
    batch = next(iter(loader))
    for _ in range(2):
        accelerator.backward(token_mean(model(**batch), batch))
    with pytest.raises(ValueError, match="several losses of one micro-batch"):
        optimizer.step()
