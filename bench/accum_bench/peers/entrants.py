"""Who takes part, in words and without torch."""

from dataclasses import dataclass, field
from typing import Any

from accum_bench.catalogue import TUNED

OURS = "accum_impls"
PLAIN = "token_normalized"
TUNED_TRAINER = "trainer_tuned"

# The release that brought each setting. An older one would run something else without a word.
_SINCE = {
    ("sampling", "group_by_length"): ("transformers", (5, 2)),
    ("sampling", "batch_rebalance"): ("transformers", (5, 17)),
    ("kept_logits", True): ("transformers", (5, 21)),
    ("liger", True): ("liger_kernel", (0, 8)),
}
_TRL_CHUNKS_ITS_HEAD = (1, 7)  # by default


@dataclass(frozen=True)
class Entrant:
    framework: str  # drivers/with_NAME.py drives it
    does: str
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def is_peer(self) -> bool:
        return self.framework != OURS and "exact" not in self.settings

    @property
    def needs_a_gpu(self) -> bool:
        return "liger" in self.settings

    @property
    def least_releases(self) -> dict[str, tuple[int, int]]:
        least = {"trl": _TRL_CHUNKS_ITS_HEAD} if self.framework == "trl" else {}
        return least | dict(
            sorted(_SINCE[each] for each in self.settings.items() if each in _SINCE)
        )

    @property
    def fallback_on_a_cpu(self) -> str | None:
        if self.framework == "trl":
            return "TRL computes logits for prompts too, which it skips only with Triton on a GPU"
        return None

    @property
    def driver(self) -> str:
        return f"accum_bench.peers.drivers.with_{self.framework}"


_REBALANCE, _FLAT = {"sampling": "batch_rebalance"}, {"flattening": True}
_KEPT, _LIGER = {"kept_logits": True}, {"liger": True}
_IN_PLACE, _HEAD = {"in_place": True}, {"head": True}
_CUT, _PACK = {"cut": "split_by_tokens"}, {"cut": "pack"}
ENTRANTS = {
    "trainer": Entrant("transformers", "transformers' Trainer with its default sampler"),
    "trainer_group_by_length": Entrant(
        "transformers", "Trainer, grouping rows by length", {"sampling": "group_by_length"}
    ),
    "trainer_batch_rebalance": Entrant(
        "transformers", "Trainer, cutting each batch into k pieces of equal cost", _REBALANCE
    ),
    "trainer_kept_logits": Entrant(
        "transformers",
        "Trainer with batch_rebalance, and a collator that passes logits_to_keep and shift_labels",
        _REBALANCE | _KEPT,
    ),
    "trainer_flattening": Entrant("transformers", "Trainer with DataCollatorWithFlattening", _FLAT),
    "trainer_flattening_kept_logits": Entrant(
        "transformers",
        "Trainer with DataCollatorWithFlattening, also passing logits_to_keep and shift_labels",
        _FLAT | _KEPT,
    ),
    "trainer_liger": Entrant(
        "transformers", "Trainer with batch_rebalance and Liger's kernels", _REBALANCE | _LIGER
    ),
    "trainer_liger_flattening": Entrant(
        "transformers", "Trainer with flattened rows and Liger's kernels", _FLAT | _LIGER
    ),
    "trl": Entrant("trl", "TRL's SFTTrainer with its own chunked head, without checkpointing"),
    "trl_batch_rebalance": Entrant("trl", "SFTTrainer with batch_rebalance", _REBALANCE),
    "trl_padding_free": Entrant("trl", "SFTTrainer with padding_free", {"padding_free": True}),
    "accelerate": Entrant("accelerate", "a loop in Accelerate's accumulate()"),
    "lightning": Entrant("lightning", "Lightning's accumulate_grad_batches, bare-bones"),
    PLAIN: Entrant(OURS, "exact accumulation of a loader's micro-batches, with no lever"),
    "cut_alone": Entrant(OURS, "only split_by_tokens, which cuts the padding", _CUT),
    "pack_alone": Entrant(OURS, "only pack, which lays the rows end to end", _PACK),
    "in_place_alone": Entrant(OURS, "only fused, which adds in place", _IN_PLACE),
    "head_alone": Entrant(OURS, "only causal_lm(chunked_head=True)", _HEAD),
    "all_but_head": Entrant(OURS, "pack and fused", _PACK | _IN_PLACE),
    "tuned_padded": Entrant(OURS, "tuned, with split_by_tokens for pack", _CUT | _IN_PLACE | _HEAD),
    TUNED_TRAINER: Entrant(
        "transformers",
        "Trainer after make_exact(trainer, tuned=True)",
        {"exact": True, "tuned": True},
    ),
    TUNED: Entrant(OURS, "pack, fused and the chunked head", _PACK | _IN_PLACE | _HEAD),
}
LEVERS = [name for name, each in ENTRANTS.items() if each.framework == OURS]
