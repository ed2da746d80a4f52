"""How a model is told where a pack's rows end."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accum_impls._batches.packs import POSITIONS, layout_of
from accum_impls._batches.trimming import MASK
from accum_impls._lm.model_io import accepts, to_device
from accum_impls._lm.row_attention import Kernels, RowMask, Rows
from accum_impls._objective import IGNORE_INDEX

# "mask": transformers builds a mask for SDPA, and gets ours. "bounds": the model reads
# cu_seq_lens_q, as FlashAttention does. "rows": it takes `row_mask`, as the built-in model does.
Route = Literal["mask", "bounds", "rows"]

_SHAPES_AN_OCTAVE = 4
_LEAST_STEP = 64


def route_of(model: nn.Module) -> Route | None:
    """None where attention would cost the square of the pack."""
    if not accepts(model, POSITIONS):
        return None
    configs = [vars(each)["config"] for each in model.modules() if "config" in vars(each)]
    kinds = [getattr(each, "_attn_implementation", None) for each in configs]
    kind = next(filter(None, kinds), None)
    if kind is None:
        if "row_mask" in inspect.signature(model.forward).parameters:
            return "rows"
        return "bounds" if accepts(model, "cu_seq_lens_q") else None
    if kind == "eager":
        return None
    return "mask" if kind == "sdpa" else "bounds"


def in_few_shapes(batch: Mapping[str, Any], lengths: list[int]) -> tuple[dict[str, Any], list[int]]:
    """With one more row, which has no targets, so that a compiled model sees few sizes."""
    tokens = sum(lengths)
    step = max(_LEAST_STEP, _power_of_two(tokens) // (2 * _SHAPES_AN_OCTAVE))
    spare = -tokens % step
    longer = {
        name: F.pad(value, (0, spare), value=IGNORE_INDEX if name.endswith("labels") else 0)
        for name, value in batch.items()
        if getattr(value, "shape", None) == (1, tokens)
    }
    return dict(batch) | longer, [*lengths, spare] if spare else lengths


@contextmanager
def keeping_rows_apart(
    route: Route,
    lengths: list[int],
    device: torch.device,
    kernels: Kernels = (),
    is_compiled: bool = False,
) -> Iterator[tuple[dict[str, Any], Rows]]:
    """Goes around a forward pass, and yields the further inputs that it needs."""
    layout, tokens = layout_of(lengths), sum(lengths)
    bounds, longest = layout["cu_seq_lens_q"], layout["max_length_q"]
    if is_compiled:
        count = max(_power_of_two(len(bounds)), _power_of_two(tokens) // 16, _LEAST_STEP)
        bounds = F.pad(bounds, (0, count - len(bounds)), value=tokens)
        longest = _power_of_two(longest)
    rows = Rows(bounds, longest, device, kernels)
    if route == "bounds":
        yield {name: to_device(device, value) for name, value in layout.items()}, rows
        return
    if route == "rows":
        yield {"row_mask": RowMask(rows)}, rows
        return
    # With no mask at all, transformers would look for rows itself, and wait for the GPU.
    builder = _MaskBuilder(torch.ones(1, tokens, dtype=torch.bool, device=device), rows)
    with builder.in_place_of_transformers():
        yield {MASK: builder.stand_in}, rows
    if not builder.was_asked:
        raise RuntimeError("The model did not ask transformers for its attention mask.")


class _MaskBuilder:
    def __init__(self, stand_in: Tensor, rows: Rows) -> None:
        masking = sys.modules["transformers.masking_utils"]
        self.stand_in, self._rows, self.was_asked = stand_in, rows, False
        self._builders, self._causal = (
            masking.ALL_MASK_ATTENTION_FUNCTIONS,
            masking.causal_mask_function,
        )
        self._original = self._builders["sdpa"]

    @contextmanager
    def in_place_of_transformers(self) -> Iterator[None]:
        self._builders["sdpa"] = self
        try:
            yield
        finally:
            self._builders["sdpa"] = self._original

    def __call__(self, *args: Any, **given: Any) -> Any:
        if not self._is_the_stand_in(given.get("attention_mask")):
            return self._original(*args, **given)
        self.was_asked = True
        if given["mask_function"] is self._causal:
            return RowMask(self._rows)
        # transformers turns that switch off for a mask that follows the tokens.
        if not (given.get("local_size") and given.get("allow_is_causal_skip")):
            raise NotImplementedError("This attention mask is neither causal nor a window.")
        longest = self._rows.longest
        if longest <= given["local_size"]:
            return RowMask(self._rows)
        one_row = {"q_length": longest, "kv_length": longest, "attention_mask": None}
        return RowMask(self._rows, self._original(*args, **(given | one_row)))

    def _is_the_stand_in(self, mask: Tensor | None) -> bool:
        """Or a view of it. A graph has no addresses, but the trial ran uncompiled."""
        if mask is None or mask.shape != self.stand_in.shape:
            return False
        return torch.compiler.is_compiling() or mask.data_ptr() == self.stand_in.data_ptr()


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
