"""How much of a gradient's error is left after clipping and Adam.

Clipping by norm, whenever it bites, and Adam both take out a factor on the whole gradient. Neither
turns it back to the right direction.
"""

import math

_NOTHING = 1e-4  # a smaller angle may be rounding


def surviving_error(angle: float) -> float:
    """The distance between two gradients of length 1 that are `angle` degrees apart."""
    error = 2 * math.sin(math.radians(angle) / 2)
    return error if error > _NOTHING else 0.0
