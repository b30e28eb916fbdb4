from typing import Any

import click

import specstop
from specstop.cli import shared


@click.command(
    short_help="Show several runs side by side.",
    epilog=shared.example("compare runs/* --plot runs.png"),
)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@shared.matrix_option()
@shared.rule_options
@shared.format_options
@shared.plot_option
@shared.metrics_options
@shared.work_options
def compare(runs: tuple[str, ...], **options: Any) -> None:
    """Print the phases, stop, peak and regret of each RUN or spectrum log in one table."""
    from specstop.render import documents, spreadsheet, terminal

    output = shared.Output(options)
    with shared.progress_bar("Reading checkpoints") as progress:
        result = specstop.compare(runs, progress=progress, **shared.given(options))
    shared.warn(f"{run.run}: {notice}" for run in result.runs for notice in shared.notices([run]))
    shared.warn(result.warnings)
    output.show(
        lambda: terminal.compare(result),
        lambda: documents.compare(result),
        lambda: spreadsheet.compare(result),
    )
    output.draw(result)
