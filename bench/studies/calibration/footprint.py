"""The memory that `check` needs for a model of 135M parameters."""

import resource
import sys
import time

import psutil
import torch

import accum_impls
from accum_bench.data.collate import collate
from accum_bench.data.rows import Row
from accum_bench.suites.suite import BuiltinModel
from accum_bench.workloads.transformer import Transformer
from studies.calibration.records import Footprint

_SIZE = BuiltinModel(vocabulary=49152, width=576, mlp_width=1536, layers=27, heads=9)
_TOKENS_A_ROW = 24


def measure_footprint(strategy: str, k: int) -> Footprint:
    """Needs a fresh process, since a peak cannot be reset. The batch grows with k."""
    torch.manual_seed(0)
    model = Transformer(_SIZE)
    tokens = torch.randint(_SIZE.vocabulary, (k, _TOKENS_A_ROW)).tolist()
    batch = collate([Row(ids, first_target=1 + 7 * row % 20) for row, ids in enumerate(tokens)])
    before, started = psutil.Process().memory_info().rss, time.monotonic()
    verdict = accum_impls.verify.check(
        getattr(accum_impls, strategy),
        model,
        batch,
        accum_impls.causal_lm(),
        split=lambda whole: accum_impls.split(whole, 1),
    )
    unit = 1 if sys.platform == "darwin" else 1024
    peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Footprint(
        strategy=strategy,
        parameters=sum(each.numel() for each in model.parameters()),
        k=k,
        verdict=verdict.verdict,
        growth_mib=round((peak - before) / 2**20),
        seconds=round(time.monotonic() - started),
    )
