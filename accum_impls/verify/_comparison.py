"""How a gradient differs from the oracle's: in size, in direction, and parameter by parameter."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from accum_impls.verify._precision import Gradient


@dataclass(frozen=True)
class Distance:
    """The L2 distance from the oracle's gradient for each parameter, and the oracle's norm."""

    by_parameter: Mapping[str, float]
    oracle_norm: float

    @property
    def relative(self) -> float:
        return ratio(math.hypot(*self.by_parameter.values()), self.oracle_norm)


@dataclass(frozen=True)
class Comparison:
    distance: Distance
    right_norms: dict[str, float]
    along: float  # the dot product of the difference and the oracle's gradient

    @property
    def error(self) -> float:
        return self.distance.relative

    @property
    def scale(self) -> float | None:
        """The multiple of the oracle's gradient that is nearest."""
        norm = self.distance.oracle_norm
        return 1 + self.along / norm**2 if norm and math.isfinite(self.error) else None

    @property
    def angle(self) -> float | None:
        """In degrees. It is the part of the error that no learning rate can make up for."""
        if (scale := self.scale) is None:
            return None
        across = math.sqrt(max(self.error**2 - (scale - 1) ** 2, 0))
        return math.degrees(math.atan2(across, scale)) if max(across, abs(scale)) > 1e-6 else None

    def is_within(self, relative: float, floor: float) -> bool:
        """Each parameter against its own norm, since a router can be far off in a close whole."""
        allowed = floor * self.distance.oracle_norm
        return all(
            error <= relative * self.right_norms[name] + allowed
            for name, error in self.distance.by_parameter.items()
        )

    def worst(self, floor: float, most: int = 3) -> dict[str, float]:
        """Relative errors. A true gradient of zero counts only if it holds much of the error."""
        errors = self.distance.by_parameter
        much, tiny = 0.3 * math.hypot(*errors.values()), floor * self.distance.oracle_norm
        relative = {
            name: ratio(error, norm if norm > tiny else 0)
            for name, error in errors.items()
            if error != 0 and ((norm := self.right_norms[name]) > tiny or not error < much)
        }
        return dict(sorted(relative.items(), key=lambda item: -item[1])[:most])


def compare(gradient: Gradient, oracle: Gradient, loss_scale: float = 1) -> Comparison:
    figures = []
    for name, right in oracle.items():
        right = right.reshape(-1).double()
        difference = gradient[name].reshape(-1).to(right, copy=True).div_(loss_scale).sub_(right)
        figures.append(torch.stack([difference.norm(), right.norm(), difference @ right]).cpu())
    errors, norms, products = torch.stack(figures).T.tolist()
    distance = Distance(dict(zip(oracle, errors, strict=True)), math.hypot(*norms))
    return Comparison(distance, dict(zip(oracle, norms, strict=True)), sum(products))


def distance(gradient: Gradient, oracle: Gradient) -> Distance:
    """Computed where the gradient is, while the oracle's may wait on the CPU."""
    by_parameter, norms = {}, []
    for name, right in oracle.items():
        right = right.to(gradient[name].device)
        by_parameter[name] = (gradient[name].double() - right).norm().item()
        norms.append(right.norm().item())
    return Distance(by_parameter, math.hypot(*norms))


def ratio(error: float, allowed: float) -> float:
    if error == 0:
        return 0.0
    return error / allowed if math.isfinite(error) and allowed > 0 else math.inf
