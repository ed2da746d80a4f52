"""Reads a loss's terms before backward, and the weight that reaches each of them during it."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import _torch
from .._loss_graph.reductions import Term, item_weights, kind_of, terms_inside, terms_of
from .._loss_graph.term_weights import has_a_threshold
from .._torch import Node
from . import fused_losses, source
from .graph import Graph, shape_of
from .interaction import Edge, coupling, note_padding, scores_rows_against_rows
from .items import Items, items_of, logits_of
from .records import Form, TermRecord
from .signs import signs_in
from .vectors import terms_in_a_vector

_NONLINEAR = (
    *("Abs", "Amax", "Clamp", "Div", "Exp", "LinalgVectorNorm", "Log", "Max", "Median", "Min"),
    *("Mul", "Norm", "Pow", "Reciprocal", "Relu", "Rsqrt", "Sigmoid", "Softplus", "Sqrt", "Std"),
    *("Tanh", "Var"),
)
_MOST_NAMED = 8
IN_FP32 = 2e-6


@dataclass
class Reading:
    term: Term
    items: Items
    record: TermRecord
    logits: Edge | None
    arrived: Tensor | None = None


def read_terms(loss: Tensor, graph: Graph, cached: set[int], hooks: ExitStack) -> list[Reading]:
    """`cached` are the storages of the gradients that earlier passes left outside the model."""
    paths: dict[Node, list[Term]] = {}
    for term in _unwrapped(terms_of(loss)):
        paths.setdefault(term.node, []).append(term)
    names = _names() if 1 < len(paths) <= _MOST_NAMED else {}
    readings = [_read(each[0], graph, cached, names.get(node)) for node, each in paths.items()]
    for reading in readings:
        hooks.enter_context(reading.term.node.register_hook(_awaiting(reading)))
    return readings


def couplings(
    readings: list[Reading], graph: Graph, loss: Tensor, gaps: set[str]
) -> list[str | None]:
    """Of many chunks, the first and the last few stand for all."""
    found: list[str | None] = []
    for number, each in enumerate(readings):
        form = each.record["form"]
        if each.term.kind.startswith("NllLoss"):
            note_padding(graph, each.term.node)
        edge = {"nonlinear": (each.term.node, 0), "sum": each.items.edge}.get(form)
        if form == "unread" and each.term.node.metadata.get(fused_losses.SPECIMEN):
            edge = each.term.node.next_functions[
                each.term.node.metadata[fused_losses.SPECIMEN][0].input
            ]
        is_tested = min(number, len(readings) - 1 - number) < _MOST_NAMED
        found.append(coupling(graph, edge, loss.device, gaps) if edge and is_tested else None)
    return found


def plain_record(kind: str, form: Form, weight: float = 0.0) -> TermRecord:
    return TermRecord(
        kind=kind, name="", form=form, weight=weight, is_mean=False, constants=[], divisors=[],
        literals=[], counts={"passes": 1}, has_targets=False, is_entropy=False, pieces=1,
        noise=IN_FP32, statistics=[], signs={}, coupling=None,
    )  # fmt: skip


def _unwrapped(terms: list[Term]) -> Iterator[Term]:
    """1 − x is x to its weight, and so is x under a cap or a floor of 0 that only guards it."""
    for term in terms:
        is_a_guard = term.kind.startswith("Clamp") and not has_a_threshold(term.node)
        if term.kind == "Rsub" or is_a_guard:
            yield from _unwrapped(terms_inside(term))
        elif (inside := terms_in_a_vector(term)) is not None:
            yield from _unwrapped(inside)
        else:
            yield term


def _read(term: Term, graph: Graph, cached: set[int], named: Any) -> Reading:
    node, record = term.node, plain_record(term.kind or "parameter", "unread")
    items = None
    if node not in graph.of_rows and not term.is_opaque:
        record["form"] = "penalty"
    elif cached and _hands_on(term, cached):
        record["form"] = "chained"
    elif (items := items_of(term, graph.rows)) is not None:
        record["form"] = "sum"
        if (
            graph.calls
            and term.kind.startswith("NllLoss")
            and scores_rows_against_rows(graph, node)
        ):
            record["statistics"] = [math.nan]
    elif term.kind.startswith(_NONLINEAR) and not term.is_opaque:
        record["form"] = "nonlinear"
    logits = logits_of(term) if items else None
    items = items or Items({"passes": 1}, None)
    record["name"], record["literals"] = named or ("", [])
    record["constants"] = [abs(each) for each in (*term.constants, *items.inner)]
    record["divisors"] = [abs(each) for each in term.divisors]
    record["statistics"] += items.statistics
    record["counts"], record["is_mean"] = items.counts, items.is_mean
    record["has_targets"], record["is_entropy"] = items.has_targets, items.is_entropy
    if record["form"] == "sum":
        record["signs"] = items.signs | signs_in(term, items.edge, graph)
    return Reading(term, items, record, logits)


def _hands_on(term: Term, cached: set[int]) -> bool:
    if term.kind == "Dot":
        factors = [_torch.saved(term.node, each) for each in ("self", "tensor")]
    elif term.kind == "Sum" and kind_of(term.node.next_functions[0][0]) == "Mul":
        factors = list(item_weights(term))[:1]
    else:
        return False
    return any(e is not None and e.untyped_storage().data_ptr() in cached for e in factors)


def _awaiting(reading: Reading) -> Any:
    """A hook that runs after the node sees its gradient as every other hook has left it."""

    def arrive(given: tuple[Any, ...], taken: tuple[Any, ...]) -> None:
        scalars = [each for each in taken if each is not None and each.numel() == 1]
        reading.arrived = scalars[0].detach().clone() if scalars else None
        for specimen in reading.term.node.metadata.get(fused_losses.SPECIMEN, ()):
            divisor = fused_losses.divisor_of(specimen, float(scalars[0]), given)
            if divisor is not None or not specimen.targets:
                record, reading.items.divisor = reading.record, divisor or 1
                record["form"], record["counts"] = "sum", {"targets": specimen.targets}
                record["has_targets"] = record["is_entropy"] = True
                record["is_mean"] = divisor == specimen.targets
                break

    return arrive


def _names() -> dict[Node, tuple[str, list[float]]]:
    """The script's variables that hold one term each, and the literals that multiply those."""
    names: dict[Node, tuple[str, list[float]]] = {}
    for frame in source.frames():
        for name, value in [] if source.is_installed(frame) else list(frame.f_locals.items()):
            if type(value) is Tensor and value.grad_fn is not None and not value.dim():
                try:
                    terms = list(_unwrapped(terms_of(value)))
                except RuntimeError:  # of an earlier pass
                    continue
                if len(terms) == 1 and not shape_of(terms[0].node):
                    names.setdefault(
                        terms[0].node, (name, source.literal_factors(frame.f_code, name))
                    )
    return names
