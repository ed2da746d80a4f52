"""`check_strategy`, the cases behind it, and each specimen that shows in one process."""

import ast

import pytest
from hypothesis import given

from accum_impls import loss_scaled, naive, token_normalized, verify
from accum_impls.verify._cases.case import Case, Scope, read_case
from accum_impls.verify._cases.fixed_cases import fixed_cases, ragged
from accum_impls.verify._cases.generators import cases
from accum_impls.verify._faults import FIXES
from studies.calibration import loops, specimens
from studies.calibration.catalogue import CORRECT, CORRECT_THROUGH_CHECK, FAULTY
from studies.calibration.trials import run_trial
from tests import ROOT


def failure_of(strategy, **options):
    with pytest.raises(AssertionError) as caught:
        verify.properties.check_strategy(strategy, **options)
    return str(caught.value)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_correct_strategy_passes(device, precision):
    calls = []

    def counting(model, pieces, objective, scaler=None):
        calls.append((len(pieces), scaler is not None))
        token_normalized(model, pieces, objective, scaler=scaler)

    verify.properties.check_strategy(
        counting, device=device, precision=precision, several_terms=True, examples=15
    )
    assert {1, 67} <= {k for k, _ in calls}
    assert {has_scaler for _, has_scaler in calls} == {precision == "fp16"}


@pytest.mark.parametrize("specimen", CORRECT, ids=lambda each: each.name)
def test_no_false_alarm_on_a_correct_specimen(specimen):
    for case in fixed_cases(Scope(("fp32", "fp64", "bf16", "fp16"))):
        assert run_trial(specimen.name, case).verdict == "pass"


def cases_for(specimen):
    """`check` gets one case, and has to find the fault there."""
    return [Case((ragged([4]),))] if specimen.through_check else fixed_cases(Scope())


@pytest.mark.parametrize("specimen", CORRECT_THROUGH_CHECK, ids=lambda each: each.name)
def test_nor_through_check(specimen):
    assert run_trial(specimen.name, *cases_for(specimen)).verdict == "pass"


@pytest.mark.parametrize("specimen", [s for s in FAULTY if s.ranks == 1], ids=lambda s: s.name)
def test_a_faulty_specimen_is_caught_and_named(specimen):
    trials = (run_trial(specimen.name, case) for case in cases_for(specimen))
    first = next(trial for trial in trials if trial.verdict != "pass")
    assert (first.verdict, first.cause) == ("fail", specimen.cause)


def test_every_cause_has_a_specimen_and_a_line_in_the_docs():
    of_a_whole_script = {"scheduler_units", "optimizer_settings", "different_samples"}
    undecided = {"randomness", "poor_baseline", "not_exercised"}
    assert {each.cause for each in FAULTY} == FIXES.keys() - of_a_whole_script - undecided
    page = (ROOT / "docs/faults.md").read_text("utf-8")
    assert [cause for cause in FIXES if f"| `{cause}` |" not in page] == []


@pytest.mark.parametrize("strategy", [naive, loss_scaled])
def test_a_failure_is_shrunk_and_can_be_replayed(strategy):
    message = failure_of(strategy)
    code = ast.literal_eval(message.rpartition("replay=")[2].removesuffix(")"))
    assert message.startswith("FAIL (mean_of_means)")
    assert read_case(code).size[0] == 2
    assert failure_of(strategy, replay=code).startswith("FAIL")
    verify.properties.check_strategy(token_normalized, replay=code)


def test_two_rows_are_found_also_where_hypothesis_finds_nothing(monkeypatch):
    monkeypatch.setattr("accum_impls.verify._cases.search._failing_cases", lambda *args: [])
    code = ast.literal_eval(failure_of(loss_scaled).rpartition("replay=")[2].removesuffix(")"))
    assert read_case(code).size[0] == 2


def test_a_fault_that_only_a_drawn_case_shows_is_found_and_named():
    def wrong_without_biases(model, pieces, objective):
        is_wrong = model.lm_head.bias is None
        (specimens.averages_the_means if is_wrong else token_normalized)(model, pieces, objective)

    message = failure_of(wrong_without_biases)
    assert message.startswith("FAIL (mean_of_means)")
    assert '"bias": false' in message


def test_counting_tokens_where_classes_have_weights():
    def counts_tokens(model, pieces, objective):
        total = sum((piece["labels"][:, 1:] != -100).sum() for piece in pieces)
        loops.accumulate(model, pieces, objective, lambda _: 1 / max(total.item(), 1))

    message = failure_of(counts_tokens)
    assert message.startswith("FAIL (miscounted_denominator)")
    assert "with class weights" in message


@pytest.mark.parametrize("epsilon", [1e-8, 9e-7])
def test_an_epsilon_beside_a_count_below_one_is_no_fault(epsilon):
    def guarded(model, pieces, objective):
        total = sum(map(objective.count, pieces)).item()
        loops.accumulate(model, pieces, objective, lambda _: 1 / (total + epsilon))

    case = Case((((("tt",),),),), loss="small_class_weights")
    verify.properties.check_strategy(guarded, replay=case.code)
    assert "clamp(min=1)" in failure_of(specimens.clamps_the_count, replay=case.code)


def test_a_strategy_that_raises_on_some_cases_fails_and_on_all_is_an_error():
    def forgets_unused_parameters(model, pieces, objective):
        loops.times(1, model, pieces, objective)
        for parameter in model.parameters():
            parameter.grad.mul_(1)

    assert "raised AttributeError" in failure_of(forgets_unused_parameters)
    with pytest.raises(ValueError, match="raised ZeroDivisionError"):
        verify.properties.check_strategy(lambda model, pieces, objective: 1 / 0)


@given(cases(Scope(("fp32", "bf16"), ranks=2, several_terms=True, uneven_ranks=True)))
def test_a_case_survives_its_code(case):
    assert read_case(case.code) == case


@pytest.mark.parametrize(
    "code",
    ["", "[]", "{}", '{"windows": []}', '{"windows": ["x"]}', '{"windows": [".t"], "loss": "l1"}'],
)
def test_a_broken_code_is_refused(code):
    with pytest.raises(ValueError, match="not a case to replay"):
        read_case(code)
