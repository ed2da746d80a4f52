"""The ranks of a check talk over a group of their own, apart from the strategy's collectives."""

import io
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.serialization import default_restore_location

Value = TypeVar("Value")

# A rank that has finished waits here until the others' own collectives have timed out.
_PATIENCE = timedelta(hours=2)
_groups: "WeakKeyDictionary[Any, Any]" = WeakKeyDictionary()


class ControlGroup:
    def __init__(self, *, distributed: bool) -> None:
        running = distributed and dist.is_available() and dist.is_initialized()
        self.size = dist.get_world_size() if running else 1
        self.rank = dist.get_rank() if running else 0
        self._group = None
        if self.size > 1:
            if dist.group.WORLD not in _groups:
                _groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=_PATIENCE)
            self._group = _groups[dist.group.WORLD]

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def gather_onto(self, value: Value, device: torch.device) -> list[Value]:
        """A tensor from another rank's GPU arrives on `device`, and one from a CPU stays there.

        Unpickling would put it on the sender's GPU, and open a context there.
        """
        if self.size == 1:
            return [value]
        torch.save(value, saved := io.BytesIO())

        def place(storage: Any, location: str) -> Any:
            return default_restore_location(storage, "cpu" if location == "cpu" else str(device))

        return [
            torch.load(io.BytesIO(each), place, weights_only=False)
            for each in self.gather(saved.getvalue())
        ]

    def agree(self, value: Value) -> Value:
        """The first rank's value, so that a difference in rounding cannot part the ranks' ways."""
        return self.gather(value)[0]

    def share_weights(self, model: nn.Module) -> None:
        """Every rank gets the first one's, as under DDP."""
        for tensor in (*model.parameters(), *model.buffers()):
            shared = tensor.detach().cpu().contiguous()
            dist.broadcast(shared, 0, group=self._group)
            tensor.detach().copy_(shared)
