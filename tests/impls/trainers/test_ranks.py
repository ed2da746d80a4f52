"""make_exact on two ranks, under DDP, FSDP2 and DeepSpeed."""

import gc
import os
import traceback
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from accum_bench.process.rank_pool import RankPool
from tests.impls.trainers.test_losses import EXACT, REFUSED
from tests.support.trainers import (
    FRAMEWORKS,
    Job,
    accelerator_for,
    in_lightning,
    in_stock_trainer,
    make_rows,
    module_for,
    trainer_for,
    worst_error,
)

pytestmark = pytest.mark.timeout(300)
ROWS = 16  # a window and a third of one
LOSSES = EXACT | {name: loss for name, (loss, _) in REFUSED.items()}


@pytest.fixture(scope="module")
def two_ranks(device):
    pytest.importorskip("lightning")
    pytest.importorskip("accelerate")
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("the frameworks give each rank a GPU of its own")
    ranks = RankPool(2, device, timeout=200)
    ranks.run(set_up, device)
    yield lambda function, *args: ranks.run(or_the_refusal, function, device, *args)
    ranks.close()


def set_up(device):
    gc.collect = lambda *_: 0
    os.environ["DS_ACCELERATOR"] = device
    dist.destroy_process_group = lambda *_: None  # Lightning's, at exit


def or_the_refusal(function, *args):
    try:
        return function(*args)
    except ValueError as error:
        if "_trainers" not in traceback.extract_tb(error.__traceback__)[-1].filename:
            raise
        return str(error)


def job_on(device, name, **options):
    # Rank 1 has no targets in the first micro-batch, however a framework shares the rows out.
    return Job(LOSSES[name], make_rows(ROWS, empty=(1, 2, 3)), device=device, **options)


def under_ddp(device, framework, name):
    return job_on(device, name).error(FRAMEWORKS[framework])


