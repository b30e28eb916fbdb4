import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

import specstop
from specstop import keywords
from specstop.cli import flags, printing
from specstop.errors import RunFinishedError, WatchTimeoutError

if TYPE_CHECKING:
    from specstop.commands.results import ScanResult

NO_STOP = 1


@flags.command(
    "Follow a running job, and exit with 0 when it should stop.",
    "watch checkpoints/ --log spectra.jsonl && scancel $JOB",
)
@click.argument("run")
@flags.matrix()
@flags.option("--interval", "SECONDS", "How often RUN is checked. [default: 10]", type=float)
@flags.option("--timeout", "SECONDS", "Give up after this long, with status 1.", type=float)
@flags.formats
@flags.shared(keywords.ScanOptions)
def watch(run: str, **options: Any) -> None:
    """Follow RUN while a job writes it. Exit with 0 on stop, and only then.

    With --json, each checkpoint is one line of JSON.
    """
    output = printing.Output(options)
    try:
        with _view(output) as (show, notify):
            specstop.watch(run, on_checkpoint=show, on_notice=notify, **printing.given(options))
    except (WatchTimeoutError, RunFinishedError) as error:
        printing.tell(
            "timeout" if isinstance(error, WatchTimeoutError) else "finished", error.message
        )
        click.get_current_context().exit(NO_STOP)


@contextmanager
def _view(
    output: printing.Output,
) -> Iterator[tuple[Callable[["ScanResult"], None], Callable[[str], None]]]:
    from specstop.views import documents, spreadsheet, terminal, text, wording

    if sys.stdout.isatty() and not (output.json or output.csv):
        from rich.live import Live
        from rich.text import Text

        with Live(auto_refresh=False) as live:
            yield (
                lambda result: live.update(
                    Text.from_ansi("\n".join(terminal.scan(result))), refresh=True
                ),
                lambda notice: print(
                    text.labelled("note", notice), file=sys.stderr
                ),  # above the view
            )
        return

    first = True

    def show(result: "ScanResult") -> None:
        nonlocal first
        if output.json:
            printing.emit(documents.dumps(documents.watch_event(result), indent=None) + "\n")
        elif output.csv:
            printing.emit(spreadsheet.dumps([spreadsheet.watched(result)], first))
        else:
            lines = (
                text.wrap(wording.describe_matrix(result.matrix)) if first and len(result) else []
            )
            ending = terminal.verdict(result) if result.verdict.should_stop else []
            printing.emit("\n".join([*lines, terminal.watch_line(result), *ending, ""]))
        first = False

    yield show, lambda notice: printing.tell("note", notice)
