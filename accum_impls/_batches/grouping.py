"""Which rows share a micro-batch, and which rank gets them. Rows are numbers, with a length."""

from collections import deque
from itertools import pairwise

# A smaller budget is taken where it costs no more than this, since it saves memory.
_COST_OF_THRIFT = 1.01
_SMALLER_BUDGETS = (7 / 8, 3 / 4, 5 / 8, 1 / 2, 3 / 8, 1 / 4)


def groups_by_rank(
    lengths: list[int], max_tokens: int, pass_cost: int, ranks: int
) -> list[list[list[int]]]:
    """Longest first, so that a lack of memory shows at the start of a window."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    widths = [lengths[row] for row in order]
    lowest, bounds = cheapest_cut(widths, max_tokens, pass_cost, ranks)
    budget = max_tokens
    for share in _SMALLER_BUDGETS:
        cost, thriftier = cheapest_cut(widths, int(share * max_tokens), pass_cost, ranks)
        if cost > _COST_OF_THRIFT * lowest:
            break
        budget, bounds = int(share * max_tokens), thriftier
    return _deal([order[start:end] for start, end in pairwise(bounds)], lengths, budget, ranks)


def groups_in_order(
    lengths: list[int], max_tokens: int, pass_cost: int, ranks: int
) -> list[list[list[int]]]:
    """Runs of neighbouring rows, each dealt to the rank with the least work so far."""
    most_rows = -(-len(lengths) // ranks)
    runs: list[list[int]] = []
    widths: list[int] = []
    for row, length in enumerate(lengths):
        if runs and len(runs[-1]) < min(
            most_rows, _rows_that_fit(max(widths[-1], length), max_tokens)
        ):
            runs[-1].append(row)
            widths[-1] = max(widths[-1], length)
        else:
            runs.append([row])
            widths.append(length)
    groups: list[list[list[int]]] = [[] for _ in range(ranks)]
    work = [0] * ranks
    for run, width in zip(runs, widths, strict=True):
        rank = work.index(min(work))
        groups[rank].append(run)
        work[rank] += len(run) * width + pass_cost
    return groups


def cheapest_cut(
    widths: list[int], max_tokens: int, pass_cost: int, ranks: int = 1
) -> tuple[int, list[int]]:
    """The least padded tokens plus `pass_cost` a pass, and the bounds of the passes that have it.

    `widths` falls, so a pass's cost is linear in its end, and a later start that has once become
    the better one stays so. A queue of starts then finds the optimum in linear time.
    """
    costs, starts = [0], [0]
    queue: deque[tuple[int, int]] = deque()  # a start, and the first end for which it is the best

    def overtakes(later: int, earlier: int) -> int:
        too_many = earlier + ranks * _rows_that_fit(widths[earlier], max_tokens) + 1
        lag = (costs[later] - later * widths[later]) - (costs[earlier] - earlier * widths[earlier])
        if saving := widths[earlier] - widths[later]:
            return min(too_many, -(-lag // saving))
        return too_many if lag > 0 else 0

    for row in range(len(widths)):
        while queue and overtakes(row, queue[-1][0]) <= queue[-1][1]:
            queue.pop()
        queue.append((row, overtakes(row, queue[-1][0]) if queue else 0))
        end = row + 1
        while len(queue) > 1 and queue[1][1] <= end:
            queue.popleft()
        start = queue[0][0]
        costs.append(costs[start] + (end - start) * widths[start] + ranks * pass_cost)
        starts.append(start)
    bounds = [len(widths)]
    while bounds[-1]:
        bounds.append(starts[bounds[-1]])
    return costs[-1], bounds[::-1]


def _deal(
    passes: list[list[int]], lengths: list[int], max_tokens: int, ranks: int
) -> list[list[list[int]]]:
    """Each row goes to the rank with the least work so far. The short last rows level them."""
    groups: list[list[list[int]]] = [[] for _ in range(ranks)]
    work = [0] * ranks
    for rows in passes:
        room = _rows_that_fit(lengths[rows[0]], max_tokens)
        shares: list[list[int]] = [[] for _ in range(ranks)]
        for row in rows:
            rank = min((work[r], r) for r in range(ranks) if len(shares[r]) < room)[1]
            shares[rank].append(row)
            work[rank] += lengths[shares[rank][0]]
        for own, share in zip(groups, shares, strict=True):
            own += [share] if share else []
    return groups


def _rows_that_fit(width: int, max_tokens: int) -> int:
    return max(1, max_tokens // width)
