"""Adding up the gradients of 16-bit parameters in fp32."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from accum_impls.deferral import deferring_sync
from accum_impls.parallel import Ranks


def with_fp32_sums(strategy: Callable[..., Any]) -> Callable[..., Any]:
    """A strategy that keeps the running sum in fp32, and rounds it into `.grad` at the end."""

    def accumulate(
        model: nn.Module, micro_batches: Iterable[Any], objective: Any, **options: Any
    ) -> Any:
        narrow = [p for p in model.parameters() if p.requires_grad and p.element_size() == 2]
        if not narrow:
            return strategy(model, micro_batches, objective, **options)
        ranks = Ranks(model, options.get("group"))
        if ranks.meets_in_forward:
            raise NotImplementedError(
                "with_fp32_sums does not work under FSDP2 or SyncBatchNorm. For FSDP2, pass "
                "MixedPrecisionPolicy(reduce_dtype=torch.float32) to fully_shard."
            )
        sums: dict[Tensor, Tensor] = {}

        def take(parameter: Tensor) -> None:
            if (gradient := parameter.grad) is not None:
                sums[parameter] = (
                    sums[parameter].add_(gradient) if parameter in sums else gradient.float()
                )
                parameter.grad = None

        def put_back(_: Ranks | None = None) -> None:
            hooks.close()
            while sums:
                parameter, total = sums.popitem()
                parameter.grad = total.to(parameter.dtype)

        with ExitStack() as hooks, deferring_sync(put_back, on_restart=sums.clear):
            for parameter in narrow:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(take))
            result = strategy(model, micro_batches, objective, **options)
            if sums and ranks.size > 1:
                raise NotImplementedError(
                    "On several ranks, with_fp32_sums needs a built-in strategy."
                )
            put_back()
        return result

    return accumulate
