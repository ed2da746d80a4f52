"""Adding up 16-bit gradients in fp32, since a 16-bit sum swallows small terms as it grows."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from torch import Tensor

from accum_impls._core.trained_tensors import Trained

# With fewer passes the sum adds little to the error of the passes themselves.
_PASSES = 16


@dataclass
class Fp32Request:
    was_met: bool = False


_request: ContextVar[Fp32Request | None] = ContextVar("fp32_request", default=None)


@contextmanager
def requesting_fp32_sums() -> Iterator[Fp32Request]:
    """For a window of any length."""
    token = _request.set(request := Fp32Request())
    try:
        yield request
    finally:
        _request.reset(token)


def needs_fp32_sums(passes: int) -> bool:
    if (request := _request.get()) is not None:
        request.was_met = True
    return passes >= _PASSES or request is not None


class Fp32Sums:
    """Under FSDP2 the gathered weights are among the leaves, and hold the sum until a sync."""

    def __init__(self, trained: Trained) -> None:
        self._trained = trained
        self.sums: dict[Tensor, Tensor] = {}

    @property
    def is_needed(self) -> bool:
        return any(each.requires_grad and each.element_size() == 2 for each in self._trained)

    def _take(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        if gradient is None or gradient.element_size() != 2:
            return
        if parameter in self.sums:
            self.sums[parameter] += gradient
        else:
            self.sums[parameter] = gradient.float()
        parameter.grad = None

    def take_all(self) -> None:
        for parameter in self._trained:
            self._take(parameter)

    def put_back(self) -> None:
        for parameter in list(self.sums):
            self._take(parameter)
            parameter.grad = self.sums.pop(parameter).to(parameter.dtype)
