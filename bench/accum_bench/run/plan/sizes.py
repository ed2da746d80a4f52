"""The sizes that a plan chooses from, and amounts of memory as people write them."""

import re

from accum_bench.errors import InputError

_AMOUNT = re.compile(r"(\d+(?:\.\d*)?|\.\d+) *([kmgt])(i?b|i)?", re.IGNORECASE)


def bytes_in(amount: str) -> int:
    """GB is 10⁹ bytes. GiB, and a bare G, are 2³⁰."""
    if (found := _AMOUNT.fullmatch(amount.strip())) is None or not float(found[1]):
        raise InputError(f"--memory takes an amount with its unit, such as 24GiB, not {amount!r}.")
    base = 1000 if (found[3] or "").lower() == "b" else 1024
    return int(float(found[1]) * base ** ("kmgt".index(found[2].lower()) + 1))


def candidates(batch: int) -> list[int]:
    """For each k, the smallest micro-batch that needs no more than k. In ascending order."""
    sizes = [1]
    while sizes[-1] < batch:
        fewer_passes = -(-batch // sizes[-1]) - 1
        sizes.append(-(-batch // fewer_passes))
    return sizes


def sizes_of(batch: int, rows: int) -> list[int]:
    """As `split` cuts it: the remainder is a micro-batch too."""
    return [min(rows, batch - start) for start in range(0, batch, rows)]


def worth_timing(fitting: list[int], batch: int) -> list[int]:
    """The largest and its halves, since less padding can be faster, and the largest even split."""
    chosen = {max((each for each in fitting if batch % each == 0), default=min(fitting))}
    for halvings in range(4):
        chosen.add(
            max(each for each in fitting if each <= max(max(fitting) >> halvings, min(fitting)))
        )
    return sorted(chosen)
