"""Parquet, a few rows of the wanted columns at a time."""

import gzip
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from accum_bench.data.formats.source import BrokenFileError, Fields, open_bytes
from accum_bench.data.shapes import Columns, plain_name
from accum_bench.errors import first_line


def parquet_rows(path: Path, columns: Columns) -> Iterator[tuple[int, Fields]]:
    import pyarrow.parquet

    with ExitStack() as stack:
        file = stack.enter_context(open_bytes(path))
        if isinstance(file, gzip.GzipFile):  # it is read from its end, and gzip cannot seek
            packed, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, file)
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            if not columns.fit(names := table.schema_arrow.names):
                raise BrokenFileError(0, columns.mismatch(names))
            wanted = [name for name in names if plain_name(name) in columns.wanted]
            batches = table.iter_batches(256, columns=wanted, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise BrokenFileError(0, f"not readable as Parquet ({first_line(error)}).") from error
