"""The frameworks that have a driver. A survey's worker reads this, so it imports no library."""

from typing import Any, NamedTuple


class Framework(NamedTuple):
    title: str
    package: str
    workarounds: tuple[str, ...]  # files of frameworks/workarounds, tried in this order
    variants: tuple[tuple[str, dict[str, Any]], ...] = (("", {}),)
    only_head: str | None = None
    retries: bool = False  # after running out of memory


FRAMEWORKS = {
    "transformers": Framework(
        "Trainer",
        "transformers",
        ("shifted_count", "summed_loss", "split_in_trainer"),
        retries=True,
    ),
    "trl": Framework("TRL", "trl", ("shifted_count",), only_head="causal-lm", retries=True),
    "accelerate": Framework("Accelerate", "accelerate", ("split_in_accelerate",), retries=True),
    "lightning": Framework("Lightning", "lightning", ("split_in_lightning",)),
    "ignite": Framework("Ignite", "pytorch-ignite", ("split_in_ignite",)),
    "deepspeed": Framework(
        "DeepSpeed",
        "deepspeed",
        ("split_in_deepspeed",),
        tuple((f"ZeRO {stage}", {"stage": stage}) for stage in range(4)),
    ),
}
