"""Finds the models that --model and --all-models stand for."""

import json

from accum_bench.survey.records import Model
from accum_bench.workloads import heads
from accum_bench.workloads.head_names import HEADS


def every_model() -> list[Model]:
    """Each class of each auto mapping once. Heads that have no inputs here say so."""
    models: dict[str, Model] = {}
    for head, classes in sorted(heads.mappings().items(), key=lambda each: each[0] not in HEADS):
        obstacle = "" if head in HEADS else f"The survey has no inputs for {head}."
        for model_type, names in classes.items():
            for name in names[:1]:
                model = Model(name=name, model_type=model_type, head=head, obstacle=obstacle)
                models.setdefault(name, model)
    return list(models.values())


def model_named(given: str) -> Model:
    found = heads.model_named(given)
    settings = {} if found.config is None else json.loads(found.config.to_json_string())
    return Model(
        name=found.name + (f":{found.head}" if found.is_head_given else ""),
        model_type=found.model_type,
        head=found.head,
        given={k: v for k, v in settings.items() if k not in ("id2label", "label2id")},
    )
