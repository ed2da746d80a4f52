"""accum-bench data."""

import sys
import time
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from accum_bench.data.corpus import Corpus
from accum_bench.data.examples import Chat, Sample
from accum_bench.data.formats import format_of
from accum_bench.data.heads import CAUSAL_LM, CLASSIFIERS, MASKED_LM, SEQUENCE, TEXT_HEADS
from accum_bench.data.heads.columns import columns_for
from accum_bench.data.heads.labels import classes_of
from accum_bench.data.heads.rows import Encoder
from accum_bench.data.reader import read_corpus, samples_in
from accum_bench.data.rows import Row
from accum_bench.data.shapes import Shape
from accum_bench.data.tokenizer import TOKENIZER_EXAMPLES, Tokenizer
from accum_bench.data.values import plain_name
from accum_bench.data_summary import statistics
from accum_bench.errors import InputError, unknown
from accum_bench.output.json_file import require_writable, write_json
from accum_bench.report.phrases import plural
from accum_bench.suites.suite import load_suite
from accum_bench.workloads.huggingface import locate
from accum_bench.workloads.texts import tokenizer_for

_BAR = 40
_QUIET_S = 10
_LONGEST_DRAWN = 8192  # tokens of a row that count for padding and skew, when none is cut


def describe_file(
    path: Path, overrides: dict[str, Any], json_file: Path | None, head: str = CAUSAL_LM
) -> None:
    require_writable(json_file)
    suite = load_suite("default", overrides)
    if head not in TEXT_HEADS:
        raise InputError(f"--head: {unknown('head', head, TEXT_HEADS)}")
    if suite.label_column and head not in CLASSIFIERS:
        raise InputError(f"--label-column is for a classifier. Add --head {SEQUENCE}.")
    columns = columns_for(head, suite.columns)
    limit = suite.max_length[0] if "max_length" in overrides else sys.maxsize
    drawn_limit = min(limit, _LONGEST_DRAWN)
    corpus = read_corpus(path, columns, TOKENIZER_EXAMPLES, drawn_limit)

    source = locate(suite.tokenizer[0], "--tokenizer") if suite.tokenizer else None
    tokenizer = tokenizer_for(source, corpus, suite.builtin_model.vocabulary)
    census = corpus.findings.labels
    classes = classes_of(census, {}, corpus.name) if head in CLASSIFIERS else None

    def cutter(max_length: int) -> statistics.Cutter:
        if head == CAUSAL_LM:
            return statistics.for_a_causal_lm(tokenizer, max_length)
        return statistics.for_a_head(Encoder(head, tokenizer, classes, max_length))

    samples = _with_progress(samples_in(path, columns), corpus.rows_read)
    totals = statistics.count_all(samples, cutter(limit))
    _print_reading(corpus, tokenizer, head, is_builtin=source is None)
    if classes:
        print(f"  {classes.in_words(census)}")
    _print_totals(totals, limit, head)
    answer: dict[str, Any] = {k: v for k, v in vars(totals).items() if k != "lengths"}
    answer["unused_columns"] = [*(corpus.findings.unused | tokenizer.unused)]
    answer["files"] = [str(file) for file in corpus.findings.files]
    if classes:
        answer["classes"] = {str(label): census.counts[label] for label in classes.ids}
    if rows_drawn := [row for row, _ in map(cutter(drawn_limit), corpus.sample) if row.targets]:
        answer |= _print_windows(rows_drawn, suite.sweep.batch[0], suite.sweep.micro_batch[0])
    write_json(json_file, answer)


def _with_progress(samples: Iterator[Sample], total: int) -> Iterator[Sample]:
    last = time.monotonic()
    for number, sample in enumerate(samples):
        if time.monotonic() - last > _QUIET_S:
            last = time.monotonic()
            print(f"Tokenized {number:,} of {total:,} rows", file=sys.stderr, flush=True)
        yield sample


