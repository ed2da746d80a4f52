"""A suite file, the options that override it, and the configurations that follow."""

import math
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from accum_bench.catalogue import CATALOGUE, FULL_BATCH, TASKS, entry_of, is_users_own
from accum_bench.data.shapes import Columns
from accum_bench.errors import InputError, unknown
from accum_bench.results.schema import (
    SHARDED,
    Configuration,
    Device,
    Optimizer,
    Parallel,
    Precision,
)

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_NARROWING = ("strategy", "micro_batch", "ranks")

Item = TypeVar("Item")
OneOrMore = Annotated[
    list[Item],
    Field(min_length=1),
    BeforeValidator(lambda given: given if isinstance(given, list) else [given]),
    AfterValidator(lambda values: list(dict.fromkeys(values))),
]


def _one_of(what: str, built_in: Collection[str]) -> AfterValidator:
    def known(name: str) -> str:
        if name in built_in or is_users_own(name):
            return name
        if name.endswith(".py"):
            raise ValueError(f"Name the function too: {name}:function.")
        raise ValueError(f"{unknown(what, name, built_in)} Or name your own as file.py:function.")

    return AfterValidator(known)


_Wrapper = Annotated[
    Literal["ddp", "fsdp2", "hsdp"],
    BeforeValidator(lambda name: "fsdp2" if name == "fsdp" else name),
]


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown("key", key, cls.model_fields))
        return given


class BuiltinModel(_Strict):
    vocabulary: PositiveInt
    width: PositiveInt
    mlp_width: PositiveInt
    layers: PositiveInt
    heads: PositiveInt

    @model_validator(mode="after")
    def _heads_fit(self) -> "BuiltinModel":
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice the number of heads.")
        return self


class Sweep(_Strict):
    strategy: OneOrMore[Annotated[str, _one_of("strategy", CATALOGUE)]]
    micro_batch: OneOrMore[PositiveInt]
    batch: OneOrMore[PositiveInt]
    ranks: OneOrMore[PositiveInt]
    precision: OneOrMore[Precision]
    parallel: OneOrMore[_Wrapper] = ["ddp"]
    sync: OneOrMore[Literal["last", "each"]] | None = None


class SizedModel(BuiltinModel):
    least_gpu_gib: float


class RealSize(_Strict):
    """A second workload, with long rows."""

    models: OneOrMore[SizedModel]
    sweep: Sweep
    max_length: OneOrMore[Annotated[int, Field(ge=2)]]
    joined_length: PositiveInt


class Train(_Strict):
    steps: PositiveInt
    optimizer: Optimizer = "adamw"
    learning_rate: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    clip: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    seeds: PositiveInt = 3
    held_out: PositiveInt = 128
    # These narrow it to a part of the sweep.
    strategy: OneOrMore[str] | None = None
    micro_batch: OneOrMore[PositiveInt] | None = None
    ranks: OneOrMore[PositiveInt] | None = None


class Suite(_Strict):
    builtin_model: BuiltinModel
    sweep: Sweep
    also_verify: list[Sweep] = []
    real_size: RealSize | None = None
    train: Train | None = None
    workload: OneOrMore[Annotated[str, _one_of("workload", TASKS)]] | None = None
    model: OneOrMore[str] | None = None
    tokenizer: OneOrMore[str] | None = None
    data: OneOrMore[str] | None = None
    prompt_column: OneOrMore[str] | None = None
    completion_column: str | None = None
    text_column: str | None = None
    messages_column: str | None = None
    label_column: str | None = None
    max_length: OneOrMore[Annotated[int, Field(ge=2)]]
    joined_length: PositiveInt | None = None  # the median, if the built-in rows are to be joined
    steps: PositiveInt
    repeats: PositiveInt
    timeout: PositiveFloat = 900

    @model_validator(mode="after")
    def _training_is_in_the_sweep(self) -> "Suite":
        for key in _NARROWING:
            for value in getattr(self.train, key, None) or ():
                if value not in getattr(self.sweep, key):
                    raise ValueError(f"[train] names the {key} {value}, which the sweep lacks.")
        return self

    @property
    def columns(self) -> Columns:
        prompts = tuple(self.prompt_column or ())
        named = self.completion_column, self.text_column, self.messages_column, self.label_column
        return Columns(prompts, *named)

    @property
    def sweeps(self) -> list[Sweep]:
        return [self.sweep, *self.also_verify]


# These change how long a run takes, but not which configurations it holds.
_TRAINING = {"train", "optimizer", "learning_rate", "clip", "seeds", "held_out"}
_EFFORT = {"steps", "repeats", "timeout", *_TRAINING}


