"""Made-up results with known figures, for testing the report without a launch."""

from accum_bench.results import store
from accum_bench.results.schema import (
    Configuration,
    Environment,
    Footer,
    Header,
    LogicCheck,
    Memory,
    OracleNote,
    Piece,
    RoundingCheck,
    SkewPoint,
    Timing,
    Workload,
)

TOKENS = 1000


def entry(
    strategy, seconds=(1.0, 1.0, 1.0), *, error=1e-16, used=0.2, ranks=1, failure=None, mib=1
):
    """`seconds` holds the slowest rank's step time in each launch."""
    return locals()


def write_results(folder, entries, name="toy on text", adds_over_rows=True, **header):
    shared = {"workload": name, "device": "cpu"}
    configurations = [
        Configuration(
            **shared,
            precision="fp32",
            batch=4,
            ranks=each["ranks"],
            parallel="none" if each["ranks"] == 1 else "ddp",
            strategy=each["strategy"],
            micro_batch=1,
            timed=True,
        )
        for each in entries
    ]
    store.create(folder, _header(name, configurations).model_copy(update=header))
    records = [
        OracleNote(
            **shared, batch=4, window=0, loss=1, repeatable=True, adds_over_rows=adds_over_rows
        ),
        SkewPoint(**shared, strategy="naive", targets=(8, 4), error=0.3),
    ]
    for index, each in enumerate(entries):
        records += _records(index, each)
    for record in [*records, Footer(seconds=1)]:
        store.append(folder, record)
    return folder


def _records(index, each):
    pieces = [Piece(width=5, tokens=5, targets_by_row=[count]) for count in (1, 4)]
    yield LogicCheck(configuration=index, error=each["error"])
    yield RoundingCheck(
        configuration=index,
        error=max(each["error"], 1e-7),
        baseline_error=1e-7,
        tolerance_used=each["used"],
        collectives=3,
        collective_bytes=2**20,
        pieces_by_rank=[pieces] * each["ranks"],
    )
    for repeat, seconds in enumerate(each["seconds"]):
        by_rank = [seconds / 2, seconds][-each["ranks"] :]
        yield Timing(
            configuration=index,
            repeat=repeat,
            window=0,
            tokens=TOKENS,
            threads=1,
            seconds_by_rank=by_rank,
        )
    allocated = [each["mib"] * 2**20, each["mib"] * 2**21][: each["ranks"]]
    yield Memory(configuration=index, window=0, allocated_by_rank=allocated, reserved_by_rank=None)
    if each["failure"]:
        yield each["failure"].model_copy(update={"configuration": index})


def _header(name, configurations):
    workload = Workload(
        name=name,
        model=name,
        pretrained=False,
        parameters=1000,
        head_parameters=100,
        vocabulary=10,
        tokenizer=name,
        data=name,
        data_sha256="0" * 64,
        max_length=16,
        rows_read=4,
        rows_used=4,
        rows_truncated=0,
        rows_skipped=0,
        lengths=[5] * 4,
        targets=[1, 4, 1, 4],
    )
    return Header(
        started="2026-01-01T00:00:00+00:00",
        command=f"accum-bench run --data {name}",
        suite="default",
        steps=1,
        repeats=3,
        environment=Environment(
            cpu="a CPU", cores=2, memory_gib=8, gpus=[], system="Linux", versions={"torch": "2"}
        ),
        workloads=[workload],
        configurations=configurations,
    )
