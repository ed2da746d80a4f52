"""accum-bench report."""

from pathlib import Path

from accum_bench import report, store
from accum_bench.peers import page


def redraw(folder: Path) -> report.Report:
    is_of_peers = store.load(folder).header.kind == "peers"
    return (page if is_of_peers else report).write_report(folder)
