"""The verifier on two ranks."""

from contextlib import closing
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import accum_impls
from accum_bench.process.rank_pool import RankPool
from accum_bench.process.supervisor import LEAST_SET_UP_S
from accum_bench.verify.runner import prepare, run_on_ranks
from accum_impls import Objective, causal_lm, fused, split, token_normalized
from accum_impls.verify._cases.case import Scope
from accum_impls.verify._cases.fixed_cases import fixed_cases
from accum_impls.verify._cases.runner import shard
from accum_impls.verify._cases.toy_model import ToyLM, make_batch
from studies.calibration import loops, specimens
from studies.calibration.catalogue import FAULTY
from tests.support.classifier import checked, classifier, count_rows, examples, summed_loss
from tests.support.toy import RAGGED

ON_RANKS = [each for each in FAULTY if each.ranks == 2]


def verdicts(ranks, strategy, device, parallel="ddp", **scope):
    name = f"{strategy.__module__}:{strategy.__name__}"
    ranks.run_within(LEAST_SET_UP_S, prepare, name, parallel)
    for case in fixed_cases(Scope(ranks=2, **scope)):
        yield run_on_ranks(ranks, name, case, True, device=device, parallel=parallel)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
@pytest.mark.parametrize("strategy", [token_normalized, fused])
def test_our_exact_strategies_pass(two_ranks, device, strategy, parallel):
    scope = {"precisions": ("fp32", "bf16", "fp16"), "uneven_ranks": parallel == "ddp"}
    for verdict in verdicts(two_ranks, strategy, device, parallel, several_terms=True, **scope):
        verdict.assert_passed()


@pytest.mark.parametrize(
    "specimen", [s for s in ON_RANKS if s.cause != "hang"], ids=lambda s: s.name
)
def test_a_faulty_specimen_is_caught_and_named(two_ranks, device, specimen):
    first = next(verdicts(two_ranks, specimen.strategy, device))
    assert (first.verdict, first.cause) == ("fail", specimen.cause)


@pytest.mark.parametrize(
    ("strategy", "cause"),
    [(accum_impls.naive, "mean_of_means"), (specimens.counts_its_own_rank, "per_rank_denominator")],
)
def test_faults_are_named_under_fsdp2(two_ranks, device, strategy, cause):
    assert next(verdicts(two_ranks, strategy, device, "fsdp2")).cause == cause


@pytest.mark.parametrize(
    "specimen", [s for s in ON_RANKS if s.cause == "hang"], ids=lambda s: s.name
)
def test_a_hang_becomes_a_verdict(specimen):
    with closing(RankPool(2, "cpu", timeout=12)) as ranks:
        first = next(each for each in verdicts(ranks, specimen.strategy, "cpu") if not each)
    assert (first.verdict, first.cause) == ("fail", "hang")


def on_rank_checked(strategy, form):
    rank, batch = dist.get_rank(), examples(14)
    torch.manual_seed(rank)  # the first rank's weights count, as under DDP

    def own(whole):
        return split(whole, 9)[rank]

    def in_two(share):
        return split(share, 5 - 2 * rank)

    batch, cut = {
        "a share": (own(batch), in_two),
        "the whole, cut by the user": (batch, lambda whole: in_two(own(whole))),
        "the whole, dealt": (batch, partial(split, rows=4)),
    }[form]
    return checked(strategy, classifier(), batch, split=cut, wrap=DistributedDataParallel)


@pytest.mark.parametrize("form", ["a share", "the whole, cut by the user", "the whole, dealt"])
@pytest.mark.parametrize(
    ("strategy", "cause"),
    [
        (token_normalized, None),
        (specimens.counts_its_own_rank, "per_rank_denominator"),
        # k is 2 as well, so these two have the same gradient.
        (specimens.leaves_the_average, "world_size_factor"),
        (specimens.divides_by_k_as_well, "divided_twice"),
    ],
)
def test_check_gives_every_rank_the_verdict(two_ranks, form, strategy, cause):
    first, second = two_ranks.run(on_rank_checked, strategy, form)
    assert first == second
    assert (first.verdict, first.cause) == ("fail" if cause else "pass", cause)


def on_rank_with_a_policy(device):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.manual_seed(0)
    wrap = partial(
        fully_shard,
        mesh=dist.device_mesh.init_device_mesh(device, (2,)),
        mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    )
    batch = tuple(each.to(device) for each in examples())
    return checked(token_normalized, classifier().to(device), batch, rows=3, wrap=wrap)


def test_fsdp2s_own_mixed_precision_is_no_fault(two_ranks, device):
    two_ranks.run(on_rank_with_a_policy, device)[0].assert_passed()


def on_rank_wrapped_already():
    with pytest.raises(ValueError, match="wrapped already") as caught:
        checked(model=DistributedDataParallel(nn.Linear(6, 4)))
    return str(caught.value)


def test_a_wrapped_model_is_refused_with_advice(two_ranks):
    assert all("wrap=" in message for message in two_ranks.run(on_rank_wrapped_already))


def on_rank_sharded(device, strategy, chunked_head):
    def wrap(model):
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(device, (2,))
        fully_shard(model.lm_head, mesh=mesh)
        return shard(model)

    torch.manual_seed(0)
    model, batch = ToyLM().to(device), make_batch([*RAGGED, ".ttt"], device=device)
    with torch.autocast(device, torch.bfloat16):
        return checked(strategy, model, batch, causal_lm(chunked_head), rows=2, wrap=wrap)


@pytest.mark.parametrize(("strategy", "chunked_head"), [(token_normalized, False), (fused, True)])
def test_fsdp2_with_autocast_around_the_window_is_exact(two_ranks, device, strategy, chunked_head):
    two_ranks.run(on_rank_sharded, device, strategy, chunked_head)[0].assert_passed()


def test_a_plain_loop_loses_gradients_there_and_is_told_why(two_ranks, device):
    verdict = two_ranks.run(on_rank_sharded, device, loops.divides_at_the_end, False)[0]
    assert (verdict.cause, "cache_enabled=False" in verdict.fix) == ("gradients_lost", True)


def on_rank_with_equal_counts(strategy):
    return checked(strategy, rows=3, wrap=DistributedDataParallel)


@pytest.mark.parametrize(
    ("strategy", "cause"),
    [(token_normalized, None), (specimens.counts_its_own_rank, "per_rank_denominator")],
)
def test_equal_counts_do_not_hide_a_denominator_for_each_rank(two_ranks, strategy, cause):
    verdict = two_ranks.run(on_rank_with_equal_counts, strategy)[0]
    assert (verdict.verdict, verdict.cause) == ("fail" if cause else "pass", cause)


def on_rank_with_a_temperature():
    temperature = nn.Parameter(torch.tensor(1.5))
    objective = Objective(lambda m, b: summed_loss(m, b) / temperature, count_rows)
    return checked(
        partial(loops.times, 1), objective=objective, rows=3, wrap=DistributedDataParallel
    )


def test_a_parameter_that_ddp_does_not_know_is_not_synced(two_ranks):
    verdict = two_ranks.run(on_rank_with_a_temperature)[0]
    assert (verdict.cause, "a part of the model" in verdict.fix) == ("not_synced", True)
