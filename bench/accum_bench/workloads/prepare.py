"""Reads, tokenizes and checks every workload before anything is launched."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path
from typing import Any

import torch

from accum_bench.catalogue import is_users_own
from accum_bench.data.corpus import Corpus
from accum_bench.data.docstrings import read_docstrings
from accum_bench.data.examples import Chat, Tokens
from accum_bench.data.long_rows import joined
from accum_bench.data.reader import read_corpus
from accum_bench.data.rows import encode
from accum_bench.data.tokenizer import TOKENIZER_EXAMPLES, Tokenizer, WordTokenizer
from accum_bench.errors import InputError
from accum_bench.results.schema import Workload
from accum_bench.suites.suite import BuiltinModel, Suite
from accum_bench.workloads import huggingface
from accum_bench.workloads.recipe import Recipe, TextRecipe
from accum_bench.workloads.snapshot import store_task, store_users
from accum_bench.workloads.transformer import Transformer

_LARGEST_VOCABULARY = 2**20


@dataclass(frozen=True)
class Prepared:
    workload: Workload
    recipe: Recipe


def prepare_workloads(suite: Suite, folder: Path, say: Callable[[str], None]) -> list[Prepared]:
    """What ranks cannot build from a recipe alone is stored in `folder`."""
    if not suite.workload:
        return _named_apart(_prepare_texts(suite, say))
    tasks = [name for name in suite.workload if not is_users_own(name)]
    for option in ("model", *(() if tasks else ("tokenizer", "data"))):
        if getattr(suite, option):
            raise InputError(
                f"--workload {suite.workload[0]} brings its own; leave out --{option}."
            )
    texts = _prepare_texts(suite, say) if tasks else []
    files = (folder / f"workload-{number}.pt" for number in count())
    stored = []
    for name in suite.workload:
        if name not in tasks:
            stored.append(store_users(name, suite, next(files)))
        for text in texts if name in tasks else ():
            assert isinstance(text.recipe, TextRecipe)
            stored.append(store_task(name, text.workload, text.recipe, suite, next(files)))
    return _named_apart([Prepared(*each) for each in stored])


def _prepare_texts(suite: Suite, say: Callable[[str], None]) -> list[Prepared]:
    wanted = suite.steps * max(batch for sweep in suite.sweeps for batch in sweep.batch)
    sample_size = max(10 * wanted, TOKENIZER_EXAMPLES)  # room for rows that get skipped
    if suite.columns.are_named and not suite.data:
        raise InputError("The options that name columns need --data.")
    paths = (Path(path).expanduser() for path in suite.data or [])
    corpora = [
        read_corpus(path, suite.columns, sample_size, max(suite.max_length)) for path in paths
    ]
    axes = product(
        _or_default(suite.model),
        _or_default(suite.tokenizer),
        corpora or [read_docstrings(sample_size)],
        suite.max_length,
    )
    if suite.joined_length is None or corpora:
        return [_prepare(*each, suite.builtin_model, wanted, say) for each in axes]
    turns = (_prepare(*each, suite.builtin_model, sample_size, say) for each in axes)
    return [_with_joined_rows(each, suite.joined_length, wanted, suite.steps) for each in turns]


def _with_joined_rows(short: Prepared, median: int, wanted: int, steps: int) -> Prepared:
    workload, recipe = short.workload, short.recipe
    assert isinstance(recipe, TextRecipe)
    rows = joined(recipe.rows, median, recipe.max_length, wanted // steps, steps)
    changes = {
        "name": f"{workload.name}, joined",
        "data": f"{workload.data}, joined into long rows",
        "rows_used": len(rows),
        "rows_truncated": sum(len(row.ids) == recipe.max_length for row in rows),
        "lengths": [len(row.ids) for row in rows],
        "targets": [row.targets for row in rows],
    }
    return Prepared(workload.model_copy(update=changes), recipe.model_copy(update={"rows": rows}))


def _or_default(sources: list[str] | None) -> list[str | None]:
    return [*sources] if sources else [None]


def _prepare(
    model_source: str | None,
    tokenizer_source: str | None,
    corpus: Corpus,
    max_length: int,
    builtin: BuiltinModel,
    wanted: int,
    say: Callable[[str], None],
) -> Prepared:
    model: Any
    source: BuiltinModel | str
    if tokenizer_source is not None:
        tokenizer_source = huggingface.locate(tokenizer_source, "--tokenizer")
    if model_source is None:
        tokenizer = tokenizer_for(tokenizer_source, corpus, builtin.vocabulary)
        vocabulary = max(tokenizer.size, _ids_needed(corpus, _LARGEST_VOCABULARY))
        source = builtin.model_copy(update={"vocabulary": vocabulary})
        with torch.device("meta"):
            model = Transformer(source)
        name = "built-in model"
        description = f"built-in transformer, {builtin.layers} layers of width {builtin.width}"
    else:
        source = huggingface.locate(model_source, "--model")
        say(f"Loading {model_source}")
        model = huggingface.load_model(source, shapes_only=True)
        name = huggingface.short_name(source)
        if name == "config.json":
            name = f"{model.config.model_type} config"
        name = name.removesuffix(".json")
        description = f"{name} ({type(model).__name__})"
        vocabulary = model.get_input_embeddings().weight.shape[0]
        tokenizer_source = tokenizer_source or huggingface.tokenizer_beside(source)
        tokenizer = tokenizer_for(tokenizer_source, corpus, vocabulary)
        if tokenizer.size > vocabulary:
            raise InputError(
                f"The tokenizer {tokenizer.name} has {tokenizer.size:,} ids, but {name} has "
                f"embeddings for {vocabulary:,}. Pass a --tokenizer that fits."
            )
        _ids_needed(corpus, vocabulary)
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if positions and 0 < positions < max_length:
            say(f"{name} has {positions} positions, so rows are cut there and not at {max_length}.")
            max_length = positions

    if not tokenizer.has_template and any(isinstance(each, Chat) for each in corpus.sample):
        say(f"The tokenizer {tokenizer.name} has no chat template, so each turn is 'role: text'.")
    encoded = encode(corpus.sample, tokenizer, max_length, wanted)
    for remark in corpus.remarks(tokenizer.unused):
        say(f"{corpus.name}: {remark}")
    if not encoded.rows:
        raise InputError(
            f"No row of {corpus.name} has a target: each is empty or not to be trained on, or its "
            f"prompt alone fills --max-length {max_length}."
        )
    head = model.get_output_embeddings()
    workload = Workload(
        name=f"{name} on {corpus.name}",
        model=description,
        pretrained=isinstance(source, str) and not huggingface.is_config_file(source),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        head_parameters=0 if head is None else sum(each.numel() for each in head.parameters()),
        vocabulary=vocabulary,
        tokenizer=tokenizer.name,
        data=corpus.name,
        data_sha256=corpus.sha256,
        max_length=max_length,
        rows_read=corpus.rows_read,
        rows_used=len(encoded.rows),
        rows_truncated=encoded.truncated,
        rows_skipped=encoded.skipped,
        rows_unwanted=encoded.unwanted,
        lengths=[len(row.ids) for row in encoded.rows],
        targets=[row.targets for row in encoded.rows],
    )
    return Prepared(workload, TextRecipe(model=source, max_length=max_length, rows=encoded.rows))


def _ids_needed(corpus: Corpus, most: int) -> int:
    """The vocabulary that the drawn rows with ready ids need."""
    largest, place = corpus.findings.largest_id
    if largest >= most:
        raise InputError(
            f"{place}: the id {largest} is past the model's vocabulary of {most:,}. "
            "Pass the --model that the rows were tokenized for."
        )
    return max((e.largest_id for e in corpus.sample if isinstance(e, Tokens)), default=0) + 1


def tokenizer_for(source: str | None, corpus: Corpus, vocabulary: int) -> Tokenizer:
    if source is None:
        return WordTokenizer(corpus.sample[:TOKENIZER_EXAMPLES], vocabulary)
    return huggingface.PretrainedTokenizer(source)


def _named_apart(prepared: list[Prepared]) -> list[Prepared]:
    """Records name their workload, so two that share a model's and a file's name get a number."""
    totals = Counter(each.workload.name for each in prepared)
    seen: Counter[str] = Counter()
    named = []
    for each in prepared:
        name = each.workload.name
        seen[name] += 1
        if totals[name] > 1:
            name = f"{name} ({seen[name]})"
        named.append(Prepared(each.workload.model_copy(update={"name": name}), each.recipe))
    return named
