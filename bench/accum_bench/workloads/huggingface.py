"""Models and tokenizers from transformers: a hub name, a folder or a config.json."""

import logging
import os
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accum_bench.data.examples import NO_TARGET, Chat, Example
from accum_bench.data.heads import CAUSAL_LM
from accum_bench.data.template import ChatTemplate
from accum_bench.data.tokenizer import Encoding, without_a_template
from accum_bench.data.values import Names
from accum_bench.errors import InputError, first_line
from accum_bench.workloads.head_names import HEADS

_RANDOM_SETTING = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")
_SKIPS_LAYERS = re.compile(r"layerdrop")  # by chance, so a step that is measured could be light
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")


def locate(source: str, option: str) -> str:
    """An absolute path if `source` is on disk, or else the hub name."""
    path = Path(source).expanduser()
    if path.exists():
        return str(path.absolute())
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) or source.endswith(".json"):
        raise InputError(f"{option}: there is no file or folder {source}.")
    return source


def is_config_file(source: str) -> bool:
    return Path(source).is_file()


def load_model(
    source: str,
    head: str = CAUSAL_LM,
    settings: Mapping[str, Any] | None = None,
    *,
    shapes_only: bool = False,
    keeps_dropout: bool = False,
) -> nn.Module:
    """In fp32. `shapes_only` downloads the weights but reads none."""
    transformers = import_transformers()
    auto = getattr(transformers, HEADS[head][0])
    with explained(f"--model: cannot load {source}" if shapes_only else None):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        _switch_off(config, _SKIPS_LAYERS if keeps_dropout else _RANDOM_SETTING)
        for part in (config, config.get_text_config()):
            part.update({"use_cache": False, **(settings or {})})
        if is_config_file(source):
            with torch.device("meta" if shapes_only else "cpu"):
                return auto.from_config(config, dtype=torch.float32)
        folder = Path(source)
        if folder.is_dir() and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
            raise ValueError("it holds no weights; name its config.json to use random ones")
        options: dict[str, Any] = {"device_map": "meta"} if shapes_only else {}
        if "num_labels" in (settings or {}):  # a head for other classes starts anew
            options["ignore_mismatched_sizes"] = True
        # Kernels from the hub have no float64 form, so the oracle could not run them.
        return auto.from_pretrained(
            source, config=config, dtype=torch.float32, use_kernels=False, **options
        )


def positions_of(model: Any) -> int | None:
    """The most tokens in a row. RoBERTa and its like number them from past the padding's id."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    tables = (each for name, each in model.named_modules() if name.endswith("position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return positions if padding is None else positions - padding - 1


def tokenizer_beside(source: str) -> str | None:
    """Where the model's own tokenizer is, if it has one."""
    path = Path(source)
    if not path.exists():
        return source
    folder = path.parent if path.is_file() else path
    return str(folder) if any(any(folder.glob(name)) for name in _TOKENIZER_FILES) else None


