"""State that changes between the micro-batches of a window."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from . import source
from .gradients import local_sample
from .state import snapshot

_PASSES = 3
_WITNESSES = 4
THE_WEIGHTS = "the trained weights"


class Movement:
    """Looks at the start of a window and before its first passes."""

    def __init__(self, parameters: Iterable[Tensor], witnesses: list[Tensor]) -> None:
        self._parameters, self._witnesses = list(parameters), witnesses[:_WITNESSES]
        self._start: dict[str, Any] | None = None
        self._states: list[dict[str, Any]] = []
        self._weights: list[list[Tensor | None]] = []
        self._carried: set[str] = set()

    def at_the_start(self) -> None:
        if self._start is None and not self._states:
            self._start = self._by_path()

    def before_a_pass(self) -> None:
        if len(self._states) < _PASSES:
            self._states.append(self._by_path())
            self._weights.append([local_sample(each, 64) for each in self._witnesses])
            for frame in source.frames():
                if not source.is_installed(frame):
                    prefix = (
                        "" if frame.f_locals is frame.f_globals else f"{frame.f_code.co_name}()."
                    )
                    names = source.carried_into_the_loss(frame.f_code, frame.f_lineno)
                    self._carried |= {each for name in names for each in (name, prefix + name)}

    def moved(self) -> dict[str, bool] | None:
        """Each path, and whether it is certain to matter. None if there was only one pass."""
        if len(self._states) < 2:
            return None
        found = {}
        if self._witnesses and all(map(_always_change, zip(*self._weights, strict=True))):
            found[THE_WEIGHTS] = True
        for path, (kind, shape, _) in self._states[0].items():
            entries = [state.get(path) for state in self._states]
            if any(each is None or each[1] != shape for each in entries):
                continue
            values = [each[2] for each in entries if each is not None]
            start = (self._start or {}).get(path)
            is_collected = start is None or not start[2].any()  # within the window, from nothing
            if not _always_change(values) or (is_collected and self._start is not None):
                continue
            only_grows = bool((values[1] >= values[0]).all())  # as a tally for the log does
            # A buffer that is filled anew for each micro-batch changes by more.
            is_slow = bool((values[1] - values[0]).norm() < 0.65 * values[0].norm())
            is_read = "." in path and path.rpartition(".")[0].partition(".")[0] in self._carried
            is_kept = kind == "buffer" and not only_grows
            is_kept |= kind == "weights" and is_slow and len(shape) > 1
            if is_kept or (path in self._carried and (is_slow or kind == "number")):
                found[path] = True
            elif is_read and kind == "tensor" and is_slow and not only_grows:
                found[path] = False
        return found

    def _by_path(self) -> dict[str, Any]:
        state = snapshot(self._parameters, source.frames())
        entries = enumerate(state["entries"].items())
        return {
            path: (kind, shape, state["samples"][row].nan_to_num())
            for row, (path, (kind, shape, _)) in entries
        }


def _always_change(values: Any) -> bool:
    if any(each is None or each.shape != values[0].shape for each in values):
        return False
    return not any(map(torch.equal, values, values[1:]))