def load_suite(name: str, overrides: Mapping[str, Any]) -> Suite:
    """`name` is a built-in suite or a TOML file. What a file leaves out comes from `default`."""
    settings = _read("default")
    changes_configurations = bool(overrides.keys() - _EFFORT)
    if name != "default" or changes_configurations or "train" in overrides:
        del settings["train"]
    if name != "default":
        del settings["also_verify"]
        for key, value in _read(name).items():
            is_table = isinstance(value, dict) and isinstance(settings.get(key), dict)
            settings[key] = settings[key] | value if is_table else value
    suite = _validated(settings, f"{name}: ").model_dump()
    for key in overrides.keys() - _TRAINING:
        (suite["sweep"] if key in Sweep.model_fields else suite)[key] = overrides[key]
    if changes_configurations:
        suite |= {"also_verify": [], "real_size": None}
    for key in overrides.keys() & _NARROWING if suite["train"] else ():
        suite["train"][key] = None
    return _validated(suite | {"train": _training(suite["train"], overrides)}, None)


def _training(table: dict[str, Any] | None, overrides: Mapping[str, Any]) -> dict[str, Any] | None:
    """--train takes the whole sweep, and --train 0 none of it."""
    given = {key: value for key, value in overrides.items() if key in _TRAINING}
    if (steps := given.pop("train", None)) is not None:
        if steps < 0:
            raise InputError(f"--train takes a number of steps, or 0 for none, not {steps}.")
        whole = {"steps": steps} | dict.fromkeys(_NARROWING)
        table = (table or {}) | whole if steps else None
    if table is None and given:
        raise InputError(f"--{next(iter(given)).replace('_', '-')} needs --train STEPS.")
    return table and table | given


def configurations(suite: Suite, workload: str, device: Device) -> list[Configuration]:
    found = (
        configuration
        for sweep in suite.sweeps
        for configuration in _expand(sweep, workload, device, timed=sweep is suite.sweep)
    )
    unique: dict[Configuration, Configuration] = {}
    for each in found:
        unique.setdefault(each.model_copy(update={"timed": True}), each)
    return list(unique.values())


def _expand(sweep: Sweep, workload: str, device: Device, timed: bool) -> Iterator[Configuration]:
    axes = (sweep.precision, sweep.batch, sweep.ranks, sweep.parallel)
    for precision, batch, ranks, wrapper in product(*axes):
        if batch < ranks:
            raise InputError(f"A batch of {batch} leaves some of {ranks} ranks without a row.")
        parallel: Parallel = "none" if ranks == 1 else wrapper
        for strategy in sweep.strategy:
            sizes = [math.ceil(batch / ranks)] if strategy == FULL_BATCH else sweep.micro_batch
            for sync_each, micro_batch in product(_syncs(sweep, strategy, parallel), sizes):
                yield Configuration(
                    workload=workload,
                    device=device,
                    precision=precision,
                    batch=batch,
                    ranks=ranks,
                    parallel=parallel,
                    strategy=strategy,
                    sync_each=sync_each,
                    micro_batch=micro_batch,
                    timed=timed,
                )


def _syncs(sweep: Sweep, strategy: str, parallel: Parallel) -> list[bool]:
    """Left out, both are tried where syncing each time can save memory."""
    if parallel == "none" or not entry_of(strategy).takes_sync_each:
        return [False]
    if sweep.sync is None:
        return [False, True] if parallel in SHARDED else [False]
    return [each == "each" for each in sweep.sync]


def _read(name: str) -> dict[str, Any]:
    folder = Path(__file__).parent
    builtin = {each.stem: each for each in folder.glob("*.toml")}
    source = builtin.get(name) or Path(name)
    if not source.is_file():
        raise InputError(f"{unknown('suite', name, sorted(builtin))} Or name a TOML file.")
    try:
        return tomllib.loads(source.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{name} is not valid TOML: {error}") from error


def _validated(settings: dict[str, Any], source: str | None) -> Suite:
    """Errors name the file's key or, without a `source`, the option."""
    try:
        return Suite.model_validate(settings)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        keys = [key for key in error["loc"] if isinstance(key, str)]
        if source is None:
            place = f"--{keys[-1].replace('_', '-')}: " if keys else ""
        else:
            place = source + (f"{'.'.join(keys)}: " if keys else "")
        if error["type"] == "value_error":
            raise InputError(place + error["msg"].removeprefix("Value error, ")) from invalid
        if error["type"] == "literal_error" and isinstance(error["input"], str):
            choices = re.findall(r"'(\w+)'", error["ctx"]["expected"])
            raise InputError(place + unknown(keys[-1], error["input"], choices)) from invalid
        given = "" if error["type"] == "missing" else f", not {error['input']!r}"
        raise InputError(f"{place}{error['msg']}{given}.") from invalid
