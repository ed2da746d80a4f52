"""The command line. Heavy imports wait until a command runs, so that --help is quick."""

import io
import signal
import sys

import typer

from accum_bench.cli import audit, compare, data, peers, plan, report, run, survey, verify
from accum_bench.errors import refusing

app = typer.Typer(
    help="Does gradient accumulation equal the full batch, and what does it cost?",
    epilog="Example: accum-bench run --out results/first",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


app.command(epilog=run.EXAMPLE)(run.run)
app.command(epilog=peers.EXAMPLE)(peers.peers)
app.command(epilog=survey.EXAMPLE)(survey.survey)
app.command(epilog=data.EXAMPLE)(data.data)
app.command(epilog=verify.EXAMPLE)(verify.verify)
app.command(epilog=audit.EXAMPLE)(audit.audit)
app.command(epilog=plan.EXAMPLE)(plan.plan)
app.command(epilog=report.EXAMPLE)(report.report)
app.command(epilog=compare.EXAMPLE)(compare.compare)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII locale has no × or ÷
    with refusing("accum-bench"):
        if "--resume" in sys.argv and sys.argv[1] in ("run", "peers", "survey"):
            from accum_bench.output.folder import with_stored_options

            sys.argv[1:] = with_stored_options(sys.argv[1:])
        app(prog_name="accum-bench")
