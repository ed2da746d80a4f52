"""What a forward pass moves on, kept so that the pass can be made again."""

import random

import torch
from torch import nn


class RandomState:
    def __init__(self, device: torch.device) -> None:
        self._device, self._python, self._cpu = device, random.getstate(), torch.get_rng_state()
        self._gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore(self) -> None:
        random.setstate(self._python)
        torch.set_rng_state(self._cpu)
        if self._gpu is not None:
            torch.cuda.set_rng_state(self._gpu, self._device)


class Buffers:
    """Such as BatchNorm's running statistics."""

    def __init__(self, model: nn.Module) -> None:
        self._kept = [
            (module, name, buffer, buffer.detach().clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def restore(self) -> None:
        for module, name, buffer, content in self._kept:
            module._buffers[name] = buffer  # a module may have replaced it
            if 0 not in buffer.stride():  # an expanded one cannot be written to
                buffer.detach().copy_(content)
