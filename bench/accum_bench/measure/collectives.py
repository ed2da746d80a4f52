from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class CollectiveCounter(TorchDispatchMode):
    """Counts this rank's collectives, DDP's included, and the bytes of the tensors given them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls = 0
        self.bytes = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func.namespace == "c10d":
            self.calls += 1
            # The larger side: all that is gathered, or all that is reduced and scattered.
            self.bytes += max(
                sum(t.nbytes for t in tree_leaves(each) if isinstance(t, Tensor)) for each in args
            )
        return func(*args, **(kwargs or {}))
