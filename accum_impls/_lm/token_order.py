"""Follows what a pass computes from the order of its tokens, whatever the values are.

Comparing results cannot show a leak whose weights are still zero, or one that needs more tokens
than a trial has, such as an expert's capacity or Llama 4's scaling from the 8,192nd token on.
"""

from typing import Any

from torch import Tensor

from accum_impls import _torch

_RUNNING = {"cummax", "cummin", "cumprod", "cumsum", "logcumsumexp"}
_REORDERING = {"flip", "kthvalue", "roll", "sort", "topk"}
_CUTTING = {"as_strided", "constant_pad_nd", "select", "slice", "unfold"}
_OF_NEIGHBOURS = ("convolution", "pool", "fft", "tril", "triu")


class TokenOrder(_torch.TorchDispatchMode):
    """The tokens' dimension is known by its size, so that should be no other size in the model."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens
        self._marked: dict[int, Any] = {}  # storages, which are kept so that their ids stay theirs
        self.factors: set[float] = set()  # the plain numbers that went into the arithmetic

    def reaches(self, tensor: Tensor) -> bool:
        return id(tensor.untyped_storage()) in self._marked

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, named = _torch.call_of(func, args, kwargs or {})
        kinds = (float, int) if name in ("div", "mul") else (float,)
        self.factors |= {each for each in named.values() if type(each) in kinds and each == each}
        given, made = _tensors_in(named), _tensors_in(result)
        if made and (any(map(self.reaches, given)) or self._uses_it(name, named, given, made[0])):
            self._marked |= {id(s): s for s in (each.untyped_storage() for each in made)}
        return result

    def _uses_it(self, name: str, named: dict[str, Any], given: list[Tensor], made: Tensor) -> bool:
        if not given:
            return name in ("arange", "linspace") and len(made) == self._tokens
        shape, tokens = given[0].shape, self._tokens
        if name in _CUTTING:
            is_a_shift = name == "constant_pad_nd" and any(named["pad"]) and made.shape == shape
            return shape.count(tokens) != made.shape.count(tokens) or is_a_shift
        if name in _RUNNING | _REORDERING and shape:
            dims: Any = named.get("dim", named.get("dims"))
            sizes = [shape[dims]] if isinstance(dims, int) else [shape[each] for each in dims]
            sizes = sizes or [shape.numel()]
            # Experts sort each token's several choices, which moves nothing between tokens.
            return any(n == tokens or (name in _RUNNING and n % tokens == 0) for n in sizes)
        return tokens in shape and any(part in name for part in _OF_NEIGHBOURS)


def _tensors_in(value: Any) -> list[Tensor]:
    """Not FSDP2's shards, which have no storage of their own."""
    leaves = _torch.tree_leaves(value)
    return [each for each in leaves if isinstance(each, Tensor) and not hasattr(each, "to_local")]
