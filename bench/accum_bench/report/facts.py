"""What a page says about how its results were taken."""

from accum_bench.report import phrases
from accum_bench.results.schema import Failure, Footer, Link, Notice, Resumed
from accum_bench.results.store import Results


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
    extras = {"skew": "skew study", "link": "link's speed", "reference": "full batch's training"}
    lost = (each for each in results.of(Failure) if each.stage in extras)
    return notices + [f"The {extras[each.stage]} is missing: {each.message}" for each in lost]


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
