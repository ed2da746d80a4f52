"""A user's data, in a file or a folder: all of its rows in turn, or a sample of them."""

import hashlib
import os
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from accum_bench.data.corpus import Corpus, Findings, draw
from accum_bench.data.examples import Item, Sample, Tokens, clipped
from accum_bench.data.formats import rows_of
from accum_bench.data.heads import CLASSIFIERS
from accum_bench.data.heads.columns import HeadColumns
from accum_bench.data.heads.items import items_of
from accum_bench.data.samples import samples_of
from accum_bench.data.shapes import Columns, Shape
from accum_bench.data.shards import shards_of
from accum_bench.data.values import boolean_in, is_empty, plain_name
from accum_bench.errors import InputError


def samples_in(path: Path, columns: Columns, findings: Findings | None = None) -> Iterator[Sample]:
    found = findings or Findings()
    found.files, found.notes = shards_of(path, columns)
    is_binary = cache(partial(_is_binary, found.files, columns))
    for place, fields in (row for file in found.files for row in rows_of(file, columns)):
        samples: list[tuple[Shape, Sample]]
        try:
            if isinstance(columns, HeadColumns):
                samples = [*items_of(fields, columns, place, found.unused, is_binary, found.labels)]
            else:
                samples = [*samples_of(fields, columns, place, found.unused, is_binary)]
        except ValueError as error:
            raise InputError(f"{place}: {error}") from error
        except RecursionError as error:  # JSON in a cell has no limit of its own
            raise InputError(f"{place}: nested too deeply.") from error
        for shape, sample in samples:
            found.shapes[shape] += 1
            if (largest := _largest_id(sample, columns)) > found.largest_id[0]:
                found.largest_id = largest, place
            yield sample
    if not found.shapes:
        raise InputError(f"{path} holds no rows.")


def read_corpus(path: Path, columns: Columns, sample_size: int, max_length: int) -> Corpus:
    found = Findings()
    samples = (clipped(each, max_length) for each in samples_in(path, columns, found))
    sample, total = draw(samples, sample_size)
    digests = [_sha256(file) for file in found.files]
    # Of the shards in their order, which is all that decides the rows.
    digest = (
        digests[0] if path.is_file() else hashlib.sha256(" ".join(digests).encode()).hexdigest()
    )
    return Corpus(Path(os.path.abspath(path)).name, digest, total, sample, found)


def _largest_id(sample: Sample, columns: Columns) -> int:
    if isinstance(sample, Item) and isinstance(columns, HeadColumns):
        labels = () if columns.head in CLASSIFIERS else sample.labels or ()
        return max((each for each in (*sample.ids, *labels) if isinstance(each, int)), default=0)
    return sample.largest_id if isinstance(sample, Tokens) else 0


def _is_binary(files: list[Path], columns: Columns, name: str) -> bool:
    """Only the whole column tells a verdict of 0 from the first of several classes."""
    rows = (fields for file in files for _, fields in rows_of(file, columns))
    values = (value for row in rows for key, value in row.items() if plain_name(key) == name)
    return all(is_empty(value) or boolean_in(value) is not None for value in values)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
