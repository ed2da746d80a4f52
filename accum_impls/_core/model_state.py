"""What a forward pass moves on, kept so that the pass can be made again."""

import random
import sys

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from accum_impls import _torch


class RandomState:
    """The global generators of torch, `random` and numpy."""

    def __init__(self) -> None:
        self._python, self._cpu = random.getstate(), torch.get_rng_state()
        numpy = sys.modules.get("numpy")
        self._numpy = None if numpy is None else numpy.random.get_state(legacy=False)
        # Of every card, since a model can compute on one that its first parameter is not on.
        self._cards = [
            (kind, kind.get_rng_state_all())
            for kind in (torch.cuda, torch.xpu)
            if kind.is_initialized()
        ]

    def restore(self) -> None:
        random.setstate(self._python)
        torch.set_rng_state(self._cpu)
        if self._numpy is not None:
            sys.modules["numpy"].random.set_state(self._numpy)
        for kind, states in self._cards:
            kind.set_rng_state_all(states)


class Attributes:
    """The modules' plain attributes, such as the length for which a buffer was computed."""

    def __init__(self, model: nn.Module) -> None:
        # DDP's own say which collectives it has made.
        modules = (m for m in model.modules() if not isinstance(m, DistributedDataParallel))
        self._kept = [(module, type(module), dict(vars(module))) for module in modules]

    def restore(self) -> None:
        for module, kind, attributes in self._kept:
            if type(module) is kind:  # a lazy module has become the real one for good
                vars(module).clear()
                vars(module).update(attributes)


class ModelState:
    """Buffers, such as BatchNorm's running statistics, and the attributes that go with them."""

    def __init__(self, model: nn.Module) -> None:
        self._attributes = Attributes(model)
        self._buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def restore(self) -> None:
        self._attributes.restore()
        for module, name, buffer, content in self._buffers:
            _torch.own_buffers(module)[name] = buffer  # a module may have replaced it
            if 0 not in buffer.stride():  # an expanded one cannot be written to
                buffer.detach().copy_(content)
