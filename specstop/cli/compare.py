from typing import Any

import click

import specstop
from specstop import keywords
from specstop.cli import flags, printing


@flags.command("Show several runs side by side.", "compare runs/* --plot runs.png")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@flags.matrix()
@flags.formats
@flags.plot
@flags.shared(keywords.ScanOptions)
def compare(runs: tuple[str, ...], **options: Any) -> None:
    """Print the phases, stop, peak and regret of each RUN or spectrum log in one table."""
    from specstop.views import documents, spreadsheet, terminal

    output = printing.Output(options)
    with printing.progress_bar("Reading checkpoints") as progress:
        result = specstop.compare(runs, progress=progress, **printing.given(options))
    printing.warn(
        f"{run.run}: {notice}" for run in result.runs for notice in printing.notices([run])
    )
    printing.warn(result.warnings)
    output.show(
        lambda: terminal.compare(result),
        lambda: documents.compare(result),
        lambda: spreadsheet.compare(result),
    )
    output.draw(result)
