"""A gradient of any size as a short vector, with its linear relations intact.

Fitting one gradient to k others would need k copies. Their sketches give the same fit: exactly
where a fit is exact, and with lengths that are right to a few percent.
"""

import torch
from torch import Tensor

from accum_impls.verify._precision import Gradient

# A prime, so that the columns of a weight matrix do not all land in the same buckets.
BUCKETS = 8191


def sketch(gradient: Gradient) -> Tensor:
    """Cuts the tensors into stretches, gives each a random sign, and adds them up."""
    generator = torch.Generator().manual_seed(0)
    total, offset = torch.zeros(BUCKETS, dtype=torch.float64, device="cpu"), 0
    for tensor in gradient.values():
        flat = tensor.reshape(-1).double()
        stretches, rest = divmod(len(flat), BUCKETS)
        signs = torch.randint(2, (stretches + 1,), generator=generator, device="cpu")
        signs = (2 * signs - 1).to(flat)
        folded = signs[:-1] @ flat[: len(flat) - rest].view(stretches, BUCKETS)
        folded[:rest] += signs[-1] * flat[len(flat) - rest :]
        total += folded.cpu().roll(offset)
        offset = (offset + rest) % BUCKETS
    return total
