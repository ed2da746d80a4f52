"""Hypothesis strategies for cases. The simplest choice comes first in each, for shrinking."""

from dataclasses import replace

from hypothesis import strategies as st

from accum_impls.verify._cases.case import (
    MANY_MICRO_BATCHES,
    Case,
    MicroBatch,
    Scope,
    Window,
    rows_of,
    targets_in,
    with_many_targets,
)
from accum_impls.verify._cases.losses import SINGLE_TERM_FORMS, TWO_TERMS
from accum_impls.verify._cases.toy_model import BLOCKS, Architecture

_MOST_DRAWN = 32
_LEAST_SHARE_OF_TARGETS = 0.25  # or many targets would need too many positions


architectures = st.builds(
    Architecture,
    vocabulary=st.sampled_from([13, 5, 40]),
    width=st.sampled_from([8, 4, 16]),
    blocks=st.just(Architecture.blocks)
    | st.lists(st.sampled_from(list(BLOCKS)), max_size=3).map(tuple),
    bias=st.sampled_from([True, False]),
    tied=st.booleans(),
    padding_idx=st.sampled_from([None, 0]),
    frozen=st.sampled_from([None, "embedding", "lm_head", "blocks"]),
    unused_layer=st.booleans(),
)

_rows = st.builds(
    # Nothing predicts the first token, so a label on it must not be counted.
    lambda targets, prompt, first: first + "." * prompt + "t" * targets,
    st.sampled_from([1, 2, 0, 3, 4, 5, 7, 9, 12]),
    st.integers(0, 3),
    st.sampled_from(".t"),
).map(lambda row: row.ljust(2, "."))
_micro_batches: st.SearchStrategy[MicroBatch] = st.lists(_rows, min_size=1, max_size=3).map(tuple)


@st.composite
def _windows(draw: st.DrawFn, scope: Scope) -> Window:
    # Drawn a step at a time, so that shrinking can drop one from every rank at once.
    step = st.tuples(*[_micro_batches] * scope.ranks)
    fewest = draw(st.sampled_from([1, 1, 1, 2, 2, 3, 4, 8, 16, _MOST_DRAWN]))
    most = min(fewest + 8, _MOST_DRAWN)
    by_rank = list(zip(*draw(st.lists(step, min_size=fewest, max_size=most)), strict=True))
    if scope.uneven_ranks:
        by_rank = [rank[draw(st.integers(0, len(rank) - 1)) :] for rank in by_rank]
    return tuple(by_rank)


@st.composite
def cases(draw: st.DrawFn, scope: Scope) -> Case:
    """The large ones are made from a small one, since they are slow to draw, and to run."""
    case = draw(_small_cases(scope))
    size, window = draw(st.sampled_from([*["small"] * 22, "long", "full"])), case.windows[0]
    if size == "long":
        k = MANY_MICRO_BATCHES + case.seed % 8
        return replace(case, windows=(tuple((rank * k)[:k] for rank in window),))
    rows = rows_of(window)
    is_dense = targets_in(window) >= _LEAST_SHARE_OF_TARGETS * len(rows) * max(map(len, rows))
    return with_many_targets(case) if size == "full" and is_dense else case


def _small_cases(scope: Scope) -> st.SearchStrategy[Case]:
    return st.builds(
        Case,
        windows=st.lists(_windows(scope), min_size=1, max_size=2).map(tuple),
        model=architectures,
        loss=st.sampled_from([*SINGLE_TERM_FORMS, *([TWO_TERMS] if scope.several_terms else [])]),
        left_padded=st.booleans(),
        precision=st.sampled_from(scope.precisions),
        seed=st.integers(0, 999),
    )
