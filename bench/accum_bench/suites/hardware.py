"""Which suite fits this machine, and how its ranks and precision give way to the GPUs."""

from accum_bench.errors import InputError
from accum_bench.process.machine import Gpu
from accum_bench.results.schema import Device
from accum_bench.suites.suite import BuiltinModel, Suite, Sweep

_GPU_SUITE_GIB = 14  # what a card sold as 16 GB offers


def fitting_suite(devices: list[Device], gpus: list[Gpu]) -> str:
    roomy = devices == ["cuda"] and min(gpu.memory_gib for gpu in gpus) >= _GPU_SUITE_GIB
    return "gpu" if roomy else "default"


def at_real_size(suite: Suite, gpus: list[Gpu]) -> Suite | None:
    """The suite's second workload as a suite of its own, if there is room for one of its models."""
    if (real := suite.real_size) is None:
        return None
    gib = min((gpu.memory_gib for gpu in gpus), default=0)
    if (model := next((each for each in real.models if each.least_gpu_gib <= gib), None)) is None:
        return None
    return Suite(
        builtin_model=BuiltinModel(**model.model_dump(exclude={"least_gpu_gib"})),
        **real.model_dump(exclude={"models"}),
        **suite.model_dump(include={"steps", "repeats", "timeout"}),
    )


def fit_to_gpus(suite: Suite, gpus: list[Gpu], chosen_by_user: set[str], nodes: int = 1) -> Suite:
    """A suite's ranks and precision give way to the hardware; the user's own options do not."""

    def fit(sweep: Sweep) -> Sweep:
        ranks = [count for count in sweep.ranks if count <= nodes * len(gpus)]
        if not ranks or ("ranks" in chosen_by_user and ranks != sweep.ranks):
            raise InputError(
                f"{max(sweep.ranks)} ranks need as many GPUs, and this machine has {len(gpus)}."
                if nodes == 1
                else f"{max(sweep.ranks)} ranks need as many GPUs, and {nodes} nodes like this one "
                f"have {nodes * len(gpus)}."
            )
        precision = sweep.precision
        if "precision" not in chosen_by_user and not all(gpu.has_bf16 for gpu in gpus):
            precision = ["fp16" if each == "bf16" else each for each in precision]
        return sweep.model_copy(update={"ranks": ranks, "precision": precision})

    also_verify = [fit(sweep) for sweep in suite.also_verify]
    return suite.model_copy(update={"sweep": fit(suite.sweep), "also_verify": also_verify})
