"""DeepSpeed keeps the gradient in buffers of its own, and steps inside Accelerate's backward."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

from accum_impls._trainers.accumulator import Accumulator
from accum_impls._trainers.patches import replaced


def correcting_the_step(engine: Any, accumulator: Accumulator) -> AbstractContextManager[None]:
    step, optimizer = engine.step, engine.optimizer

    def corrected(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if hasattr(optimizer, "fp32_groups_gradients_flat"):  # bf16 with fp32 sums
                factor = accumulator.take_factor()
                for each in optimizer.fp32_groups_gradients_flat:
                    each.mul_(factor)
            elif engine.zero_optimization():
                # ZeRO divides by its loss scale before it clips, wherever the shards lie.
                scale = optimizer.loss_scale / accumulator.take_factor()
                stack.enter_context(replaced(optimizer, "custom_loss_scaler", True))
                stack.enter_context(replaced(optimizer, "external_loss_scale", scale))
            else:
                accumulator.correct()
            return step(*args, **kwargs)

    return replaced(engine, "step", corrected)
