"""A user's data file: all of its rows in turn, or a sample of them."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

from accum_bench.data.corpus import Corpus, draw
from accum_bench.data.examples import Sample, clipped
from accum_bench.data.formats import rows_of
from accum_bench.data.shapes import Columns, Shape, sample_of
from accum_bench.errors import InputError


def samples_in(
    path: Path, columns: Columns, note: Callable[[Shape], object] = lambda _: None
) -> Iterator[Sample]:
    place = None
    for place, fields in rows_of(path, columns):
        try:
            shape, sample = sample_of(fields, columns, place)
        except ValueError as error:
            raise InputError(f"{place}: {error}") from error
        note(shape)
        yield sample
    if place is None:
        raise InputError(f"{path} holds no rows.")


def read_corpus(path: Path, columns: Columns, sample_size: int, max_length: int) -> Corpus:
    sample, total = draw((clipped(e, max_length) for e in samples_in(path, columns)), sample_size)
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return Corpus(path.name, digest.hexdigest(), total, sample)
