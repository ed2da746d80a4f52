"""The HTML page and its Markdown twin, from the same content."""

import base64
import re
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from accum_bench.catalogue import entry_of
from accum_bench.report import phrases
from accum_bench.results.schema import Failure, Footer, Link, Notice, Resumed
from accum_bench.results.store import Results
from accum_bench.run.report.findings import Answer
from accum_bench.run.report.plots import Plot
from accum_bench.run.report.table import build_table


def write_pages(
    folder: Path, results: Results, summary: pd.DataFrame, answers: list[Answer], plots: list[Plot]
) -> None:
    header = results.header
    winners = {answer.winner for answer in answers if answer.winner is not None}
    columns, lines = build_table(summary, winners)
    content = {
        "answers": answers,
        "notices": _about_the_cpu(results, summary) + notices_of(results),
        "columns": columns,
        "lines": lines,
        "legend": _legend(results),
        "plots": plots,
        "strategies": {
            name: f"{entry_of(name).does}. Exact when {entry_of(name).exact_when}"
            for name in summary.strategy.unique()
        },
        "facts": facts_of(results),
        "command": header.command,
    }
    render(folder, content)


def render(folder: Path, content: dict[str, Any], prefix: str = "") -> None:
    def embedded(path: str) -> str:  # so that the page can be sent on as one file
        return "data:image/png;base64," + base64.b64encode((folder / path).read_bytes()).decode()

    options: dict[str, Any] = {
        "loader": PackageLoader("accum_bench.report"),
        "undefined": StrictUndefined,
        "trim_blocks": True,
        "lstrip_blocks": True,
        "keep_trailing_newline": True,
    }
    html = Environment(autoescape=True, **options).get_template(f"{prefix}index.html")
    markdown = Environment(finalize=_as_markdown_text, **options).get_template(f"{prefix}README.md")
    page = html.render(content, embedded=embedded)
    (folder / "index.html").write_text(page, encoding="utf-8")
    (folder / "README.md").write_text(
        markdown.render(content, block=_block, verbatim=_Verbatim), encoding="utf-8"
    )


class _Verbatim(str):
    """Markdown that is finished and must not be escaped."""


def _as_markdown_text(value: object) -> str:
    if isinstance(value, _Verbatim):
        return value
    # An underscore inside a word means nothing to Markdown, and strategy names are full of them.
    special = r"[\\`*\[\]<>|~$&#@!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=](?=.)"
    return re.sub(special, r"\\\g<0>", " ".join(str(value).split()))


def _block(code: str, language: str) -> _Verbatim:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return _Verbatim(f"{fence}{language}\n{code}\n{fence}")


def _about_the_cpu(results: Results, summary: pd.DataFrame) -> list[str]:
    return [
        "Times and memory marked CPU were measured on a CPU, with gloo between ranks"
        + " that share its cores" * (results.header.nodes == 1)
        + ". They do not predict a GPU's."
    ] * bool((summary.device == "cpu").any())


def notices_of(results: Results) -> list[str]:
    notices = []
    if not results.of(Footer):
        notices.append("This run was stopped before its end.")
    for workload in results.header.workloads:
        own = (each for each in results.header.configurations if each.workload == workload.name)
        needed = results.header.steps * max((each.batch for each in own), default=0)
        if workload.rows_used < needed:
            notices.append(
                f"{workload.data} gave {phrases.plural(workload.rows_used, 'usable row')} and the "
                f"run needs {needed:,}, so rows repeat."
            )
    notices += [f"{each.workload}: {each.message}" for each in results.of(Notice)]
    extras = {"skew": "skew study", "link": "link's speed"}
    lost = (each for each in results.of(Failure) if each.stage in extras)
    return notices + [f"The {extras[each.stage]} is missing: {each.message}" for each in lost]


def _legend(results: Results) -> str:
    header = results.header
    return (
        "Gradient error is the relative L2 distance from the full batch in float64. A pass is "
        "exact in float64 and within the tolerance in its own precision; nothing else can win. "
        "A step is accumulation plus AdamW on the slowest rank, with dropout off, and only real "
        f"tokens count. Times are means of {phrases.plural(header.steps, 'step')} in "
        f"{header.repeats} fresh launch{'es' if header.repeats > 1 else ''}; brackets hold 95% "
        "intervals over launches. Peak memory is the tensors of the fullest rank, weights and "
        "optimizer included. k, padding and communication are those of the verified window."
    )


def facts_of(results: Results) -> list[tuple[str, str]]:
    header = results.header
    versions = ", ".join(f"{name} {each}" for name, each in header.environment.versions.items())
    took = "".join(f", took {footer.seconds:,.0f} s" for footer in results.of(Footer))
    took = ", stopped and resumed" if results.of(Resumed) else took
    facts = [
        ("Hardware", phrases.describe_hardware(header.environment)),
        ("Versions", versions),
        ("Run", f"suite {header.suite}, started {header.started}{took}"),
    ]
    for link in results.of(Link)[:1]:
        # In a ring, each rank sends and receives this share of the tensor.
        bits = 8 * link.bytes * 2 * (link.ranks - 1) / link.ranks
        rate = f"{bits / link.seconds / 1e6:,.0f} Mbit/s"
        facts.append(("Nodes", f"{header.nodes}, the first as above; an all-reduce ran at {rate}"))
    for workload in header.workloads:
        if len(header.workloads) > 1:
            facts.append(("Workload", workload.name))
        facts += [
            ("Model", phrases.describe_model(workload)),
            ("Tokenizer", workload.tokenizer),
            ("Data", phrases.describe_data(workload)),
            ("Data SHA-256", workload.data_sha256),
        ]
    return [(name, text) for name, text in facts if text]