class PretrainedTokenizer:
    def __init__(self, source: str) -> None:
        transformers, path = import_transformers(), Path(source)
        with explained(f"cannot load a tokenizer from {source}"):
            if path.is_file():
                self._inner = transformers.PreTrainedTokenizerFast(tokenizer_file=source)
            else:
                self._inner = transformers.AutoTokenizer.from_pretrained(
                    source, trust_remote_code=False
                )
            if not self._inner.encode("a text", add_special_tokens=False):
                raise ValueError("it has no vocabulary")
        self.name = short_name(source)
        self.size = len(self._inner)
        self.has_template = bool(self._inner.chat_template)
        self.unused = Names()
        self.marks: Collection[int] = set(self._inner.all_special_ids) - {self._inner.unk_token_id}
        self.mask_id, self.pad_id = self._inner.mask_token_id, self._inner.pad_token_id
        if self.pad_id is None:
            self.pad_id = self._inner.eos_token_id
        marks = [*self._inner.all_special_tokens, *self._inner.get_added_vocab()]
        self._template = ChatTemplate(
            self._inner.apply_chat_template, str(self._inner.chat_template), marks, self.unused
        )

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        end = self._inner.eos_token_id
        prompt = self._inner.encode(example.prompt)
        if len(prompt) > 1 and prompt[-1] == end:
            prompt.pop()
        completion = self._inner.encode(example.completion, add_special_tokens=False)
        return prompt, completion if end is None else [*completion, end]

    def encode_chat(self, chat: Chat) -> tuple[list[int], list[int]]:
        if not (self.has_template and chat.turns):
            return without_a_template(chat, self, len(self.encode(Example("", ""))[0]))
        with explained(f"{chat.place}: the chat template of {self.name} cannot be applied"):
            text, spans = self._template.text_and_spans(chat)
            encoded = self._inner(text, add_special_tokens=False, return_offsets_mapping=True)
            ids, places = encoded["input_ids"], encoded["offset_mapping"]
        is_spoken = (any(a < each.stop and b > each.start for each in spans) for a, b in places)
        return ids, [each if ours else NO_TARGET for each, ours in zip(ids, is_spoken, strict=True)]

    def encode_texts(
        self, texts: Sequence[str], max_length: int, is_target: bool = False
    ) -> Encoding:
        names = ("text_target",) if is_target else ("text", "text_pair")
        encoded, is_cut = self._within(max_length, **dict(zip(names, texts, strict=False)))
        types = encoded.get("token_type_ids") if len(texts) > 1 else None
        words = [None if is_mark else 0 for is_mark in encoded["special_tokens_mask"]]
        return Encoding(encoded["input_ids"], words, is_cut, types)

    def encode_words(self, words: Sequence[str], max_length: int) -> Encoding:
        """As one text, since many tokenizers spell a word otherwise after a space."""
        encoded, is_cut = self._within(
            max_length, text=" ".join(words), return_offsets_mapping=True
        )
        if "offset_mapping" not in encoded:
            raise InputError(
                f"The tokenizer {self.name} does not tell which word a token is from. "
                "Pass rows of input_ids and labels, or another --tokenizer."
            )
        ends = [each - 1 for each in accumulate(len(word) + 1 for word in words)]
        places = zip(encoded["offset_mapping"], encoded["special_tokens_mask"], strict=True)
        numbers = [None if is_mark else bisect_left(ends, end) for (_, end), is_mark in places]
        return Encoding(encoded["input_ids"], numbers, is_cut)

    def _within(self, max_length: int, **given: Any) -> tuple[Any, bool]:
        with explained(f"the tokenizer {self.name} cannot encode a row"):
            whole = self._inner(**given, return_special_tokens_mask=True)
            if len(whole["input_ids"]) <= max_length:
                return whole, False
            cut = {"truncation": True, "max_length": max_length}
            return self._inner(**given, **cut, return_special_tokens_mask=True), True


def short_name(source: str) -> str:
    """A name for reports, which are shared, and so without this machine's folders."""
    path = Path(source)
    return Path(os.path.normpath(path)).name if path.is_absolute() else source


def _switch_off(config: Any, settings: re.Pattern[str]) -> None:
    """With dropout no two passes have the same gradient, so nothing could be verified."""
    for name, value in list(vars(config).items()):
        if isinstance(value, float) and settings.search(name):
            setattr(config, name, 0.0)
        elif hasattr(value, "to_dict"):
            _switch_off(value, settings)


def import_transformers() -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            '--model and --tokenizer need transformers: run pip install "accum-bench[hf]".'
        ) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it tells of every retry
    return transformers


@contextmanager
def explained(failure: str | None) -> Iterator[None]:
    # transformers and the hub client raise many kinds of error for a wrong name or file.
    try:
        yield
    except Exception as error:
        if failure is None:
            raise
        raise InputError(f"{failure}: {first_line(error)}") from error
