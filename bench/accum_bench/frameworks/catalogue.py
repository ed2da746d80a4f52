"""The frameworks that have a driver. A survey's worker reads this, so it imports no library."""

from typing import Any, NamedTuple

MAKE_EXACT = "make_exact"


class Framework(NamedTuple):
    title: str
    package: str
    workarounds: tuple[str, ...]  # files of frameworks/workarounds, tried in this order
    variants: tuple[tuple[str, dict[str, Any]], ...] = (("", {}),)
    only_head: str | None = None
    retries: bool = False  # after running out of memory


FRAMEWORKS = {
    "transformers": Framework(
        "Trainer", "transformers", (MAKE_EXACT, "split_in_trainer"), retries=True
    ),
    "trl": Framework("TRL", "trl", (MAKE_EXACT,), only_head="causal-lm", retries=True),
    "accelerate": Framework("Accelerate", "accelerate", (MAKE_EXACT,), retries=True),
    "lightning": Framework("Lightning", "lightning", (MAKE_EXACT,)),
    "ignite": Framework("Ignite", "pytorch-ignite", ("split_in_ignite",)),
    "deepspeed": Framework(
        "DeepSpeed",
        "deepspeed",
        ("split_in_deepspeed",),
        tuple((f"ZeRO {stage}", {"stage": stage}) for stage in range(4)),
    ),
}
