"""The examples run, and the recipes that they replace are caught."""

import re
import runpy
import subprocess
import sys

import pytest

from accum_bench.process.torchrun import torchrun_environment
from accum_impls import Objective, split, token_normalized, verify
from accum_impls._core.terms import mean_loss
from tests import ROOT
from tests.support.trainers import new_accelerator_state

EXAMPLES = ROOT / "examples"


def assert_the_loss_falls(output):
    losses = [float(each) for each in re.findall(r"^loss (.*)", output, re.MULTILINE)]
    assert losses[-1] < losses[0] - 0.05


@pytest.mark.parametrize("name", ["contrastive", "ppo"])
def test_an_example_lowers_its_loss(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert_the_loss_falls(capsys.readouterr().out)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("name", ["out_of_memory", "sharded"])
def test_so_does_one_that_needs_its_own_processes(name):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, "--nproc-per-node=2"] if name == "sharded" else []
    done = subprocess.run(
        [sys.executable, *launcher, EXAMPLES / f"{name}.py"],
        env=torchrun_environment(1) | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert_the_loss_falls(done.stdout)
    assert ("Out of memory" in done.stderr) == (name == "out_of_memory")


def test_ppo_is_exact_and_slicing_without_dividing_or_whitening_each_piece_is_not():
    ppo = runpy.run_path(str(EXAMPLES / "ppo.py"))
    objective, whitened = ppo["PPO"], ppo["whitened"]
    model, batch = ppo["policy"](), whitened(ppo["rollouts"]())

    def never_divides(model, pieces, objective):
        for piece in pieces:
            counts = {name: each.double() for name, each in objective.count(piece).items()}
            mean_loss(objective.loss(model, piece), counts).backward()

    def cause(strategy, objective):
        return verify.check(strategy, model, batch, objective, split=lambda b: split(b, 4)).cause

    each_piece = Objective(lambda m, piece: objective.loss(m, whitened(piece)), objective.count)
    assert cause(token_normalized, objective) is None
    assert cause(never_divides, objective) == "not_divided"
    assert cause(token_normalized, each_piece) == "batch_coupled"


@pytest.mark.timeout(300)
def test_the_lightning_module_passes_an_audit_on_two_ranks_with_a_short_window(tmp_path):
    pytest.importorskip("lightning")
    command = [sys.executable, "-m", "accum_bench", "audit", "--batch=16", "--micro-batch=2"]
    command += ["--ranks=2", "--", "env", "CUDA_VISIBLE_DEVICES=", sys.executable]
    command += [EXAMPLES / "lightning_module.py", "{micro_batch}", "{accum_steps}", "{ranks}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "10 = 4 × 2 + 2 × 1, 2 ranks" in done.stdout


def blocks_of(page, language):
    text = (ROOT / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def edited(script, diff):
    before, after = (re.findall(rf"^[ {sign}](.*\n)", diff, re.MULTILINE) for sign in "-+")
    assert script.count("".join(before)) == 1
    return script.replace("".join(before), "".join(after))


def wording(text):
    """Without the numbers, which follow the help text of each release of Python."""
    return " ".join(re.sub(r"\d+(\.\d+)?", "N", text).split())


@pytest.mark.timeout(300)
def test_the_first_audit_fails_as_the_readme_and_the_tutorial_show(tmp_path):
    pytest.importorskip("transformers")
    command = [sys.executable, "-m", "accum_bench", "audit", "--", "env", "CUDA_VISIBLE_DEVICES="]
    command += [sys.executable, EXAMPLES / "finetune.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    (in_readme,) = blocks_of("README.md", "text")
    (in_tutorial,) = (each for each in blocks_of("docs/tutorial.md", "console") if "FAIL" in each)
    for shown in (in_readme, in_tutorial.partition("\n")[2].removesuffix("...\n")):
        assert wording(done.stdout).startswith(wording(shown))


def test_the_tutorials_edits_mend_that_script(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--rows=20", "--bs=2"])
    mend, tune, watch = blocks_of("docs/tutorial.md", "diff")
    assert blocks_of("README.md", "diff") == [mend]
    faulty = (EXAMPLES / "finetune.py").read_text("utf-8")

    def verdict(script):
        new_accelerator_state()
        exec(edited(script, watch), names := {})
        return names["watched"].verdict

    with pytest.raises(AssertionError, match="miscounted_denominator"):
        verdict(f"import accum_impls\n{faulty}")
    assert verdict(edited(faulty, mend))
    assert verdict(edited(edited(faulty, mend), tune))
