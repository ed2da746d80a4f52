"""`python -m studies NAME`, with bench/ on PYTHONPATH. nox has a session for each."""

import typer

from accum_bench.errors import refusing
from studies import audit_cost, bf16_sums, false_alarms, make_exact_cost, one_run, overheads
from studies.calibration.command import calibrate

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command("calibrate")(calibrate)
app.command("audit_cost")(audit_cost.main)
app.command("bf16_sums")(bf16_sums.main)
app.command("false_alarms")(false_alarms.main)
app.command("make_exact_cost")(make_exact_cost.main)
app.command("one_run")(one_run.main)
app.command("overheads")(overheads.main)

if __name__ == "__main__":
    with refusing("studies"):
        app()
