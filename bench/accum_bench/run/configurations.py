"""Which configurations a run holds, once its workloads and machines are known."""

from accum_bench.catalogue import GRAD_CACHED, TUNED, is_users_own, takes
from accum_bench.errors import InputError
from accum_bench.results.schema import Configuration, Device, Workload
from accum_bench.suites.suite import Suite, configurations

_INSTEAD_OF_TUNED = {"causal_lm": TUNED, "sums": "fused", "whole_batch": GRAD_CACHED}
_NEEDS = {
    TUNED: "a causal language model, so it takes no --workload and no other head. Try fused",
    GRAD_CACHED: "a WholeBatchObjective, as in --workload contrastive",
}


def configurations_of(
    suites: dict[Device, Suite], workloads: list[Workload], nodes: int, names_strategies: bool
) -> list[Configuration]:
    found = []
    for workload in workloads:
        own = []
        for device, suite in suites.items():
            for each in configurations(suite, workload.name, device):
                if each.strategy == TUNED and not names_strategies:
                    each = each.model_copy(update={"strategy": _INSTEAD_OF_TUNED[workload.loss]})
                _require_fit(each, workload, nodes)
                own.append(each)
        fitting = [each for each in dict.fromkeys(own) if takes(each.strategy, workload.loss)]
        if not fitting:
            require_takes(own[0].strategy, [workload])
        found += fitting
    for name in next(iter(suites.values())).sweep.strategy if names_strategies else ():
        require_takes(name, workloads)
    return found


def require_takes(strategy: str, workloads: list[Workload]) -> None:
    if not any(takes(strategy, workload.loss) for workload in workloads):
        raise InputError(f"{strategy} needs {_NEEDS[strategy]}.")


def _require_fit(each: Configuration, workload: Workload, nodes: int) -> None:
    if each.ranks > 1 and each.ranks % nodes:
        raise InputError(f"--ranks counts all nodes, and {nodes} cannot share {each.ranks} evenly.")
    if each.parallel == "hsdp" and each.ranks % max(2, nodes):
        raise InputError(f"hsdp keeps two copies of the shards, so {each.ranks} ranks do not fit.")
    fewer, extra = divmod(each.batch, each.ranks)
    is_uneven = extra and fewer % each.micro_batch == 0
    if is_uneven and is_users_own(each.strategy) and workload.loss != "causal_lm":
        raise InputError(
            f"{each.batch} rows in micro-batches of {each.micro_batch} give {each.ranks} ranks "
            f"different k, on which {each.strategy} could hang. Choose a batch that they divide."
        )