@pytest.mark.parametrize("name", ["token mean", "class weights", "masked", "two counts, a penalty"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_ddp(two_ranks, framework, name):
    assert max(two_ranks(under_ddp, framework, name)) < 1e-6


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_all_ranks_refuse_together(two_ranks, framework):
    assert all("other rows" in each for each in two_ranks(under_ddp, framework, "negatives"))


def of_a_model(device, name, head, options, way):
    from tests.impls.trainers.test_trainer import job_for, shifted

    def summed(output, labels, num_items_in_batch):
        return shifted(output, {"labels": labels}, reduction="sum") / num_items_in_batch

    job = job_for(name, head, options=options, device=device)
    job.rows = job.rows[:ROWS]
    job.settings = {"average_tokens_across_devices": way != "own count"}
    expected, losses = job.full_batch()
    steps = in_stock_trainer(job, compute_loss_func=summed if way else None)
    assert job.logged == pytest.approx(losses, abs=1e-4)
    return worst_error(steps, expected)


@pytest.mark.parametrize(
    "case",
    [
        ("llama", "CausalLM", {}, None),
        ("gpt2", "CausalLM", {}, "all ranks' count"),
        ("gpt2", "CausalLM", {}, "own count"),
        ("gpt2", "CausalLM", {"tuned": True}, None),
        ("bert", "QuestionAnswering", {}, None),
    ],
    ids=str,
)
def test_trainer_with_transformers_models(two_ranks, case):
    assert two_ranks(of_a_model, *case) == pytest.approx([0, 0], abs=1e-5)


def under_fsdp2(device, framework, name):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    job = job_on(device, name)
    job.model.log_scale = torch.nn.Parameter(torch.ones(1))  # FSDP2 takes no scalar
    expected, _ = job.full_batch()

    def shard(*_, **__):
        mesh = init_device_mesh(device, (2,))
        for each in (job.model.mix, job.model.head, job.model):
            fully_shard(each, mesh=mesh)
        return job.model

    if framework == "lightning":
        strategies = pytest.importorskip("lightning.pytorch.strategies")
        job.settings = {"strategy": strategies.ModelParallelStrategy(2, 1)}
        module = module_for(job)
        module.configure_model = shard
        return worst_error(in_lightning(job, module), expected)
    # Accelerate shards only on a GPU, so it is handed a model that is sharded already.
    shard()
    with (
        mock.patch("accelerate.Accelerator.prepare_model", lambda self, model, **_: model),
        mock.patch("accelerate.Accelerator.is_fsdp2", True),
        mock.patch(
            "accelerate.Accelerator._prepare_fsdp2", lambda self, *each: prepare(self, each)
        ),
    ):
        return worst_error(FRAMEWORKS[framework](job), expected)


def prepare(accelerator, objects):
    accelerator._models += [each for each in objects if isinstance(each, torch.nn.Module)]
    return [accelerator._prepare_one(each, first_pass=True) for each in objects]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_fsdp2(two_ranks, framework):
    pytest.importorskip(
        *(("lightning", "2.3") if framework == "lightning" else ("accelerate", "1.6"))
    )
    assert max(two_ranks(under_fsdp2, framework, "z-loss")) < 1e-6
    assert all("other rows" in each for each in two_ranks(under_fsdp2, framework, "negatives"))
    assert all("under FSDP" in each for each in two_ranks(under_fsdp2, framework, "two counts"))


def z_loss(output, batch):
    is_target = batch["labels"][:, 1:] != -100
    return 0.1 * (output.logits[:, :-1].logsumexp(-1) ** 2 * is_target).sum() / is_target.sum()


def under_deepspeed(device, framework, stage, limit, extra):
    """One step of SGD, since DeepSpeed keeps its gradient to itself."""
    import deepspeed
    from accelerate import DeepSpeedPlugin, DistributedType

    from tests.impls.trainers.test_trainer import job_for

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it has to be compiled
    pytest.importorskip("transformers.integrations.deepspeed").unset_hf_deepspeed_config()
    job = job_for("gpt2", device="deepspeed")
    job.rows = job.rows[:12]
    if framework == "trainer":  # whose count for GPT-2 is wrong, beside a term with the right one
        job.loss = lambda output, batch, _: output.loss + z_loss(output, batch)
    ((expected,), _), parameters = job.full_batch(), list(job.model.parameters())
    before = torch.nn.utils.parameters_to_vector(parameters).detach().clone()
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 3,
        "gradient_clipping": limit,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100_000},
    } | extra
    optimizer = torch.optim.SGD(parameters, lr=100.0)
    # Accelerate looks for DeepSpeed's other ranks only on a GPU.
    backend = mock.Mock(return_value=(dist.get_backend(), DistributedType.MULTI_CPU))
    on_a_cpu = mock.patch("accelerate.PartialState._prepare_backend", backend)
    with mock.patch.dict(os.environ), on_a_cpu if device == "cpu" else nullcontext():
        if framework == "trainer":
            job.settings = {"deepspeed": config, "max_grad_norm": limit, "ddp_backend": None}
            job.settings |= {"bf16": "bf16" in extra, "lr_scheduler_type": "constant"}

            class Own(pytest.importorskip("transformers").Trainer):
                def compute_loss(self, model, inputs, return_outputs=False, **count):
                    loss, output = super().compute_loss(model, inputs, True, **count)
                    return loss + z_loss(output, inputs)

            trainer = trainer_for(job, Own, optimizers=(None, None))
            trainer.create_optimizer = lambda *_: optimizer
            trainer.train()
            engine = trainer.model_wrapped
        else:
            accelerator = accelerator_for(job, deepspeed_plugin=DeepSpeedPlugin(config))
            engine, _, loader = accelerator.prepare(job.model, optimizer, DataLoader(job.rows, 2))
            for batch in loader:
                with accelerator.accumulate(engine):
                    accelerator.backward(engine(**batch).loss)
    with deepspeed.zero.GatheredParameters(parameters):
        after = torch.nn.utils.parameters_to_vector(parameters).detach().float().cpu()
    engine.destroy()
    expected *= min(1, limit / expected.norm()) if limit else 1
    return worst_error([(before - after).double() / 100], [expected])


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize(("framework", "limit"), [("trainer", 0), ("accelerate", 0.1)])
def test_deepspeed(two_ranks, framework, stage, limit):
    pytest.importorskip("deepspeed")
    if framework == "accelerate":
        pytest.importorskip("accelerate", "1.10")  # accumulate() raised under DeepSpeed before
    errors = two_ranks(under_deepspeed, framework, stage, limit, {})
    assert errors == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.parametrize(("stage", "sums"), [(0, "bf16"), (1, "fp32"), (2, "bf16")])
def test_deepspeed_in_bf16(two_ranks, stage, sums):
    pytest.importorskip("deepspeed", "0.18")
    pytest.importorskip("accelerate", "1.10")
    extra = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": sums}}
    assert max(two_ranks(under_deepspeed, "accelerate", stage, 0, extra)) < 0.03
