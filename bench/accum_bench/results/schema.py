"""The records of results.jsonl. They hold raw observations; the report derives the rest."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

FORMAT = 3  # each format only adds to the one before, so defaults stand in for migrations

Device = Literal["cpu", "cuda"]
Precision = Literal["fp32", "bf16", "fp16"]
Parallel = Literal["none", "ddp", "fsdp2", "hsdp"]
Stage = Literal[
    "set_up", "link", "oracle", "baseline", "skew", "logic", "rounding", "warm_up", "timing",
    "memory", "reference", "training",
]  # fmt: skip
Optimizer = Literal["adamw", "sgd"]
FailureStatus = Literal["oom", "crash", "timeout"]

# A failure in these costs the verdict or a plot, but the configuration can still be measured.
JUDGING_STAGES: tuple[Stage, ...] = ("link", "oracle", "baseline", "skew", "logic")
# A failure in these costs only the training's figures.
TRAINING_STAGES: tuple[Stage, ...] = ("reference", "training")
SHARDED: tuple[Parallel, ...] = ("fsdp2", "hsdp")


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Environment(Frozen):
    cpu: str
    cores: int
    memory_gib: float
    gpus: list[str]
    system: str
    versions: dict[str, str]


class Workload(Frozen):
    """A model, its data and its loss. What only text has is empty for a user's own batches."""

    name: str
    loss: Literal["causal_lm", "sums", "whole_batch"] = "causal_lm"
    unit: Literal["tokens", "rows"] = "tokens"  # what `Timing.tokens` and `Piece.tokens` count
    model: str
    head: str = ""  # as in --model NAME:HEAD, unless it is a causal language model
    pretrained: bool = False
    parameters: int
    head_parameters: int = 0
    vocabulary: int = 0
    tokenizer: str = ""
    data: str
    data_sha256: str
    max_length: int = 0
    rows_read: int
    rows_used: int
    rows_truncated: int = 0
    rows_skipped: int = 0
    rows_unwanted: int = 0  # those of the skipped that a label or a weight rules out
    lengths: list[int] = []
    targets: list[int] = []


class Configuration(Frozen):
    """One row of the table. `batch` is global; `micro_batch` is in rows."""

    workload: str
    device: Device
    precision: Precision
    batch: int
    ranks: int
    parallel: Parallel
    strategy: str
    sync_each: bool = False
    micro_batch: int
    timed: bool


class Source(Frozen):
    """Code or data that results rest on. What a launch reads first is a record of its own."""

    kind: Literal["source"] = "source"
    name: str
    sha256: str
    path: str = ""  # of a file or package that the user's code read
    is_writable: bool = False  # opened as with "r+"; once it was written, `sha256` is empty


class Training(Frozen):
    """How --train trains a workload at one batch size. Rows are counted in windows of `batch`."""

    workload: str
    batch: int
    steps: int
    seeds: int
    optimizer: Optimizer
    learning_rate: float
    clip: float | None
    first_window: int  # that is trained on
    windows: int
    held_out: list[int]  # the places of rows before the first window
    configurations: list[int]


class Header(Frozen):
    """The first line. Later records name a configuration by its position in `configurations`."""

    kind: Literal["run", "peers"] = "run"
    format: int = FORMAT
    started: str
    command: str
    suite: str
    steps: int
    repeats: int
    nodes: int = 1
    environment: Environment
    workloads: list[Workload]
    configurations: list[Configuration]
    sources: list[Source] = []
    training: list[Training] = []
    memory_limit: int | None = None  # in bytes, for the recommendation


class OracleNote(Frozen):
    """What the oracle saw of the model on the verified window."""

    kind: Literal["oracle"] = "oracle"
    workload: str
    device: Device
    batch: int
    window: int
    loss: float
    repeatable: bool
    adds_over_rows: bool


class Piece(Frozen):
    """A micro-batch's shape."""

    width: int
    tokens: int
    targets_by_row: list[int | float]  # the count of the loss's first term
    further_terms: list[list[int | float]] = []
    is_packed: bool = False

    @property
    def positions(self) -> int:
        return self.width * (1 if self.is_packed else len(self.targets_by_row))

    @property
    def counts_by_row(self) -> list[tuple[float, ...]]:
        return list(zip(self.targets_by_row, *self.further_terms, strict=True))


