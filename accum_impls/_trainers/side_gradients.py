"""Gradients of the terms whose count is not the first term's, kept beside `.grad`.

One late factor cannot mend two counts. So each further group of terms gets a backward pass and a
sum of its own, which is added to `.grad` when the window's counts are known.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accum_impls import _torch
from accum_impls._core.parallel import fsdp2_modules
from accum_impls._loss_graph.nodes import nodes_below
from accum_impls._loss_graph.reductions import Term, is_wrapper, kind_of
from accum_impls._torch import Node
from accum_impls._trainers.records import MAIN, TermRecord, same

_SEVERAL_COUNTS = "The loss's terms have different counts, which takes a backward pass for each."


class Groups:
    """Terms go backward together while they have one count. Those that were apart once stay so."""

    def __init__(self) -> None:
        self._of: dict[str, str] = {}

    def assign(self, terms: list[TermRecord], has_begun: bool, are_all_apart: bool) -> None:
        """A window that `has_begun` keeps its groups, since their gradients are mixed by then."""
        if not has_begun and all(self._of.get(each.name) != MAIN for each in terms):
            self._of = {terms[0].name: MAIN}
        self._of = self._of or {terms[0].name: MAIN}  # after lone cross-entropies
        for place, term in enumerate(terms):
            known, earlier = self._of.get(term.name), terms[:place]
            if known is None:
                alike = (each.group for each in earlier if _share_a_count(term, each))
                self._of[term.name] = term.name if has_begun else next(alike, term.name)
            elif not (has_begun or term.is_empty):
                mates = [each for each in earlier if each.group == known and not each.is_empty]
                if mates and not _share_a_count(term, mates[0]):
                    self._of[term.name] = term.name
            is_first = term.name == next(iter(self._of))
            term.group = term.name if are_all_apart and not is_first else self._of[term.name]


def obstacle_to_separating(
    loss: Tensor, terms: list[Term], models: list[nn.Module], is_sharded: bool
) -> str | None:
    modules = [each for model in models for each in model.modules()]
    if is_sharded or fsdp2_modules(modules) or any(map(_torch.is_fsdp1, modules)):
        return f"{_SEVERAL_COUNTS} That is not possible under FSDP or DeepSpeed. Use DDP."
    kinds = set(map(kind_of, nodes_below([loss.grad_fn])))
    if "CheckpointFunction" in kinds:
        return f"{_SEVERAL_COUNTS} Use activation checkpointing with use_reentrant=False."
    if "CompiledFunction" in kinds:
        return f"{_SEVERAL_COUNTS} That is not possible in a compiled model."
    if _has_learned_weights(loss.grad_fn, loss.output_nr, {each.node for each in terms}):
        return f"{_SEVERAL_COUNTS} That is not possible where the terms have learned weights."
    return None


class SideGradients:
    def __init__(self, parameters: Callable[[], list[Tensor]], ranks: int) -> None:
        self._parameters, self._ranks = parameters, ranks
        self._sums: dict[str, dict[Tensor, Tensor]] = {}
        self._group = MAIN  # whose backward pass is running

    def separate(self, terms: list[Term], groups: list[str]) -> None:
        for term, group in zip(terms, groups, strict=True):
            term.node.register_prehook(partial(self._only_in_the_pass_of, group))

    def add(self, group: str, loss: Tensor, gradient: Tensor) -> None:
        parameters, self._group = self._parameters(), group
        try:
            found = torch.autograd.grad(
                loss, parameters, gradient, retain_graph=True, allow_unused=True
            )
        finally:
            self._group = MAIN
        sums = self._sums.setdefault(group, {})
        for parameter, each in zip(parameters, found, strict=True):
            if each is not None:
                sums[parameter] = sums[parameter].add_(each) if parameter in sums else each.clone()

    @torch.no_grad()
    def put_back(self, factors: dict[str, float]) -> None:
        """Every rank calls it with the same factors."""
        for parameter in self._parameters() if factors else ():
            parts = [(self._sums.get(g, {}).get(parameter), f) for g, f in factors.items()]
            total = sum(each * factor for each, factor in parts if each is not None)
            if self._ranks > 1:  # DDP has averaged only what went into `.grad`
                total = (torch.zeros_like(parameter) + total).div_(self._ranks)
                dist.all_reduce(total)
            if isinstance(total, Tensor) and parameter.grad is not None:
                parameter.grad.add_(total)
        self.clear()

    def clear(self) -> None:
        self._sums = {}

    def _only_in_the_pass_of(self, group: str, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return gradients if group == self._group else tuple(map(torch.zeros_like, gradients))


def _share_a_count(first: TermRecord, second: TermRecord) -> bool:
    shared = [a for a in _natural_counts(first) for b in _natural_counts(second) if same(a, b)]
    # That a mask leaves as many items as there are rows is likely to be chance.
    is_by_chance = set(shared) == {first.counts.get("rows")} and _is_masked(first) != _is_masked(
        second
    )
    return bool(shared) and not is_by_chance


def _is_masked(term: TermRecord) -> bool:
    name, mean = next(iter(term.means.items()))
    return name.startswith(("mask", "targets")) and mean.count != term.counts.get("items")


def _natural_counts(term: TermRecord) -> list[float]:
    """A mean over rows and features is also one over rows."""
    name, mean = next(iter(term.means.items()), ("", None))
    axes = [count for axis, count in term.counts.items() if axis.startswith("axis")]
    return [] if mean is None else [mean.count, *(axes if name == "items" else ())]


def _has_learned_weights(node: Node, output: int, terms: set[Node]) -> bool:
    """Their gradient comes from above the terms, where the passes are not kept apart."""
    if node in terms or math.prod(_torch.outputs_of(node)[output].shape) > len(terms):
        return node in terms and hasattr(node, "variable")
    edges = [node.next_functions[output]] if is_wrapper(node) else node.next_functions
    edges = [each for each in edges if each[0] is not None]
    is_a_product = kind_of(node) in ("Div", "Mul") and len(edges) == 2
    return is_a_product or any(_has_learned_weights(n, nr, terms) for n, nr in edges)
