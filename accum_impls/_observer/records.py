"""What one rank saw of one optimizer step."""

from typing import Literal, TypedDict

from torch import Tensor

# A penalty reads no rows. A chained term hands on the gradient that an earlier pass has cached.
Form = Literal["sum", "penalty", "chained", "nonlinear", "unread"]
# Each with a checksum, where it has to change between micro-batches to mean anything.
Signs = dict[str, float]


class TermRecord(TypedDict):
    kind: str
    name: str  # of the script's variable, if one holds it
    form: Form
    weight: float  # that each of its items got in backward
    is_mean: bool
    constants: list[float]  # that it was multiplied by
    divisors: list[float]  # those of them that came as a division, as they were written
    literals: list[float]  # those of them that stand in the script's source
    counts: dict[str, float]  # each way to count its items, the likeliest first
    has_targets: bool  # whether the first of those is certain
    is_entropy: bool
    pieces: int  # how many sums of equal counts and weights it joins
    noise: float  # the relative error that the weight may have
    statistics: list[float]  # of factors that have to be the same in each micro-batch
    signs: Signs  # that a value without a gradient comes from the whole micro-batch
    coupling: str | None  # the operation in which rows meet, "" for none, or None if not tested


class PassRecord(TypedDict):
    site: str  # the line that called backward
    aside: int  # counts from 1 the calls of autograd.grad() inside a pass, for some of its terms
    terms: list[TermRecord]
    rows: int  # 0 if unknown
    inputs: float  # a sum of the first input, which tells one micro-batch from another
    epoch: int
    arrived: list[Tensor | None]  # a sample for each parameter
    is_shared: bool  # with parameters of another optimizer
    other_optimizer: Literal["", "will step", "has stepped"]  # on its gradient
    is_clamped: bool  # by a hook, as it arrived
    found_a_gradient: bool
    frozen: int  # of the optimizer's parameters
    scheduler_steps: int  # since the pass before
    batch_norm: str | None  # a layer that took its statistics from the micro-batch


class ClipRecord(TypedDict):
    after_passes: int
    limit: float
    norm: float | None


class StepRecord(TypedDict):
    """A sample holds NaN only where the gradient does. `held` says which elements this rank has."""

    optimizer: int
    number: int
    rank: int
    ranks: int
    sizes: list[int]  # of the parameters
    passes: list[PassRecord]
    held: list[Tensor]
    at_step: list[Tensor]
    is_changed_late: bool  # between the last backward pass and the clipping or the step
    unused_calls: int  # forward passes of the model that no gradient came back to
    clipped: tuple[list[Tensor], list[Tensor]] | None  # before and after
    clips: list[ClipRecord]
    norm: float | None  # at the step, where the script's own code has changed the gradient once
    weights: float  # a sum of a few, which shows whether ranks hold the same model
    precision: str
    loss_scale: float
    was_skipped: bool  # by a loss scaler
    rate: float | None
    sgd_rate: float | None  # the initial one, for torch's SGD
    schedule_length: int | None
    epoch_batches: int | None
    moved: dict[str, bool] | None  # state that changed in the window, and whether that matters
    gaps: list[str]  # what was not looked into
    obstacle: str | None  # why this step cannot be judged
