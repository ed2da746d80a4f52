"""Reads, tokenizes and checks every workload before anything is launched."""

from collections import Counter
from functools import cache
from itertools import count, product
from pathlib import Path

from accum_bench.catalogue import TUNED, is_users_own
from accum_bench.data.corpus import Corpus
from accum_bench.data.docstrings import read_docstrings
from accum_bench.data.heads import CAUSAL_LM, CLASSIFIERS, SEQUENCE
from accum_bench.data.heads.built_in import for_head
from accum_bench.data.heads.columns import columns_for
from accum_bench.data.long_rows import joined
from accum_bench.data.reader import read_corpus
from accum_bench.data.tokenizer import TOKENIZER_EXAMPLES
from accum_bench.errors import InputError
from accum_bench.suites.suite import BuiltinModel, Suite
from accum_bench.workloads.chosen_model import ChosenModel, chosen_model
from accum_bench.workloads.recipe import TextRecipe
from accum_bench.workloads.snapshot import store_task, store_users
from accum_bench.workloads.texts import Prepared, Say, prepare_text


def prepare_workloads(suite: Suite, folder: Path, say: Say) -> list[Prepared]:
    """What ranks cannot build from a recipe alone is stored in `folder`."""
    if not suite.workload:
        return _named_apart(_prepare_texts(suite, folder, say))
    tasks = [name for name in suite.workload if not is_users_own(name)]
    for option in ("model", *(() if tasks else ("tokenizer", "data"))):
        if getattr(suite, option):
            raise InputError(
                f"--workload {suite.workload[0]} brings its own; leave out --{option}."
            )
    texts = _prepare_texts(suite, folder, say) if tasks else []
    files = (folder / f"workload-{number}.pt" for number in count())
    stored = []
    for name in suite.workload:
        if name not in tasks:
            stored.append(store_users(name, suite, next(files)))
        for text in texts if name in tasks else ():
            assert isinstance(text.recipe, TextRecipe)
            stored.append(store_task(name, text.workload, text.recipe, suite, next(files)))
    return _named_apart([Prepared(*each) for each in stored])


def _prepare_texts(suite: Suite, folder: Path, say: Say) -> list[Prepared]:
    wanted = suite.steps * max(batch for sweep in suite.sweeps for batch in sweep.batch)
    sample_size = max(10 * wanted, TOKENIZER_EXAMPLES)  # room for rows that get skipped
    if (suite.columns.are_named or suite.label_column) and not suite.data:
        raise InputError("The options that name columns need --data.")

    @cache
    def corpus(path: str | None, head: str, classes: int) -> Corpus:
        if path is None:
            return for_head(read_docstrings(sample_size), head, classes)
        columns = columns_for(head, suite.columns)
        return read_corpus(Path(path).expanduser(), columns, sample_size, max(suite.max_length))

    prepared = []
    for model, tokenizer, path, max_length in product(
        _models(suite, folder, say),
        _or_default(suite.tokenizer),
        _or_default(suite.data),
        suite.max_length,
    ):
        head, classes = (
            (model.head, len(model.own_classes))
            if isinstance(model, ChosenModel)
            else (CAUSAL_LM, 0)
        )
        given = model, tokenizer, corpus(path, head, 0 if path else classes), max_length
        if suite.joined_length is None or path or head != CAUSAL_LM:
            prepared.append(prepare_text(*given, wanted, say))
        else:
            turns = prepare_text(*given, sample_size, say)
            prepared.append(_with_joined_rows(turns, suite.joined_length, wanted, suite.steps))
    return prepared


def _models(suite: Suite, folder: Path, say: Say) -> list[ChosenModel | BuiltinModel]:
    models = []
    for given in suite.model or ():
        say(f"Loading {given}")
        models.append(model := chosen_model(given, suite.builtin_model, folder))
        if model.head != CAUSAL_LM and TUNED in suite.sweep.strategy:
            say(f"{TUNED} packs the rows of a causal language model. {model.head} has fused.")
    if suite.label_column and not any(each.head in CLASSIFIERS for each in models):
        raise InputError(f"--label-column is for a classifier, such as --model bert:{SEQUENCE}.")
    return [*models] or [suite.builtin_model]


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
