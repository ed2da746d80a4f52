"""What accum-bench data says of a file: its lengths, its padding and its skew."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from accum_bench.data.collate import collate
from accum_bench.data.examples import Sample, Unwanted
from accum_bench.data.heads.rows import Encoder
from accum_bench.data.rows import Row, row_of
from accum_bench.data.tokenizer import Tokenizer
from accum_impls import split_by_tokens

_BINS = 8


@dataclass
class Totals:
    """Tokens are those of the rows that a run could use, after the cut."""

    rows: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    rows_truncated: int = 0
    rows_skipped: int = 0
    rows_unwanted: int = 0  # those of the skipped that a label or a weight rules out
    lengths: Counter[int] = field(default_factory=Counter)


Cutter = Callable[[Sample], tuple[Row, bool]]  # gives the row, and whether it was cut


def for_a_causal_lm(tokenizer: Tokenizer, max_length: int) -> Cutter:
    def cut(sample: Sample) -> tuple[Row, bool]:
        whole = row_of(sample, tokenizer)
        return whole.part(0, max_length), len(whole.ids) > max_length

    return cut


def for_a_head(encoder: Encoder) -> Cutter:
    """Only the numbers of tokens and of targets matter here."""

    def cut(sample: Sample) -> tuple[Row, bool]:
        row, is_cut = encoder.row(sample)
        return Row([0] * row.tokens, row.tokens - row.targets), is_cut

    return cut


def count_all(samples: Iterable[Sample], cut: Cutter) -> Totals:
    totals = Totals()
    for sample in samples:
        totals.rows += 1
        row, is_cut = cut(sample)
        if not row.targets:
            totals.rows_skipped += 1
            totals.rows_unwanted += isinstance(sample, Unwanted)
            continue
        totals.tokens += len(row.ids)
        totals.supervised_tokens += row.targets
        totals.rows_truncated += is_cut
        totals.lengths[len(row.ids)] += 1
    return totals


def histogram(lengths: Counter[int]) -> list[tuple[int, int, int]]:
    """Each bin's shortest and longest length, and its rows."""
    least, most = min(lengths), max(lengths)
    width = -(-(most - least + 1) // _BINS)
    return [
        (low, min(low + width - 1, most), sum(lengths[each] for each in range(low, low + width)))
        for low in range(least, most + 1, width)
    ]


def padding_of_fixed_sizes(windows: list[list[Row]], micro_batch: int) -> float:
    """The share of computed positions that are padding."""
    pieces = (piece for window in windows for piece in _pieces(window, micro_batch))
    return 1 - _real(windows) / sum(len(p) * max(len(row.ids) for row in p) for p in pieces)


def padding_by_tokens(windows: list[list[Row]], budget: int) -> float:
    pieces = (piece for window in windows for piece in split_by_tokens(collate(window), budget))
    return 1 - _real(windows) / sum(piece["labels"].numel() for piece in pieces)


def naive_weights(windows: list[list[Row]], micro_batch: int) -> list[tuple[float, int]]:
    """For each micro-batch: the weight of its targets ÷ their due, and their number."""
    weights = []
    for window in windows:
        counts = [sum(row.targets for row in piece) for piece in _pieces(window, micro_batch)]
        weights += [(sum(counts) / (len(counts) * count), count) for count in counts]
    return weights


def _pieces(window: list[Row], size: int) -> list[list[Row]]:
    return [window[start : start + size] for start in range(0, len(window), size)]


def _real(windows: list[list[Row]]) -> int:
    return sum(len(row.ids) for window in windows for row in window)
