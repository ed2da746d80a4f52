"""Hypothesis strategies for models, lengths, masks, splits and precisions."""

from dataclasses import dataclass

from hypothesis import strategies as st

from accum_impls.verify._cases.generators import architectures
from accum_impls.verify._cases.toy_model import Architecture


@dataclass(frozen=True)
class Case:
    architecture: Architecture
    ranks: list  # for each rank its micro-batches, for each of those its rows (see make_batch)
    left_padded: bool
    loss_form: str
    precision: str
    autocast_around_window: bool
    seed: int

    @property
    def micro_batches(self):
        return [piece for rank in self.ranks for piece in rank]

    @property
    def counts(self):
        return [sum(row.count("t") for row in piece) for piece in self.micro_batches]


@st.composite
def row_with(draw, targets):
    marks = draw(st.permutations("t" * targets + "." * draw(st.integers(0, 4))))
    return "." + "".join(marks)  # nothing predicts the first token


def any_row():
    return st.integers(0, 9).flatmap(row_with)


@st.composite
def rows_sharing(draw, targets):
    cuts = sorted(draw(st.lists(st.integers(0, targets), max_size=2)))
    bounds = zip([0, *cuts], [*cuts, targets], strict=True)
    return [draw(row_with(end - start)) for start, end in bounds]


@st.composite
def splits(draw, domain, ranks):
    """`domain` is "equal_counts" (of micro-batches), "equal_rows" (same count a row) or "any"."""
    targets = draw(st.integers(0, 8))
    piece = {
        "equal_counts": rows_sharing(targets),
        "equal_rows": st.lists(row_with(targets), min_size=1, max_size=4),
        "any": st.lists(any_row(), min_size=1, max_size=4),
    }[domain]
    k = draw(st.integers(1, 8))
    fewest = k if domain == "equal_counts" else 1
    others = [st.lists(piece, min_size=fewest, max_size=k) for _ in range(ranks - 1)]
    return [draw(st.lists(piece, min_size=k, max_size=k)), *map(draw, others)]


def cases(domain, ranks=1, loss_forms=None):
    # Class weights and a second term give rows counts other than their number of targets.
    forms = ["ignore_index", "multiplied_mask", "causal_lm", "chunked_head"]
    if domain == "any":
        forms += ["class_weights", "two_terms"]
    return st.builds(
        Case,
        # A ReLU on its kink may miss the tolerance, which these tests hold without exception.
        architecture=architectures.filter(lambda each: "relu" not in each.blocks),
        ranks=splits(domain, ranks),
        left_padded=st.booleans(),
        loss_form=st.sampled_from(loss_forms or forms),
        precision=st.sampled_from(["fp32", "bf16", "fp16"]),
        autocast_around_window=st.booleans(),
        seed=st.integers(0, 2**16),
    )


def weighting_gap(case, strategy):
    """How far the weight that a micro-batch gets is from its share of the targets, at most."""
    total = sum(case.counts)
    if strategy == "loss_scaled":
        rows = [len(piece) for piece in case.micro_batches]
        given = [each / sum(rows) for each in rows]
    else:
        given = [1 / len(rank) / len(case.ranks) for rank in case.ranks for _ in rank]
    pairs = zip(given, case.counts, strict=True)
    return max((abs(weight - count / total) for weight, count in pairs if count), default=0)
