"""Which rows share a pack, and which rank gets it. Rows are numbers, with a length."""

import heapq
from bisect import bisect_left, insort
from itertools import islice

Bins = list[list[int]]

# A search among more rows than this finds no better fill, and would take quadratic time.
_ROWS_SEARCHED = 512


def packs_by_rank(lengths: list[int], max_tokens: int, ranks: int) -> list[Bins]:
    """Fullest first, so that a lack of memory shows at the start of a window."""
    rows = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    by_rank = [_fewest(own, lengths, max_tokens) for own in _level(rows, lengths, ranks)]
    if ranks > 1:
        # Level shares can each spill into one more pack, which packing them together avoids.
        together = _fewest(rows, lengths, max_tokens)
        if -(-len(together) // ranks) < max(map(len, by_rank)):
            turns = [*range(ranks), *reversed(range(ranks))]
            by_rank = [
                [pack for n, pack in enumerate(together) if turns[n % len(turns)] == rank]
                for rank in range(ranks)
            ]
    return by_rank


def _fewest(rows: list[int], lengths: list[int], max_tokens: int) -> Bins:
    alone = [[row] for row in rows if lengths[row] > max_tokens]
    rows = rows[len(alone) :]
    bins = _best_fit(rows, lengths, max_tokens)
    if len(bins) > -(-sum(lengths[row] for row in rows) // max_tokens):
        bins = min(bins, _least_slack(rows, lengths, max_tokens), key=len)

    def size(own: list[int]) -> int:
        return sum(lengths[row] for row in own)

    level = _level(rows, lengths, len(bins))  # as many passes, with the lowest peak of memory
    if all(size(each) <= max_tokens for each in level):
        bins = level
    return alone + sorted(bins, key=size, reverse=True)


def _level(rows: list[int], lengths: list[int], count: int) -> Bins:
    """Each row, from the longest on, goes where there is least so far."""
    bins: Bins = [[] for _ in range(count)]
    sizes = [(0, number) for number in range(count)]
    for row in rows:
        size, number = sizes[0]
        bins[number].append(row)
        heapq.heapreplace(sizes, (size + lengths[row], number))
    return bins


def _best_fit(rows: list[int], lengths: list[int], max_tokens: int) -> Bins:
    bins: Bins = []
    rooms: list[tuple[int, int]] = []
    for row in rows:
        place = bisect_left(rooms, (lengths[row], 0))
        room, number = rooms.pop(place) if place < len(rooms) else (max_tokens, len(bins))
        if number == len(bins):
            bins.append([])
        bins[number].append(row)
        insort(rooms, (room - lengths[row], number))
    return bins


def _least_slack(rows: list[int], lengths: list[int], max_tokens: int) -> Bins:
    """Fills one bin after another as far as any choice of rows can, around the longest left."""
    bins: Bins = []
    left = dict.fromkeys(rows)
    while left:
        first, *others = islice(left, _ROWS_SEARCHED)
        room = max_tokens - lengths[first]
        sums = [1]  # bit n of sums[i] says that some of the first i others add up to n
        for row in others:
            if sums[-1] >> room:
                break
            sums.append((sums[-1] | sums[-1] << lengths[row]) & ((2 << room) - 1))
        chosen, rest = [first], sums[-1].bit_length() - 1
        for place in reversed(range(len(sums) - 1)):
            if not sums[place] >> rest & 1:
                chosen.append(others[place])
                rest -= lengths[others[place]]
        for row in chosen:
            del left[row]
        bins.append(chosen)
    return bins
