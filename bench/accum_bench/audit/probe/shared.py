"""What the probe takes from the library. The script's Python need not have it, and gets a copy."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or not __name__.startswith("_accum_probe"):
    from accum_impls._loss_graph import term_weights
    from accum_impls._observer.gradients import own_part
    from accum_impls._observer.observer import Observer
    from accum_impls._observer.records import StepRecord
    from accum_impls._observer.state import snapshot
else:
    from .library._loss_graph import term_weights
    from .library._observer.gradients import own_part
    from .library._observer.observer import Observer
    from .library._observer.records import StepRecord
    from .library._observer.state import snapshot

__all__ = ["Observer", "StepRecord", "own_part", "snapshot", "term_weights"]
