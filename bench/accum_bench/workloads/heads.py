"""What --model NAME:HEAD stands for: a model type or a config, and one of its heads."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from accum_bench.data.heads import CAUSAL_LM, MASKED_LM, SEQ2SEQ, SEQUENCE
from accum_bench.errors import InputError, unknown
from accum_bench.workloads import huggingface
from accum_bench.workloads.head_names import DEFAULT_MODELS, HEADS

_MAPPING = re.compile(r"MODEL_FOR_(\w+)_MAPPING_NAMES")
_ALSO_ON_THE_HUB = ("gpt2", "openai-gpt", "ctrl")


@dataclass(frozen=True)
class NamedModel:
    name: str
    model_type: str
    head: str
    is_head_given: bool
    source: str | None  # as `locate` gives it; a model type has none
    config: Any  # and none of this
    saved_head: str | None


def model_named(
    given: str, heads: Collection[str] = HEADS, *, for_weights: bool = False
) -> NamedModel:
    """`heads` are those that the caller can run.

    `for_weights` is for a caller that trains the user's own model: a bare gpt2 is then the hub's,
    and a config that does not tell its head is refused, where else any head will do.
    """
    source, _, head = given.rpartition(":")
    if not source or Path(given).expanduser().exists():
        source, head = given, ""
    elif head not in HEADS:
        raise InputError(f"--model: {unknown('head', head, heads)}")
    transformers, located, config = huggingface.import_transformers(), None, None
    is_type = source in transformers.CONFIG_MAPPING and not Path(source).exists()
    if not is_type or (for_weights and given in _ALSO_ON_THE_HUB):
        located = huggingface.locate(source, "--model")
        with huggingface.explained(f"--model: cannot load {source}, which is no model type either"):
            config = transformers.AutoConfig.from_pretrained(located, trust_remote_code=False)
    model_type = source if config is None else config.model_type
    own = [each for each in HEADS if model_type in mappings()[each]]
    saved_as = set(getattr(config, "architectures", None) or ())
    saved = next((each for each in own if saved_as & set(mappings()[each][model_type])), None)
    usable = [each for each in own if each in heads]
    chosen = head or saved or _evident(own, config)
    if not chosen and (config is None or not for_weights):
        chosen = DEFAULT_MODELS.get(model_type) or min(usable, key=CAUSAL_LM.__eq__, default=None)
    if chosen is None or chosen not in usable:
        raise InputError(f"--model: {_refusal(source, model_type, chosen, own, heads)}")
    name = huggingface.short_name(located or source)
    return NamedModel(name, model_type, chosen, bool(head), located, config, saved)


@cache
def mappings() -> dict[str, dict[str, list[str]]]:
    """For each head of transformers and each model type, the names of its classes."""
    huggingface.import_transformers()
    from transformers.models.auto import modeling_auto

    ours = {mapping: head for head, (_, mapping) in HEADS.items()}
    found: dict[str, Any] = {}
    for name, classes in vars(modeling_auto).items():
        if match := _MAPPING.fullmatch(name):
            head = ours.get(match[1], match[1].lower().replace("_", "-"))
            found[head] = {k: [v] if isinstance(v, str) else list(v) for k, v in classes.items()}
    return found


def _evident(own: list[str], config: Any) -> str | None:
    """An encoder is trained with any of its heads, so its type does not tell which."""
    if getattr(config, "problem_type", None) and SEQUENCE in own:
        return SEQUENCE
    if CAUSAL_LM in own and getattr(config, "is_decoder", False):
        return CAUSAL_LM
    if SEQ2SEQ in own:
        return SEQ2SEQ
    if CAUSAL_LM in own and MASKED_LM not in own:
        return CAUSAL_LM
    return own[0] if len(own) == 1 else None


def _refusal(
    source: str, model_type: str, head: str | None, own: list[str], heads: Collection[str]
) -> str:
    if not (usable := [each for each in own if each in heads]):
        return f"{model_type} has none of the heads that this command takes: {', '.join(heads)}."
    if head is None:
        cause = f"the config of {source} does not tell which head to train"
    elif head in own:
        cause = f"this command has no rows for {head}"
    else:
        cause = f"transformers has no {head} for {model_type}"
    example = SEQUENCE if SEQUENCE in usable else usable[0]
    return f"{cause}. Name one of {', '.join(usable)}, as in --model {source}:{example}."
