"""accum-bench report."""

from pathlib import Path

from accum_bench import report
from accum_bench.peers import page as peers
from accum_bench.results import store
from accum_bench.survey import page as survey


def redraw(folder: Path) -> report.Report:
    writer = {"peers": peers, "survey": survey}.get(store.first_line(folder)["kind"], report)
    return writer.write_report(folder)
