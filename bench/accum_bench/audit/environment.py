"""Puts the probe where the script's Python finds it, and turns trackers off."""

import compileall
import importlib.util
import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path

from accum_bench.audit.probe import settings as names
from accum_bench.audit.probe.settings import Settings

_PROBE = Path(__file__).with_name("probe")
_LIBRARY = Path(importlib.util.find_spec("accum_impls").origin).parent  # type: ignore
_TURNED_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "NEPTUNE_MODE": "debug",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_IN_SCRATCH = ("TMPDIR", "WANDB_DIR", "COMET_OFFLINE_DIRECTORY", "CLEARML_CACHE_DIR", "TRACKIO_DIR")


def prepare(settings: Settings) -> dict[str, str]:
    """Fills the run's folder, and returns the script's environment."""
    folder = Path(settings.folder)
    for name in (names.MARKS, names.RECORDS, names.LAYERS, names.TEMPORARY, names.DOWNLOADS):
        (folder / name).mkdir(parents=True)
    (folder / names.SETTINGS_FILE).write_text(json.dumps(asdict(settings)), encoding="utf-8")
    site = folder.parent / "site"
    if not site.exists():
        shutil.copytree(_PROBE, site / "_accum_probe")
        shutil.copyfile(_PROBE / "bootstrap.py", site / "sitecustomize.py")
        library = site / "_accum_probe/library"
        for package in ("_loss_graph", "_observer"):
            shutil.copytree(_LIBRARY / package, library / package)
        for module in ("_containers.py", "_torch.py"):
            shutil.copy(_LIBRARY / module, library)
        compileall.compile_dir(site, quiet=2)  # only what came without its bytecode
    scratch = folder / names.TEMPORARY
    return {
        "PYTHONHASHSEED": "0",  # a vocabulary made from a set has the same order in both runs
        **os.environ,
        **_TURNED_OFF,
        **({} if settings.is_one_run else {"NVIDIA_TF32_OVERRIDE": "0"}),
        **dict.fromkeys(_IN_SCRATCH, str(scratch)),
        "MLFLOW_TRACKING_URI": f"sqlite:///{scratch / 'mlflow.db'}",
        "PYTHONDONTWRITEBYTECODE": "1",  # it would be thrown away
        "LANGUAGE": "en",  # the guard reads other programs' errors
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH")))),
        names.FOLDER_VARIABLE: settings.folder,
    }
