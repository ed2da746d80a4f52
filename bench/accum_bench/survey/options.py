"""From the options to a survey's header, before anything is launched."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from accum_bench.errors import InputError, unknown
from accum_bench.frameworks.catalogue import FRAMEWORKS
from accum_bench.process import machine
from accum_bench.results import digests
from accum_bench.results.sources import Sources
from accum_bench.survey.catalogue import SCENARIOS
from accum_bench.survey.models import every_model, model_named
from accum_bench.survey.records import Entrant, Header, Model
from accum_bench.survey.scripts import workaround_text
from accum_bench.workloads.head_names import DEFAULT_MODELS

_LIST_VERSIONS = """
import importlib.metadata as m, json, sys
sys.path = [each for each in sys.path if each]
found = {}
for name in sys.argv[1:]:
    try: found[name] = m.version(name)
    except m.PackageNotFoundError: pass
print(json.dumps(found))
"""
_LIST_FOLDERS = """
import importlib.util, json, os, sys
sys.path = [each for each in sys.path if each]
specs = filter(None, map(importlib.util.find_spec, sys.argv[1:]))
print(json.dumps({each.name: os.path.dirname(each.origin) for each in specs if each.origin}))
"""


@dataclass(frozen=True)
class SurveyOptions:
    frameworks: list[str]
    models: list[str]
    all_models: bool
    scenarios: list[str]
    ranks: list[int]
    environments: list[str]


def plan(options: SurveyOptions, stamp: dict[str, Any]) -> tuple[Header, list[str]]:
    """The header, and each entrant's Python. Paths stay out of results, which are shared."""
    narrow = options.all_models
    frameworks = _chosen(
        "framework", options.frameworks, FRAMEWORKS, "transformers" if narrow else ""
    )
    scenarios = _chosen("scenario", options.scenarios, SCENARIOS, "ragged" if narrow else "")
    ranks = sorted(set(options.ranks)) or ([1] if narrow else [1, 2])
    if not set(ranks) <= {1, 2}:
        raise InputError("--ranks is 1 or 2 here. accum-bench audit takes any number.")
    if options.all_models and options.models:
        raise InputError("Give --model or --all-models, not both.")
    places = [(name, sys.executable) for name in frameworks]
    places += map(_environment, options.environments)
    places.sort(key=lambda place: list(FRAMEWORKS).index(place[0]))
    found = {
        each.title: (each, python) for name, python in places for each in _entrants(name, python)
    }
    workarounds = dict.fromkeys(w for name, _ in places for w in FRAMEWORKS[name].workarounds)
    header = Header(
        **stamp,
        entrants=[entrant for entrant, _ in found.values()],
        models=_models(options),
        environment=machine.describe([]),
        scenarios=scenarios,
        ranks=ranks,
        all_models=options.all_models,
        workarounds={name: workaround_text(name) for name in workarounds},
    )
    if not header.cells():
        raise InputError("TRL's SFTTrainer takes only causal language models, and none was named.")
    return header, [python for _, python in found.values()]


def sources_of(header: Header, pythons: list[str]) -> Sources:
    """The frameworks' own code, which a checkout can change under one version number."""
    modules: dict[str, dict[str, str]] = {python: {} for python in pythons}
    for entrant, python in zip(header.entrants, pythons, strict=True):
        for package, version in entrant.versions.items():
            if package != "torch":
                modules[python][package.removeprefix("pytorch-")] = version
    probes = {}
    for number, (python, versions) in enumerate(modules.items(), start=1):
        asked = subprocess.run([python, "-c", _LIST_FOLDERS, *versions], capture_output=True)
        for module, folder in json.loads(asked.stdout.splitlines()[-1]).items():
            name = f"the code of {module} {versions[module]} in environment {number}"
            probes[name] = partial(digests.of_path, Path(folder))
    return Sources(probes=probes)


def _chosen(what: str, given: list[str], valid: Collection[str], only: str) -> list[str]:
    for name in given:
        if name not in valid:
            raise InputError(f"--{what}: {unknown(what, name, valid)}")
    return [name for name in valid if (name in given if given else only in ("", name))]


def _environment(given: str) -> tuple[str, str]:
    name, _, python = given.partition("=")
    if name not in FRAMEWORKS or not python:
        raise InputError(
            f"--environment takes FRAMEWORK=PYTHON, with one of {', '.join(FRAMEWORKS)}."
        )
    if not (found := shutil.which(os.path.expanduser(python))):
        raise InputError(f"--environment: there is no program {python}.")
    return name, os.path.abspath(found)  # not resolved: a virtual environment's is a link


def _entrants(name: str, python: str) -> list[Entrant]:
    framework = FRAMEWORKS[name]
    helper = ["accelerate"] if name in ("transformers", "trl") else []
    needed = list(dict.fromkeys([framework.package, "transformers", *helper, "torch"]))
    asked = subprocess.run([python, "-c", _LIST_VERSIONS, *needed], capture_output=True, text=True)
    try:
        versions = json.loads(asked.stdout.splitlines()[-1])
    except (ValueError, IndexError) as error:
        raise InputError(f"--environment: {python} is not a Python of 3.10 or newer.") from error
    missing = [package for package in needed if package not in versions]
    return [
        Entrant(framework=name, variant=variant, versions=versions, missing=missing)
        for variant, _ in framework.variants
    ]


def _models(options: SurveyOptions) -> list[Model]:
    known = {name: Model(name=name, model_type=name, head=h) for name, h in DEFAULT_MODELS.items()}
    # At the config's default of 0.001, the balance loss would hardly show.
    known["mixtral"] = known["mixtral"].model_copy(update={"given": {"router_aux_loss_coef": 0.02}})
    if not options.all_models and set(options.models) <= known.keys():
        return [known[name] for name in dict.fromkeys(options.models or known)]
    if importlib.util.find_spec("transformers") is None:
        raise InputError("Finding other models needs transformers: run pip install transformers.")
    if options.all_models:
        return every_model()
    return [known.get(name) or model_named(name) for name in dict.fromkeys(options.models)]
