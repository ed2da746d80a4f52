"""One training job in each framework, and the full batch's gradient for each of its steps."""

import copy
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

from accum_impls import make_exact

WORDS, WIDTH = 11, 7


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(WORDS, 6), nn.Linear(6, 6)
        self.head, self.log_scale = nn.Linear(6, WORDS), nn.Parameter(torch.tensor(0.3))

    def forward(self, input_ids, **_):
        return self.head(self.mix(self.embed(input_ids)).tanh()) * self.log_scale.exp()


def token_mean(logits, batch, model=None):
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def make_rows(count=19, empty=(2, 3)):
    """Ragged. With two in a micro-batch and k = 3, they end in a short window and a short batch."""
    generator = torch.Generator().manual_seed(1)
    rows = []
    for number in range(count):
        ids, labels = torch.randint(3, WORDS, (2, WIDTH), generator=generator)
        labels[0 if number in empty else 2 + number * 5 % 6 :] = -100
        rows.append({"input_ids": ids, "labels": labels, "y": torch.randn((), generator=generator)})
    return rows


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


class Recorder(torch.optim.SGD):
    """Keeps each step's gradient, and leaves the weights where they are."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.0)
        self.steps = []

    def step(self, closure=None):
        loss = closure() if closure else None
        weights = [each for group in self.param_groups for each in group["params"]]
        self.steps.append(_flat(weights))
        return loss


def _flat(weights):
    gradients = (torch.zeros_like(each) if each.grad is None else each.grad for each in weights)
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in gradients)
    return torch.cat([each.detach().double().flatten().cpu() for each in whole])


@dataclass
class Job:
    loss: Callable = token_mean  # of (what the model returns, batch, model)
    rows: list = field(default_factory=make_rows)
    model: nn.Module = field(default_factory=lambda: torch.manual_seed(0) and Net())
    micro_batch: int = 2
    k: int = 3
    options: dict | None = field(default_factory=dict)  # of make_exact; None leaves it out
    settings: dict = field(default_factory=dict)  # of the framework
    device: str = "cpu"
    logged: list = field(default_factory=list)

    def mend(self, trainer):
        return trainer if self.options is None else make_exact(trainer, **self.options)

    def full_batch(self, loss=None):
        """The gradients and the losses, in float64."""
        model, size = copy.deepcopy(self.model).cpu().double(), self.micro_batch * self.k * ranks()
        gradients, losses = [], []
        for start in range(0, len(self.rows), size):
            batch = default_collate(self.rows[start : start + size])
            batch = {n: v.double() if v.is_floating_point() else v for n, v in batch.items()}
            model.zero_grad()
            losses.append((loss or self.loss)(model(**batch), batch, model))
            losses[-1].backward()
            gradients.append(_flat(each for each in model.parameters() if each.requires_grad))
        return gradients, [each.item() for each in losses]

    def error(self, train, loss=None):
        """The worst step's, relative to the full batch's gradient."""
        expected, _ = self.full_batch(loss)
        return worst_error(train(self), expected)

    def recorder(self):
        return Recorder([each for each in self.model.parameters() if each.requires_grad])


def worst_error(found, expected):
    pairs = zip(found, expected, strict=True)
    return torch.stack([(one - right).norm() / right.norm() for one, right in pairs]).max().item()


def new_accelerator_state():
    state = pytest.importorskip("accelerate.state")
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


def accelerator_for(job, **settings):
    new_accelerator_state()
    from accelerate import Accelerator

    settings = {"gradient_accumulation_steps": job.k, "cpu": job.device == "cpu"} | settings
    return job.mend(Accelerator(**settings | job.settings))


def in_accelerate(job):
    accelerator, recorder = accelerator_for(job), job.recorder()
    loader = DataLoader(job.rows, job.micro_batch)
    model, optimizer, loader = accelerator.prepare(job.model, recorder, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(job.loss(model(**batch), batch, job.model))
            optimizer.step()
            optimizer.zero_grad()
    return recorder.steps


def arguments_for(job):
    new_accelerator_state()
    return {
        "output_dir": tempfile.gettempdir(),
        "per_device_train_batch_size": job.micro_batch,
        "gradient_accumulation_steps": job.k,
        "num_train_epochs": 1,
        "max_grad_norm": 0,
        "use_cpu": job.device == "cpu",
        "ddp_backend": dist.get_backend() if ranks() > 1 else None,
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
        "save_strategy": "no",
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
    } | job.settings


def trainer_for(job, kind=None, **parts):
    transformers = pytest.importorskip("transformers")
    arguments = parts.pop("args", None) or transformers.TrainingArguments(**arguments_for(job))
    parts = {"train_dataset": job.rows, "optimizers": (job.recorder(), None)} | parts
    trainer = (kind or transformers.Trainer)(job.model, args=arguments, **parts)
    trainer._get_train_sampler = lambda *_: None  # rows in order
    return job.mend(trainer)


def steps_of(trainer, job):
    recorder = trainer.optimizer
    trainer.train()
    job.logged += [each["loss"] for each in trainer.state.log_history if "loss" in each]
    return recorder.steps


def in_stock_trainer(job, **parts):
    return steps_of(trainer_for(job, **parts), job)


def in_trainer(job):
    class OwnLoss(pytest.importorskip("transformers").Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return job.loss(model(**inputs), inputs, job.model)

    return in_stock_trainer(job, kind=OwnLoss)


def module_for(job):
    class Module(pytest.importorskip("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch, index):
            loss = job.loss(self.model(**batch), batch, self.model)
            self.log("loss", loss, on_step=True, on_epoch=True)
            return loss

        def on_train_batch_end(self, *_):
            if len(self.recorder.steps) > len(job.logged):
                job.logged.append(self.trainer.callback_metrics["loss_step"].item())

        def configure_optimizers(self):
            self.recorder = job.recorder()
            return self.recorder

    return Module()


def lightning_for(job):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    settings = dict.fromkeys((*quiet, "use_distributed_sampler"), False) | {
        "accumulate_grad_batches": job.k,
        "max_epochs": 1,
        "accelerator": job.device,
        "devices": ranks(),
    }
    return job.mend(pytest.importorskip("lightning").Trainer(**settings | job.settings))


def in_lightning(job, module=None):
    module, rank = module or module_for(job), dist.get_rank() if ranks() > 1 else 0
    lightning_for(job).fit(module, DataLoader(job.rows[rank :: ranks()], job.micro_batch))
    return module.recorder.steps


FRAMEWORKS = {"trainer": in_trainer, "lightning": in_lightning, "accelerate": in_accelerate}
