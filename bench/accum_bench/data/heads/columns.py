"""Which columns of a row each head reads."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from accum_bench.data.heads import CAUSAL_LM, MASKED_LM, SEQ2SEQ, SEQUENCE, TOKEN
from accum_bench.data.shapes import Columns, Shape
from accum_bench.data.values import plain_name
from accum_bench.errors import InputError, unknown

IDS, TRANSLATION = "input_ids", "translation"
_BESIDE_IDS = ("attention_mask", "token_type_ids")
_TEXTS = (
    *("text", "sentence", "review", "content", "document", "message", "tweet", "sms"),
    *("comment_text", "comment", "utterance", "sequence", "question", "query"),
)
_TEXT_PAIRS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("question", "sentence"), ("question", "passage"), ("text", "text_pair")),
    *(("text1", "text2"), ("text_a", "text_b")),
)
_LABELS = (
    *("label", "labels", "class", "category", "target", "sentiment", "intent", "gold_label"),
    *("label_text", "score"),
)
_WORDS = ("tokens", "words", "token", "word")
_TAGS = (
    "ner_tags",
    "tags",
    "labels",
    "label",
    "ner",
    "ner_tag",
    "tag",
    "pos_tags",
    "upos",
    "chunk_tags",
)
_SOURCES_AND_TARGETS = (
    *(("source", "target"), ("src", "tgt"), ("input_text", "target_text"), ("inputs", "targets")),
    *(("source_text", "target_text"), ("input", "target"), ("article", "highlights")),
    *product(("document", "dialogue", "article", "text"), ("summary",)),
)
_EXPECTED = {
    SEQUENCE: "text + label; sentence1 + sentence2 + label; input_ids + label. Name others with "
    "--text-column and --label-column.",
    TOKEN: "tokens + ner_tags; words + labels; input_ids + labels. Name others with "
    "--text-column and --label-column.",
    SEQ2SEQ: "prompt + completion; source + target; document + summary; translation; "
    "input_ids + labels. Name others with --prompt-column and --completion-column.",
}


@dataclass(frozen=True)
class HeadColumns(Columns):
    head: str = SEQUENCE

    def __post_init__(self) -> None:
        super().__post_init__()
        refused = {
            SEQUENCE: {"messages": self.messages},
            TOKEN: {"messages": self.messages, "completion": self.completion},
            SEQ2SEQ: {"text": self.text},
        }
        for option, given in refused.get(self.head, {}).items():
            if given:
                raise InputError(
                    f"{self.head} takes no --{option}-column. It reads: {_EXPECTED[self.head]}"
                )
        if self.head == SEQUENCE and len(self.prompt) > 1:
            raise InputError(f"{SEQUENCE} takes two texts at most, so give one --prompt-column.")

    @property
    def has_word_lines(self) -> bool:
        return self.head == TOKEN

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        usual = Columns(self.prompt, self.completion, self.text, self.messages).shapes
        if self.head in (SEQUENCE, TOKEN):
            return self._labelled()
        if self.are_named:
            return usual
        if self.head == MASKED_LM:
            others = (*_TEXT_PAIRS, *_SOURCES_AND_TARGETS, *zip(_TEXTS))
            return (*usual, *(Shape("text", names) for names in others))
        return (
            Shape("ids", (IDS, "labels"), _BESIDE_IDS[:1]),
            *(each for each in usual if each.kind == "chat" or len(each.required) > 1),
            *(Shape("text", names) for names in _SOURCES_AND_TARGETS),
            Shape("translation", (TRANSLATION,)),
        )

    def _labelled(self) -> tuple[Shape, ...]:
        usual = _LABELS if self.head == SEQUENCE else _TAGS
        labels = [plain_name(self.label)] if self.label else [*usual]
        texts = [*_TEXT_PAIRS, *zip(_TEXTS)] if self.head == SEQUENCE else [*zip(_WORDS)]
        # Tokenized rows often keep their words' tags beside the labels of their ids.
        of_ids = labels if self.head == SEQUENCE or self.label else ["labels", "label"]
        ready = [Shape("ids", (IDS, label), _BESIDE_IDS) for label in of_ids]
        if named := self.text or self.completion:
            texts, ready = [tuple(map(plain_name, (*self.prompt, named)))], []
        plain = [Shape("labelled", (*names, label)) for names, label in product(texts, labels)]
        return (*plain, *ready) if self.head == TOKEN and self.label else (*ready, *plain)

    def mismatch(self, names: Iterable[str]) -> str:
        found = [plain_name(name)[:40] for name in names][:30]
        for name in filter(None, (*self.prompt, self.completion, self.text, self.label)):
            if plain_name(name) not in found:
                return unknown("column", plain_name(name), found)
        if self.head not in _EXPECTED:
            return super().mismatch(found)
        return (
            f"has the fields {sorted(found)}. For {self.head}, expected a shape such as: "
            f"{_EXPECTED[self.head]}"
        )


def columns_for(head: str, given: Columns) -> Columns:
    if head == CAUSAL_LM:
        return given
    label = given.label if head in (SEQUENCE, TOKEN) else None
    return HeadColumns(given.prompt, given.completion, given.text, given.messages, label, head)
