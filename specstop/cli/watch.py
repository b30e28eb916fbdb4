import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

import specstop
from specstop.cli import shared
from specstop.errors import WatchTimeoutError

if TYPE_CHECKING:
    from specstop.analysis.results import ScanResult

TIMED_OUT = 1


@click.command(
    short_help="Follow a running job, and exit with 0 when it should stop.",
    epilog=shared.example("watch checkpoints/ --log spectra.jsonl && scancel $JOB"),
)
@click.argument("run")
@shared.matrix_option()
@shared.option("--interval", "SECONDS", "Between two looks at RUN. [default: 10]", type=float)
@shared.option("--timeout", "SECONDS", "Give up after this long, with status 1.", type=float)
@shared.patience_option
@shared.rule_options
@shared.format_options
@shared.work_options
def watch(run: str, **options: Any) -> None:
    """Follow RUN while a job writes it. Exit with 0 on stop, and only then.

    With --json, each checkpoint is one line of JSON.
    """
    output = shared.Output(options)
    try:
        with _view(output) as (show, notify):
            specstop.watch(run, on_checkpoint=show, on_notice=notify, **shared.given(options))
    except WatchTimeoutError as error:
        shared.tell("timeout", error.message)
        click.get_current_context().exit(TIMED_OUT)


@contextmanager
def _view(
    output: shared.Output,
) -> Iterator[tuple[Callable[["ScanResult"], None], Callable[[str], None]]]:
    from specstop.render import documents, spreadsheet, terminal, text, wording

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
            click.echo(documents.dumps(documents.watch_event(result), indent=None))
        elif output.csv:
            *_, row = spreadsheet.checkpoints([result])
            click.echo(
                spreadsheet.dumps([row | {"status": result.verdict.status}], first), nl=False
            )
        else:
            lines = text.wrap(wording.describe_matrix(result.matrix)) if first else []
            ending = terminal.verdict(result) if result.verdict.should_stop else []
            click.echo("\n".join([*lines, terminal.watch_line(result), *ending]))
        first = False

    yield show, lambda notice: shared.tell("note", notice)
