"""Fixed work whose time tells `compare` a slower machine from slower code."""

import time

import torch


def yardstick() -> float:
    """A few milliseconds of small products and their dispatch, as a training step has."""
    left, right, out = torch.ones(3, 128, 128).unbind()
    torch.mm(left, right, out=out)
    start = time.perf_counter()
    for _ in range(100):
        torch.mm(left, right, out=out).tanh_()
    return time.perf_counter() - start
