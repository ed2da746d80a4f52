"""The model that --model names, as a file or a hub name that every rank can load."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accum_bench.data.heads import CAUSAL_LM, CLASSIFIERS, SEQUENCE, TEXT_HEADS
from accum_bench.data.heads.labels import Classes
from accum_bench.data.tokenizer import SEPARATOR, Tokenizer, WordTokenizer
from accum_bench.suites.suite import BuiltinModel
from accum_bench.workloads import huggingface
from accum_bench.workloads.heads import model_named

_SLACK = 20_000_000  # parameters, such as a table of positions, that a small model may keep


@dataclass(frozen=True)
class ChosenModel:
    name: str
    source: str
    head: str
    config: Any
    own_classes: dict[str, int]  # those of a classifier's config, by their names
    size: str = ""  # in words, if it is ours and not the user's
    most_parameters: int = 0  # likewise

    def settings(self, tokenizer: Tokenizer, classes: Classes | None) -> dict[str, Any]:
        """What its config needs for these rows."""
        if self.head == CAUSAL_LM:
            return {}
        # A decoder that classifies finds each row's end by the padding's id.
        padding = getattr(self.config.get_text_config(), "pad_token_id", None)
        padding = (tokenizer.pad_id or 0) if padding is None or padding < 0 else padding
        settings: dict[str, Any] = {"pad_token_id": padding}
        if self.config.is_encoder_decoder:
            if getattr(self.config, "decoder_start_token_id", None) is None:
                settings["decoder_start_token_id"] = padding
            if isinstance(tokenizer, WordTokenizer):
                settings["eos_token_id"] = SEPARATOR
        if classes and classes.size != self.config.num_labels:
            settings["num_labels"] = classes.size
        if classes and self.head == SEQUENCE:
            settings["problem_type"] = classes.problem
        return settings


def chosen_model(given: str, builtin: BuiltinModel, folder: Path) -> ChosenModel:
    """A model type gets the built-in model's size, in a config that is written into `folder`."""
    named = model_named(given, TEXT_HEADS, for_weights=True)
    name, source, config, size = named.name, named.source, named.config, ""
    most = 0
    if source is None:
        layer = builtin.width * (builtin.width + builtin.mlp_width)
        most = _SLACK + 64 * builtin.layers * layer + 4 * builtin.vocabulary * builtin.width
        file = folder / named.head / named.model_type / "config.json"
        with huggingface.explained(f"--model: cannot make a small {name}; name a config.json"):
            config = _small_config(named.model_type, named.head, builtin, file)
        source, size = str(file), f", at most {builtin.layers} layers of width {builtin.width}"
    name = f"{named.model_type} config" if name == "config.json" else name.removesuffix(".json")
    # Any config has two classes, unless it was given others.
    has_classes = named.head in CLASSIFIERS and (
        named.saved_head == named.head
        or (named.saved_head is None and config.id2label != {0: "LABEL_0", 1: "LABEL_1"})
    )
    classes = {str(label): int(n) for n, label in config.id2label.items()} if has_classes else {}
    name += "" if named.head == CAUSAL_LM else f":{named.head}"
    return ChosenModel(name, source, named.head, config, classes, size, most)


def _small_config(model_type: str, head: str, builtin: BuiltinModel, file: Path) -> Any:
    from accum_bench.workloads.small_config import Sizes, small_settings  # it needs transformers

    sizes = Sizes(**builtin.model_dump(), positions=sys.maxsize)
    settings = small_settings(model_type, {}, head, sizes)
    settings.pop("output_router_logits", None)  # the balance loss stays as the type has it
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"model_type": model_type, **settings}))
    return huggingface.import_transformers().AutoConfig.from_pretrained(file)
