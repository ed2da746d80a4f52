"""Copied to sitecustomize.py, in a folder that comes first on the script's PYTHONPATH."""

import importlib
import os
import sys


def _load() -> None:
    importlib.import_module("_accum_probe.start").start()
    here, this_module = os.path.dirname(__file__), sys.modules.pop("sitecustomize")
    sys.path[:] = [entry for entry in sys.path if entry != here]
    try:
        importlib.import_module("sitecustomize")  # the one that this file hides
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)


if __name__ == "sitecustomize":
    _load()
