"""What this machine has, and which of its devices can be used."""

import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

from accum_bench.errors import InputError, unknown
from accum_bench.results.schema import Device, Environment

_DRIVER_FOLDER = Path("/proc/driver/nvidia/gpus")

# Run apart, so that this process keeps no context on a GPU that is about to be measured.
_TRY_GPUS = """
import torch
torch.cuda.init()
for index in range(torch.cuda.device_count()):
    try:
        (torch.ones(2, 2, device=index) @ torch.ones(2, 2, device=index)).sum().item()
        gpu = torch.cuda.get_device_properties(index)
        print("gpu", index, gpu.total_memory, gpu.major, gpu.name)
    except RuntimeError as error:
        print("unusable", index, str(error).strip().partition("\\n")[0])
"""
_IN_USE = re.compile(r"out of memory|ALLOC_FAILED|NOT_INITIALIZED|busy or unavailable")


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float
    has_bf16: bool


def choose_devices(requested: list[str]) -> tuple[list[Device], list[Gpu]]:
    for name in requested:
        if name not in ("auto", "cpu", "cuda"):
            raise InputError("--device: " + unknown("device", name, ["auto", "cpu", "cuda"]))
    gpus = [] if set(requested) == {"cpu"} else _usable_gpus()
    if "cuda" in requested and not gpus:
        raise InputError("--device cuda needs a GPU, and none is visible on this machine.")
    devices: list[Device] = ["cuda" if gpus and name != "cpu" else "cpu" for name in requested]
    return list(dict.fromkeys(devices)), gpus


def usable_cores() -> int:
    """The threads that all ranks share: OMP_NUM_THREADS, or else the physical cores."""
    if (setting := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(setting) > 0:
        return int(setting)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, (allowed, psutil.cpu_count(logical=False))), default=1)


def describe(gpus: list[Gpu]) -> Environment:
    versions = {"python": platform.python_version()}
    for package in ("accum-bench", "torch", "transformers"):
        if package != "transformers" or package in sys.modules:
            versions[package] = metadata.version(package)
    if gpus:
        import torch

        versions["cuda"] = str(torch.version.cuda)
    return Environment(
        cpu=_cpu_name(),
        cores=usable_cores(),
        memory_gib=round(psutil.virtual_memory().total / 2**30, 1),
        gpus=[f"{gpu.name} ({gpu.memory_gib:.0f} GiB)" for gpu in gpus],
        system=f"{platform.system()} {platform.machine()}",
        versions=versions,
    )


def _usable_gpus() -> list[Gpu]:
    import torch

    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []  # hidden on purpose
    if not (torch.cuda.device_count() or _driver_shows_gpu()):
        return []
    trial = subprocess.run([sys.executable, "-c", _TRY_GPUS], capture_output=True, text=True)
    found = re.findall(r"^gpu (\d+) (\d+) (\d+) (.*)$", trial.stdout, re.MULTILINE)
    unusable = dict(re.findall(r"^unusable (\d+) (.*)$", trial.stdout, re.MULTILINE))
    if not found:
        errors = re.findall(r"^[\w.]*Error: (.*)$", trial.stderr, re.MULTILINE)
        reasons = ["no device", *errors, *unusable.values()]
        if in_use := list(filter(_IN_USE.search, reasons)):
            raise InputError(
                f"No GPU of this machine is free ({in_use[-1]}). Wait for the programs that "
                "nvidia-smi lists, choose another with CUDA_VISIBLE_DEVICES, or pass --device cpu."
            )
        raise InputError(
            f"This machine has a GPU that torch {torch.__version__} cannot use ({reasons[-1]}). "
            "Install a build of torch that fits the driver, or pass --device cpu."
        )
    if unusable or trial.returncode:
        _show_only([int(index) for index, *_ in found], unusable)
    return [Gpu(name, int(size) / 2**30, int(major) >= 8) for _, size, major, name in found]


def _show_only(indices: list[int], unusable: dict[str, str]) -> None:
    """For this process and its children, which number the GPUs from 0."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")

    def label(index: int) -> str:
        return visible.split(",")[index].strip() if visible else str(index)

    for index, reason in unusable.items():
        print(f"GPU {label(int(index))} is left out: {reason}", file=sys.stderr)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(label, indices))


def _driver_shows_gpu() -> bool:
    if program := shutil.which("nvidia-smi"):
        listing = subprocess.run([program, "-L"], capture_output=True, text=True)
        if re.search(r"^GPU \d|version mismatch", listing.stdout, re.MULTILINE):
            return True
    # A container sees the host's folder even when it was given no GPU, but not the device files.
    return any(_DRIVER_FOLDER.glob("*")) and any(Path("/dev").glob("nvidia[0-9]*"))


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()
