"""How each strategy's error grows as two micro-batches' numbers of targets move apart."""

from functools import partial

from accum_bench.catalogue import FULL_BATCH, is_users_own
from accum_bench.data.rows import Row
from accum_bench.results.schema import Record, SkewPoint
from accum_bench.run.job import Task
from accum_bench.run.worker.context import Context
from accum_bench.run.worker.strategies import ConfiguredStrategy
from accum_bench.workloads.runtime.text import TextWork
from accum_impls.bench_api import distance, gradient_left_by, oracle_of

_PROMPT_TOKENS = 8
_MOST_TARGETS = 32
_SHORTENED_TO = (1, 0.9, 0.5, 0.25, 1 / 16)


def study_skew(context: Context, task: Task) -> list[Record]:
    """Four real rows in two micro-batches, in float64. The second's completions get shorter."""
    configuration = context.configuration(task)
    assert isinstance(context.work, TextWork)
    longest = (sorted(context.work.recipe.rows, key=lambda row: -row.targets)[:4] * 4)[:4]
    long = min(_MOST_TARGETS, *(row.targets for row in longest))
    names = dict.fromkeys(
        each.strategy
        for each in context.job.configurations
        if each.strategy != FULL_BATCH and not is_users_own(each.strategy)  # which may need ranks
    )
    work = TextWork(context.work.recipe.model_copy(update={"max_length": _PROMPT_TOKENS + long}))
    points: list[Record] = []
    for short in dict.fromkeys(max(1, round(long * share)) for share in _SHORTENED_TO):
        rows = list(map(_cut, longest, (long, long, short, short)))
        oracle = oracle_of(context.twin, [work.mean_loss(rows, context.device, "fp64")]).gradient
        for name in names:
            configured = ConfiguredStrategy(name, 2, work)
            step = partial(configured.accumulate, context.twin, configured.load(rows), "fp64")
            point = SkewPoint(
                workload=configuration.workload,
                device=configuration.device,
                strategy=name,
                targets=(2 * long, 2 * short),
                error=distance(gradient_left_by(step, context.twin, "fp64"), oracle).relative,
            )
            points.append(point)
    return points


def _cut(row: Row, targets: int) -> Row:
    start = max(0, row.first_target - _PROMPT_TOKENS)
    return Row(row.ids[start : row.first_target + targets], row.first_target - start)
