"""One model on one source of text: its tokenizer, its rows and its description."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from accum_bench.data.corpus import Corpus
from accum_bench.data.examples import Chat, Tokens
from accum_bench.data.heads import CAUSAL_LM, CLASSIFIERS, SEQUENCE
from accum_bench.data.heads.labels import Classes, classes_of
from accum_bench.data.heads.rows import Encoder, HeadRow
from accum_bench.data.rows import Encoded, encode
from accum_bench.data.tokenizer import TOKENIZER_EXAMPLES, Tokenizer, WordTokenizer
from accum_bench.data.values import plain_name
from accum_bench.errors import InputError
from accum_bench.results.schema import Workload
from accum_bench.suites.suite import BuiltinModel
from accum_bench.workloads import huggingface
from accum_bench.workloads.chosen_model import ChosenModel
from accum_bench.workloads.recipe import HeadRecipe, Recipe, TextRecipe
from accum_bench.workloads.transformer import Transformer

_LARGEST_VOCABULARY = 2**20

Say = Callable[[str], None]


@dataclass(frozen=True)
class Prepared:
    workload: Workload
    recipe: Recipe


@dataclass(frozen=True)
class _Fitted:
    """A model without its weights, and what it asks of the rows."""

    name: str
    description: str
    model: Any
    source: BuiltinModel | str
    vocabulary: int
    tokenizer: Tokenizer
    max_length: int
    settings: dict[str, Any]


def prepare_text(
    model: ChosenModel | BuiltinModel,
    tokenizer_source: str | None,
    corpus: Corpus,
    max_length: int,
    wanted: int,
    say: Say,
) -> Prepared:
    if tokenizer_source is not None:
        tokenizer_source = huggingface.locate(tokenizer_source, "--tokenizer")
    head, classes = CAUSAL_LM, None
    if isinstance(model, BuiltinModel):
        fitted = _built_in(model, tokenizer_source, corpus, max_length)
        if _leaves_labels_out(corpus):
            say(f"This model predicts text. To train on label, try --model bert:{SEQUENCE}.")
    else:
        head, classes = model.head, _classes(model, corpus, say)
        fitted = _from_transformers(model, tokenizer_source, corpus, classes, max_length, say)
    tokenizer, max_length = fitted.tokenizer, fitted.max_length
    if not tokenizer.has_template and any(isinstance(each, Chat) for each in corpus.sample):
        say(f"The tokenizer {tokenizer.name} has no chat template, so each turn is 'role: text'.")
    encoded: Encoded[Any]
    recipe: Recipe
    if head == CAUSAL_LM:
        encoded = encode(corpus.sample, tokenizer, max_length, wanted)
        recipe = TextRecipe(model=fitted.source, max_length=max_length, rows=encoded.rows)
    else:
        encoded = Encoder(head, tokenizer, classes, max_length).rows(corpus.sample, wanted)
        recipe = _head_recipe(fitted, head, encoded.rows)
    for remark in corpus.remarks(tokenizer.unused):
        say(f"{corpus.name}: {remark}")
    if not encoded.rows:
        cause = "is empty or not to be trained on, or its prompt alone fills"
        cause = cause if head == CAUSAL_LM else f"lacks a text or a target for {head} within"
        raise InputError(
            f"No row of {corpus.name} has a target: each {cause} --max-length {max_length}."
        )
    return Prepared(_described(fitted, head, corpus, encoded), recipe)


def tokenizer_for(source: str | None, corpus: Corpus, vocabulary: int) -> Tokenizer:
    if source is None:
        return WordTokenizer(corpus.sample[:TOKENIZER_EXAMPLES], vocabulary)
    return huggingface.PretrainedTokenizer(source)


def _leaves_labels_out(corpus: Corpus) -> bool:
    return "label" in map(plain_name, corpus.findings.unused)


def _classes(chosen: ChosenModel, corpus: Corpus, say: Say) -> Classes | None:
    if chosen.head not in CLASSIFIERS:
        if _leaves_labels_out(corpus):
            say(f"The head is {chosen.head}. To train on label, end --model in :{SEQUENCE}.")
        return None
    classes = classes_of(corpus.findings.labels, chosen.own_classes, corpus.name)
    say(f"{corpus.name}: {classes.in_words(corpus.findings.labels)}")
    if (own := len(chosen.own_classes)) not in (0, classes.size):
        say(f"{chosen.name} has {own} outputs, so it gets a new head with {classes.size}.")
    return classes


def _built_in(
    builtin: BuiltinModel, tokenizer_source: str | None, corpus: Corpus, max_length: int
) -> _Fitted:
    tokenizer = tokenizer_for(tokenizer_source, corpus, builtin.vocabulary)
    _require_known_ids(corpus, _LARGEST_VOCABULARY)
    largest = max((e.largest_id for e in corpus.sample if isinstance(e, Tokens)), default=0)
    vocabulary = max(tokenizer.size, largest + 1)
    source = builtin.model_copy(update={"vocabulary": vocabulary})
    with torch.device("meta"):
        model = Transformer(source)
    described = f"built-in transformer, {builtin.layers} layers of width {builtin.width}"
    return _Fitted(
        "built-in model", described, model, source, vocabulary, tokenizer, max_length, {}
    )


def _from_transformers(
    chosen: ChosenModel,
    tokenizer_source: str | None,
    corpus: Corpus,
    classes: Classes | None,
    max_length: int,
    say: Say,
) -> _Fitted:
    name, source = chosen.name, chosen.source
    # Its vocabulary and positions do not depend on the settings, which depend on the tokenizer.
    model: Any = huggingface.load_model(source, chosen.head, shapes_only=True)
    if chosen.most_parameters and (size := model.num_parameters()) > chosen.most_parameters:
        raise InputError(
            f"--model: {name} has sizes that cannot be made small, and would have {size:,} "
            "parameters. Name a config.json, a folder or a hub name."
        )
    with huggingface.explained(f"--model: {name} has no embeddings for tokens"):
        vocabulary = model.get_input_embeddings().weight.shape[0]
    tokenizer_source = tokenizer_source or huggingface.tokenizer_beside(source)
    tokenizer = tokenizer_for(tokenizer_source, corpus, vocabulary)
    if tokenizer.size > vocabulary:
        raise InputError(
            f"The tokenizer {tokenizer.name} has {tokenizer.size:,} ids, but {name} has "
            f"embeddings for {vocabulary:,}. Pass a --tokenizer that fits."
        )
    _require_known_ids(corpus, vocabulary)
    if settings := chosen.settings(tokenizer, classes):
        model = huggingface.load_model(source, chosen.head, settings, shapes_only=True)
    if (positions := huggingface.positions_of(model)) and positions < max_length:
        say(f"{name} has {positions} positions, so rows are cut there and not at {max_length}.")
        max_length = positions
    described = f"{name.removesuffix(f':{chosen.head}')} ({type(model).__name__}{chosen.size})"
    return _Fitted(name, described, model, source, vocabulary, tokenizer, max_length, settings)


def _head_recipe(fitted: _Fitted, head: str, rows: list[HeadRow]) -> HeadRecipe:
    assert isinstance(fitted.source, str)
    has_argument = "token_type_ids" in inspect.signature(fitted.model.forward).parameters
    if not (has_argument and getattr(fitted.model.config, "type_vocab_size", 0) > 1):
        rows = [row._replace(types=None) for row in rows]
    return HeadRecipe(
        model=fitted.source,
        head=head,
        settings=fitted.settings,
        max_length=fitted.max_length,
        rows=rows,
        # XLNet reads the class off the last position, whatever stands there.
        pads_left=head == SEQUENCE and getattr(fitted.model.config, "summary_type", "") == "last",
    )


def _require_known_ids(corpus: Corpus, vocabulary: int) -> None:
    largest, place = corpus.findings.largest_id
    if largest >= vocabulary:
        raise InputError(
            f"{place}: the id {largest} is past the model's vocabulary of {vocabulary:,}. "
            "Pass the --model that the rows were tokenized for."
        )


def _described(fitted: _Fitted, head: str, corpus: Corpus, encoded: Encoded[Any]) -> Workload:
    is_causal, source = head == CAUSAL_LM, fitted.source
    output = fitted.model.get_output_embeddings()
    return Workload(
        name=f"{fitted.name} on {corpus.name}",
        loss="causal_lm" if is_causal else "sums",
        model=fitted.description,
        head="" if is_causal else head,
        pretrained=isinstance(source, str) and not huggingface.is_config_file(source),
        parameters=sum(parameter.numel() for parameter in fitted.model.parameters()),
        head_parameters=0 if output is None else sum(e.numel() for e in output.parameters()),
        vocabulary=fitted.vocabulary,
        tokenizer=fitted.tokenizer.name,
        data=corpus.name,
        data_sha256=corpus.sha256,
        max_length=fitted.max_length,
        rows_read=corpus.rows_read,
        rows_used=len(encoded.rows),
        rows_truncated=encoded.truncated,
        rows_skipped=encoded.skipped,
        rows_unwanted=encoded.unwanted,
        lengths=[len(row.ids) if is_causal else row.tokens for row in encoded.rows],
        targets=[row.targets for row in encoded.rows],
    )