class LogicCheck(Frozen):
    kind: Literal["logic"] = "logic"
    configuration: int
    error: float
    worst_error: float = 0  # of one parameter, against its own gradient


class RoundingCheck(Frozen):
    """The verified window in the configuration's own precision. Errors are the worst rank's."""

    kind: Literal["rounding"] = "rounding"
    configuration: int
    error: float | None
    baseline_error: float | None
    tolerance_used: float | None
    has_second_baseline: bool = False  # plain PyTorch on the same micro-batches
    collectives: int
    collective_bytes: int
    pieces_by_rank: list[list[Piece]]


class Timing(Frozen):
    kind: Literal["timing"] = "timing"
    configuration: int
    repeat: int
    window: int
    tokens: int
    threads: int
    seconds_by_rank: list[float]
    yardstick_seconds: float | None = None  # of fixed work, right after the step


class Memory(Frozen):
    kind: Literal["memory"] = "memory"
    configuration: int
    window: int
    allocated_by_rank: list[int]
    reserved_by_rank: list[int] | None


class SkewPoint(Frozen):
    """A strategy's float64 error on two micro-batches with these numbers of targets."""

    kind: Literal["skew"] = "skew"
    workload: str
    device: Device
    strategy: str
    targets: tuple[int, int]
    error: float


class TrainedReference(Frozen):
    """The full batch after training with one data seed. Distances are L2 norms of all weights."""

    kind: Literal["trained_reference"] = "trained_reference"
    workload: str
    device: Device
    precision: Precision
    batch: int
    seed: int
    first_loss: float
    held_out_loss: float
    moved: float  # from the first weights
    distance_to_seed_0: float | None


class Trained(Frozen):
    kind: Literal["trained"] = "trained"
    configuration: int
    seed: int
    held_out_loss: float
    distance: float | None  # from the reference with the same seed


class Link(Frozen):
    """A bare all-reduce over the ranks of several nodes."""

    kind: Literal["link"] = "link"
    ranks: int
    bytes: int
    seconds: float


class Ceiling(Frozen):
    """For peers: the FLOPs that the timed rows need, and the machine's best rate."""

    kind: Literal["ceiling"] = "ceiling"
    useful_flops: float
    matmul_flops_per_s: float


class MatrixRate(Frozen):
    """The FLOPs that a step's rows need on average, and one device's best rate."""

    kind: Literal["matrix_rate"] = "matrix_rate"
    workload: str
    device: Device
    precision: Precision
    batch: int
    useful_flops: float
    matmul_flops_per_s: float


class EpochCheck(Frozen):
    """For peers: one window's gradient in fp32, and an epoch's peak of tensors."""

    kind: Literal["epoch_check"] = "epoch_check"
    configuration: int
    error: float
    baseline_error: float
    tolerance_used: float
    is_reweighted: bool | None = None  # whether other weights for the rows explain the error
    allocated: int


class EpochTiming(Frozen):
    """For peers. `positions` and `passes` are what reached the model, padding included."""

    kind: Literal["epoch_timing"] = "epoch_timing"
    configuration: int
    repeat: int
    seconds: float
    threads: int
    tokens: int
    positions: int
    passes: int
    same_work: bool  # every token once, in the due number of steps
    resident_growth: int | None


class Failure(Frozen):
    kind: Literal["failure"] = "failure"
    configuration: int
    stage: Stage
    status: FailureStatus
    message: str

    @property
    def rules_out_a_verdict(self) -> bool:
        """On any machine. Another may have the memory or the time that this one lacks."""
        return self.status == "crash" and self.stage in ("oracle", "logic")


class Notice(Frozen):
    kind: Literal["notice"] = "notice"
    workload: str
    message: str


class Resumed(Frozen):
    """Failures before this line were tried again, and a measurement after it replaces its like."""

    kind: Literal["resumed"] = "resumed"


class Footer(Frozen):
    kind: Literal["end"] = "end"
    seconds: float


Record = Annotated[
    OracleNote
    | LogicCheck
    | RoundingCheck
    | Timing
    | Memory
    | SkewPoint
    | TrainedReference
    | Trained
    | Link
    | Ceiling
    | MatrixRate
    | EpochCheck
    | EpochTiming
    | Failure
    | Notice
    | Source
    | Resumed
    | Footer,
    Field(discriminator="kind"),
]
