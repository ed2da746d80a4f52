"""Each session makes its own environment. Arguments after `--` go to the session's command."""

import shutil
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "virtualenv"
nox.options.reuse_venv = "yes"


_OLD_TRAINER = ["torch==2.13.0", "transformers==4.45.2", "accelerate==0.34.2"]
_OLDEST_FRAMEWORKS = [
    *("torch==2.13.0", "transformers==5.0.0", "accelerate==1.4.0", "trl==1.7.0"),
    *("lightning==2.1.0", "deepspeed==0.16.0", "setuptools<80"),  # it needs pkg_resources
]
_STUDIES = {"PYTHONPATH": str(Path(__file__).with_name("bench").resolve())}  # not installed
_STRONGEST = [
    f"--entrant={name}"
    for name in (
        *("trainer_kept_logits", "trainer_flattening_kept_logits", "trainer_liger"),
        *("trainer_liger_flattening", "trl_batch_rebalance", "trl_padding_free", "tuned"),
    )
]
# Most of the time goes into starting Python. A third worker uses two cores while the others wait.
_PYTEST = ["pytest", "--numprocesses=3", "--dist=loadfile"]


def _install(session: nox.Session, *extras: str) -> None:
    project = f".[{','.join(extras)}]" if extras else "."
    session.install("--constraint", "constraints.txt", "--editable", project)


def _peers_extra() -> str:
    return "liger" if shutil.which("nvidia-smi") else "frameworks"


def _run_study(session: nox.Session) -> None:
    session.run("python", "-m", "studies", session.name, *session.posargs, env=_STUDIES)


@nox.session
def bench(session: nox.Session) -> None:
    """Verify and measure the strategies, and on a GPU the peers. Reports go under results/."""
    # A suite file can name a model too.
    needs_transformers = any(
        argument.startswith(("--model", "--tokenizer")) or argument.endswith(".toml")
        for argument in session.posargs
    )
    _install(session, *(["hf"] if needs_transformers else []))
    session.run("accum-bench", "run", *session.posargs)
    gib = _gpu_gib(session) if shutil.which("nvidia-smi") and not session.posargs else 0
    if gib >= 21:
        model = ["--model=1b"] if gib >= 70 else ["--model=135m", "--precision=bf16"]
        session.notify("peers", [*model, *_STRONGEST])


def _gpu_gib(session: nox.Session) -> float:
    code = "import torch.cuda as c; print(c.is_available() and c.mem_get_info()[1] / 2**30 or 0)"
    printed = session.run("python", "-c", code, silent=True, stderr=None)
    return float(printed) if isinstance(printed, str) else 0


@nox.session
def peers(session: nox.Session) -> None:
    """Time Trainer, TRL, Accelerate and Lightning beside our strategies."""
    _install(session, _peers_extra())
    session.run("accum-bench", "peers", *session.posargs)


@nox.session
def survey(session: nox.Session) -> None:
    """Check the pinned frameworks, and a Trainer from before October 2024's fix, on tiny models."""
    session.env["DS_BUILD_OPS"] = "0"
    _install(session, "frameworks", "deepspeed")
    narrowed = {"--all-models", "--framework"} & {each.split("=")[0] for each in session.posargs}
    old = [] if narrowed else ["--environment", f"transformers={_old_trainer(session)}"]
    session.run("accum-bench", "survey", *old, *session.posargs)


def _old_trainer(session: nox.Session) -> str:
    python = ".nox/old-trainer/bin/python"
    session.run_install("python", "-m", "venv", ".nox/old-trainer")
    session.run_install(python, "-m", "pip", "install", "--quiet", *_OLD_TRAINER, external=True)
    return python


@nox.session
def tests(session: nox.Session) -> None:
    """Run pytest. The tests marked `gpu` are skipped where there is none."""
    session.env["DS_BUILD_OPS"] = "0"
    _install(session, "dev", "frameworks", "deepspeed")
    session.run(*_PYTEST, *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session
@nox.parametrize("torch", ["2.9.1", "2.14.1"])
def compat(session: nox.Session, torch: str) -> None:
    """Run the tests on other releases of torch, with transformers but no other framework."""
    pins = Path("constraints.txt").read_text(encoding="utf-8").split()
    hf = [each for each in pins if each.startswith(("transformers=", "accelerate=", "peft="))]
    session.install(f"torch=={torch}", *hf, "--editable", ".[dev,hf]")
    session.run(*_PYTEST, *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session
def oldest_frameworks(session: nox.Session) -> None:
    """Test make_exact on the oldest release of each framework that pyproject.toml allows."""
    session.env["DS_BUILD_OPS"] = "0"
    session.install(*_OLDEST_FRAMEWORKS, "--editable", ".[dev]")
    session.run(*_PYTEST, "tests/impls/trainers", *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session
def gpu(session: nox.Session) -> None:
    """Run the tests marked `gpu`, and fail where there is none."""
    _install(session, "dev", _peers_extra())
    session.run("pytest", "-m", "gpu", "--require-gpu", *session.posargs)


@nox.session
def micro(session: nox.Session) -> None:
    """Time single-process steps with pytest-benchmark."""
    _install(session, "dev")
    options = ["--benchmark-columns=median,iqr,rounds", "--benchmark-sort=mean"]
    session.run("pytest", "bench/micro", *options, *session.posargs)


@nox.session
def calibrate(session: nox.Session) -> None:
    """Measure the verifier's false alarms and catches, and write a report under results/."""
    _install(session)
    _run_study(session)


@nox.session
def audit_cost(session: nox.Session) -> None:
    """Time an audit against its runs without the probe. Give sizes, such as 1M 135M."""
    _install(session, "hf")
    _run_study(session)


@nox.session
def one_run(session: nox.Session) -> None:
    """Measure watch and the audit in one run. Give parts: verdicts, watch, audit-1M, audit-135M."""
    _install(session, "frameworks", "deepspeed")
    _run_study(session)


@nox.session
def bf16_sums(session: nox.Session) -> None:
    """Plot the error of bf16 parameters' gradient against k, with and without fp32 sums."""
    _install(session)
    _run_study(session)


@nox.session
def overheads(session: nox.Session) -> None:
    """Measure the library's own time and memory, the ranks' balance, and planning a split."""
    _install(session, "hf")
    _run_study(session)


@nox.session
def make_exact_cost(session: nox.Session) -> None:
    """Time each framework's steps with make_exact and without it."""
    _install(session, "frameworks")
    _run_study(session)


@nox.session
def false_alarms(session: nox.Session) -> None:
    """Measure how often compare flags identical code, and how often it finds a slowdown."""
    _install(session)
    _run_study(session)


@nox.session
def two_nodes(session: nox.Session) -> None:
    """Run on two network namespaces. Give the link's rate, such as 200mbit, then run's options."""
    _install(session)
    session.run("bench/two_nodes.sh", *session.posargs, external=True)


@nox.session
def api(session: nox.Session) -> None:
    """Write docs/api.md from the docstrings."""
    _install(session)
    session.run("python", "docs/api_page.py")


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, mypy on the source, and import-linter."""
    _install(session, "dev")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports", env=_STUDIES)
