"""The built-in text for each head. Its labels are made up, by rules that a model can learn."""

from dataclasses import replace

from accum_bench.data.corpus import Corpus, Findings
from accum_bench.data.examples import Example, Item, Sample
from accum_bench.data.heads import CAUSAL_LM, SEQUENCE, TOKEN
from accum_bench.data.heads.items import as_item

_CLASSES = 3


def for_head(docstrings: Corpus, head: str, classes: int | None) -> Corpus:
    """`classes` is the most that the model has a place for."""
    if head == CAUSAL_LM:
        return docstrings
    found, most = Findings(), min(max(classes or _CLASSES, 2), _CLASSES) - 1
    items = [_item(each, head, most) for each in docstrings.sample]
    for label in (label for item in items for label in item.labels or ()):
        found.labels.add(label, docstrings.name)
    name = f"{docstrings.name} with made-up labels" if found.labels.counts else docstrings.name
    return replace(docstrings, name=name, sample=[*items], findings=found)


def _item(example: Sample, head: str, most: int) -> Item:
    assert isinstance(example, Example)
    text = example.prompt + example.completion
    if head == SEQUENCE:  # by the number of arguments
        return Item((text,), (min(example.prompt.count(","), most),))
    if head == TOKEN:  # by the word's length
        return Item(words := tuple(text.split()), tuple(min(len(w) // 4, most) for w in words))
    return as_item(example, head)
