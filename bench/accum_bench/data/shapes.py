"""Which columns of a row are its prompt, its completion, its chat or its tokens."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from accum_bench.data.values import plain_name
from accum_bench.errors import InputError, unknown

SYSTEM_PROMPTS = ("system", "system_prompt", "system_message")
TOOLS = ("tools", "functions")
OPTIONS = "chat_template_kwargs"
ROW_WEIGHTS = ("weight", "sample_weight", "loss_weight")
VERDICTS = ("label", "kto_tag")  # false or 0 marks a reply that is not wanted
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
NESTS = ("paragraphs", "qas")  # SQuAD's own files hold their rows in these
MASKS = (
    *("assistant_masks", "assistant_mask", "assistant_tokens_mask", "completion_mask"),
    *("loss_mask", "loss_masks", "label_mask", "labels_mask", "response_mask", "train_mask"),
    *("target_mask", "action_mask", "loss_weights", "token_weights", "loss_scale"),
)
PACKING = ("seq_lengths", "cu_seqlens", "position_ids")

_OF_A_CHAT = (*SYSTEM_PROMPTS, "history", "context", *TOOLS, OPTIONS, *ROW_WEIGHTS)
_OF_A_PAIR = (*_OF_A_CHAT, *VERDICTS)


class Shape(NamedTuple):
    """The last required column is the supervised one."""

    kind: Literal["text", "chat", "tokens", "labelled", "ids", "translation"]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


def _pair(prompt: str, completion: str) -> Shape:
    optional = ("input", *_OF_A_PAIR) if prompt == "instruction" else _OF_A_PAIR
    return Shape("text", (prompt, completion), tuple(n for n in optional if n != completion))


def _chat(name: str) -> Shape:
    return Shape("chat", (name,), (*_OF_A_PAIR, "chosen"))


_PROMPTS = ("prompt", "question", "instruction", "query", "input")
READY_IDS = Shape(
    "tokens",
    ("input_ids",),
    ("labels", "shift_labels", "attention_mask", *MASKS, *PACKING, *ROW_WEIGHTS),
)
# Of several that fit a row, the first counts.
_SHAPES = (
    _pair("prompt", "completion"),
    _pair("question", "answer"),
    _pair("instruction", "output"),
    _chat("messages"),
    _chat("conversations"),
    READY_IDS,
    Shape("text", ("text",), ROW_WEIGHTS),
    _chat("conversation"),
    _pair("question", "answers"),
    *(_pair(prompt, last) for last in ("response", "chosen") for prompt in _PROMPTS),
    _pair("input", "output"),
    _pair("input", "preferred_output"),
    Shape("text", ("chosen",), ("rejected", *_OF_A_CHAT)),
)
_COMMONEST = 7


@dataclass(frozen=True)
class Columns:
    """The user's own names. With none, the usual shapes are looked for."""

    prompt: tuple[str, ...] = ()
    completion: str | None = None
    text: str | None = None
    messages: str | None = None
    label: str | None = None  # only a classifier has one

    def __post_init__(self) -> None:
        if self.prompt and not self.completion:
            raise InputError("--prompt-column needs --completion-column.")
        if sum(map(bool, (self.completion, self.text, self.messages))) > 1:
            raise InputError("Give one of --completion-column, --text-column, --messages-column.")

    @property
    def are_named(self) -> bool:
        return bool(self.completion or self.text or self.messages)

    @property
    def has_word_lines(self) -> bool:
        """Whether a file may have a word and its tag on each line."""
        return False

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        if not (last := plain_name(self.completion or self.text or self.messages or "")):
            return _SHAPES
        if self.messages:
            return (_chat(last),)
        if self.completion and not self.prompt:  # the prompt then has one of the usual names
            return tuple(_pair(prompt, last) for prompt in _PROMPTS if prompt != last)
        return (Shape("text", (*map(plain_name, self.prompt), last)),)

    @cached_property
    def wanted(self) -> set[str]:
        return _names_in(self.shapes)

    def wanted_of(self, names: Iterable[str]) -> set[str]:
        """Those that a table with these columns has to be read for."""
        plain = set(map(plain_name, names))
        if not (shapes := [each for each in self.shapes if plain.issuperset(each.required)]):
            return self.wanted | set(NESTS)
        media = MEDIA if any(shape.kind == "chat" for shape in shapes) else ()
        return {*_names_in(shapes), *media, *MASKS, "rejected"}

    def fit(self, names: Iterable[str]) -> Shape | None:
        """With only those of its optional columns that are there."""
        plain = set(map(plain_name, names))
        for shape in self.shapes:
            if plain.issuperset(shape.required):
                return narrowed(shape, plain.__contains__)
        return None

    def has_rows(self, names: Iterable[str]) -> bool:
        plain = set(map(plain_name, names))
        return any(map(plain.issuperset, self._required)) or not plain.isdisjoint(NESTS)

    @cached_property
    def _required(self) -> list[tuple[str, ...]]:
        return [shape.required for shape in self.shapes]

    def mismatch(self, names: Iterable[str]) -> str:
        found = [plain_name(name)[:40] for name in names][:30]
        if self.are_named and len(self.shapes) == 1:
            absent = next(name for name in self.shapes[0].required if name not in found)
            return unknown("column", absent, found)
        usual = "; ".join(" + ".join(shape.required) for shape in self.shapes[:_COMMONEST])
        return (
            f"has the fields {sorted(found)}. Expected a shape such as: {usual}. Name others with "
            "--prompt-column and --completion-column, --text-column or --messages-column."
        )


def narrowed(shape: Shape, is_there: Callable[[str], bool]) -> Shape:
    return shape._replace(optional=tuple(filter(is_there, shape.optional)))


def _names_in(shapes: Iterable[Shape]) -> set[str]:
    return {name for shape in shapes for name in (*shape.required, *shape.optional)}
