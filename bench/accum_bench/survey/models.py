"""Finds the models that --model and --all-models stand for."""

import json
import re
from pathlib import Path
from typing import Any

from accum_bench.errors import InputError, unknown
from accum_bench.survey.catalogue import DEFAULT_MODELS, HEADS
from accum_bench.survey.records import Model
from accum_bench.workloads import huggingface

_MAPPING = re.compile(r"MODEL_FOR_(\w+)_MAPPING_NAMES")


def every_model() -> list[Model]:
    """Each class of each auto mapping once. Heads that have no inputs here say so."""
    models: dict[str, Model] = {}
    mappings = _mappings()
    for head, classes in sorted(mappings.items(), key=lambda each: each[0] not in HEADS):
        obstacle = "" if head in HEADS else f"The survey has no inputs for {head}."
        for model_type, names in classes.items():
            for name in names[:1]:
                model = Model(name=name, model_type=model_type, head=head, obstacle=obstacle)
                models.setdefault(name, model)
    return list(models.values())


def model_named(given: str) -> Model:
    source, _, head = given.rpartition(":")
    if not source or Path(given).exists():
        source, head = given, ""
    if head and head not in HEADS:
        raise InputError(f"--model: {unknown('head', head, HEADS)}")
    transformers, settings = huggingface.import_transformers(), {}
    saved_as: list[str]
    if source in transformers.CONFIG_MAPPING and not Path(source).is_dir():
        model_type, name, saved_as = source, source, []
    else:
        located = huggingface.locate(source, "--model")
        with huggingface.explained(f"--model: {source} is no model type, and cannot be loaded"):
            config = transformers.AutoConfig.from_pretrained(located, trust_remote_code=False)
        model_type, name = config.model_type, huggingface.short_name(located)
        settings, saved_as = json.loads(config.to_json_string()), config.architectures or []
        settings = {k: v for k, v in settings.items() if k not in ("id2label", "label2id")}
    mappings = _mappings()
    heads = [each for each in HEADS if model_type in mappings[each]]
    if not heads or (head and head not in heads):
        has = f"It has: {', '.join(heads)}." if heads else f"It takes: {', '.join(HEADS)}."
        raise InputError(f"--model: the survey has no {head or 'head'} for {model_type}. {has}")
    saved = [each for each in heads if set(saved_as) & set(mappings[each][model_type])]
    if "masked-lm" in heads and "seq2seq-lm" not in heads:  # an encoder, whatever else it can do
        heads.sort(key=lambda each: each == "causal-lm")
    chosen = head or (saved or [DEFAULT_MODELS.get(model_type, heads[0])])[0]
    return Model(
        name=name + (f":{head}" if head else ""), model_type=model_type, head=chosen, given=settings
    )


def _mappings() -> dict[str, dict[str, list[str]]]:
    """For each head and model type, the names of its classes."""
    huggingface.import_transformers()
    from transformers.models.auto import modeling_auto

    ours = {mapping: head for head, (_, mapping) in HEADS.items()}
    found: dict[str, Any] = {}
    for name, classes in vars(modeling_auto).items():
        if match := _MAPPING.fullmatch(name):
            head = ours.get(match[1], match[1].lower().replace("_", "-"))
            found[head] = {k: [v] if isinstance(v, str) else list(v) for k, v in classes.items()}
    return found
