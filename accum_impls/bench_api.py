"""All that the accum-bench command may use of the library, beside its public names.

This is not for users: it changes with the command. It must load with torch alone, since a
survey's worker imports it in other environments.
"""

from accum_impls._batches.packs import read_pack
from accum_impls._batches.rows import map_fields, row_count, take_rows
from accum_impls._containers import attributes_of, map_tensors, member, tensors_in
from accum_impls._core.oom import OUT_OF_MEMORY
from accum_impls._core.parallel import Ranks
from accum_impls._core.terms import mean_loss
from accum_impls._core.window import Window, recut
from accum_impls._loss_graph.term_weights import Reading
from accum_impls._objective import IGNORE_INDEX
from accum_impls._torch import uncompiled
from accum_impls.verify._cases.case import Case, Scope, read_case
from accum_impls.verify._cases.runner import Runner, run_case
from accum_impls.verify._cases.search import replay, search
from accum_impls.verify._comparison import Comparison, Distance, compare, distance, ratio
from accum_impls.verify._diagnosis.clipping import clip_norm
from accum_impls.verify._diagnosis.evidence import (
    Column,
    combine,
    is_reweighted,
    least_squares,
    multiple,
    over,
    right_weights,
    same,
    table,
)
from accum_impls.verify._diagnosis.fit import Sample, name_weighting
from accum_impls.verify._diagnosis.formulas import EXACT, Weighting, with_fixed_k
from accum_impls.verify._errors import UnusableError, quote
from accum_impls.verify._faults import FIXES, Finding, Weight
from accum_impls.verify._model.copies import copy_of, copy_of_batch
from accum_impls.verify._model.float64 import (
    Widening,
    counting_in_float64,
    float64_copy,
    recomputing,
    repeated_blocks,
    widened,
)
from accum_impls.verify._model.interception import Interception
from accum_impls.verify._model.randomness import reseed, switch_off_dropout, without_dropout
from accum_impls.verify._model.tensor_hooks import refuse_shared_state
from accum_impls.verify._oracle import full_batch, in_parts, oracle_of
from accum_impls.verify._policy import (
    EXACT_IN_FLOAT64,
    is_usable,
    is_usable_in_fp32,
    judge_in_fp32,
    judge_logic,
    judge_rounding,
    judge_two_runs,
    noise_in,
    tolerance_between_runs,
    tolerance_used,
    worst_error,
)
from accum_impls.verify._precision import (
    UNIT_ROUNDOFF,
    Gradient,
    Precision,
    autocast,
    coarsest,
    gradient_left_by,
    gradient_of,
)
from accum_impls.verify._signatures import (
    Strategy,
    counts_in,
    require_signature,
    sums_in,
    takes_scaler,
)
from accum_impls.verify._sketch import BUCKETS, sketch
from accum_impls.verify._survival import surviving_error
from accum_impls.verify._verdict import percent, verdict_of
from accum_impls.verify._watch.judge import Judge

__all__ = [
    "BUCKETS",
    "EXACT",
    "EXACT_IN_FLOAT64",
    "FIXES",
    "IGNORE_INDEX",
    "OUT_OF_MEMORY",
    "UNIT_ROUNDOFF",
    "Case",
    "Column",
    "Comparison",
    "Distance",
    "Finding",
    "Gradient",
    "Interception",
    "Judge",
    "Precision",
    "Ranks",
    "Reading",
    "Runner",
    "Sample",
    "Scope",
    "Strategy",
    "UnusableError",
    "Weight",
    "Weighting",
    "Widening",
    "Window",
    "attributes_of",
    "autocast",
    "clip_norm",
    "coarsest",
    "combine",
    "compare",
    "copy_of",
    "copy_of_batch",
    "counting_in_float64",
    "counts_in",
    "distance",
    "float64_copy",
    "full_batch",
    "gradient_left_by",
    "gradient_of",
    "in_parts",
    "is_reweighted",
    "is_usable",
    "is_usable_in_fp32",
    "judge_in_fp32",
    "judge_logic",
    "judge_rounding",
    "judge_two_runs",
    "least_squares",
    "map_fields",
    "map_tensors",
    "mean_loss",
    "member",
    "multiple",
    "name_weighting",
    "noise_in",
    "oracle_of",
    "over",
    "percent",
    "quote",
    "ratio",
    "read_case",
    "read_pack",
    "recomputing",
    "recut",
    "refuse_shared_state",
    "repeated_blocks",
    "replay",
    "require_signature",
    "reseed",
    "right_weights",
    "row_count",
    "run_case",
    "same",
    "search",
    "sketch",
    "sums_in",
    "surviving_error",
    "switch_off_dropout",
    "table",
    "take_rows",
    "takes_scaler",
    "tensors_in",
    "tolerance_between_runs",
    "tolerance_used",
    "uncompiled",
    "verdict_of",
    "widened",
    "with_fixed_k",
    "without_dropout",
    "worst_error",
]