def _print_reading(corpus: Corpus, tokenizer: Tokenizer, head: str, is_builtin: bool) -> None:
    found = corpus.findings
    formats = " and ".join(dict.fromkeys(map(format_of, found.files)))
    if len(found.files) > 1 or found.files[0].name != corpus.name:
        formats = f"{plural(len(found.files), 'file')} of {formats}"
    print(f"{corpus.name}: {formats}, {plural(corpus.rows_read, 'row')}")
    unused = set(map(plain_name, found.unused | tokenizer.unused))
    for shape, rows in found.shapes.items():
        words = _in_words(shape, unused) if head == CAUSAL_LM else _for_a_head(shape, head)
        print(f"  {plural(rows, 'row')}: {words}")
    if any(isinstance(each, Chat) for each in corpus.sample):
        how = "its chat template" if tokenizer.has_template else "turns written as 'role: text'"
        print(f"  tokenizer: {tokenizer.name}, with {how}")
    elif any(shape.kind not in ("tokens", "ids") for shape in found.shapes):
        print(f"  tokenizer: {tokenizer.name}")
    for remark in corpus.remarks(tokenizer.unused):
        print(f"  {remark}")
    if head not in CLASSIFIERS and "label" in unused:
        print(f"  To read label as the class, add --head {SEQUENCE}.")
    largest, place = found.largest_id
    if largest >= tokenizer.size and not is_builtin:
        print(f"  {place}: the id {largest} is past the tokenizer's {tokenizer.size:,} ids.")


def _in_words(shape: Shape, unused: Container[str]) -> str:
    *prompts, last = shape.required
    optional = [name for name in shape.optional if name not in unused]
    if shape.kind == "chat":
        words = f"a chat in {last}, of which the assistant is supervised"
    elif shape.kind == "tokens":
        words = "ready input_ids" if optional else "ready input_ids, supervised whole"
    elif prompts:
        prompts += [name for name in optional if name in ("input", "context")]
        words = f"{' and '.join(prompts)} as the prompt; {last} is supervised"
    elif "rejected" in shape.optional:
        words = f"{last} is supervised from where rejected differs"
    else:
        words = f"{last} is supervised whole"
    others = [name for name in optional if name not in prompts]
    return f"{words}, with {', '.join(others)}" if others else words


def _for_a_head(shape: Shape, head: str) -> str:
    *inputs, last = shape.required
    if head == MASKED_LM:
        return f"{' and '.join(shape.required)}, with some tokens masked"
    if shape.kind == "chat":
        return f"a chat in {last}, whose last reply is the target"
    if shape.kind == "translation":
        return f"{last}, from its first language to its second"
    return f"{' and '.join(inputs)} as the input; {last} is the target"


def _print_totals(totals: statistics.Totals, limit: int, head: str) -> None:
    targets = "labelled rows" if head == SEQUENCE else "of them supervised"
    print(f"\n{plural(totals.tokens, 'token')}, {totals.supervised_tokens:,} {targets}")
    if limit < sys.maxsize:
        print(f"{plural(totals.rows_truncated, 'row')} truncated at {limit:,} tokens")
    if unwanted := totals.rows_unwanted:
        print(f"{plural(unwanted, 'row')} skipped for a label or weight of 0 or false")
    print(f"{plural(totals.rows_skipped - unwanted, 'row')} skipped for having no target")
    if totals.lengths:
        bins = statistics.histogram(totals.lengths)
        fullest = max(rows for _, _, rows in bins)
        print(f"\n{'tokens':>15} {'rows':>10}")
        for low, high, rows in bins:
            span = f"{low:,} to {high:,}"
            print(f"{span:>15} {rows:>10,} {'#' * -(-_BAR * rows // fullest)}".rstrip())


def _print_windows(rows: list[Row], batch: int, micro_batch: int) -> dict[str, float]:
    whole = len(rows) - len(rows) % batch or len(rows)
    windows = [rows[start : start + batch] for start in range(0, whole, batch)]
    budget = micro_batch * max(len(row.ids) for row in rows)
    fixed = statistics.padding_of_fixed_sizes(windows, micro_batch)
    weights = statistics.naive_weights(windows, micro_batch)
    (lightest, _), (heaviest, _) = min(weights), max(weights)
    moved = sum(abs(weight - 1) * n for weight, n in weights) / (2 * sum(n for _, n in weights))
    by_tokens = statistics.padding_by_tokens(windows, budget)
    print(
        f"\nIn {plural(len(windows), 'random window')} of "
        f"{plural(len(windows[0]), 'row')}, with micro-batches of {micro_batch}:\n"
        f"  Padding wastes {fixed:.0%} of the positions, or "
        f"{by_tokens:.0%} with split_by_tokens(batch, {budget})."
    )
    if lightest == heaviest:
        print("  naive weights all tokens alike, since the micro-batches' counts are equal.")
    else:
        print(
            f"  naive gives a token {lightest:.2f} to {heaviest:.2f} times its due weight, and "
            f"puts {moved:.1%} of all weight on the wrong tokens."
        )
    return {"padding_waste": fixed, "naive_misplaced_weight": moved}
