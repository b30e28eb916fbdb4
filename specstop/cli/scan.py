from typing import Any

import click

import specstop
from specstop import keywords
from specstop.cli import flags, printing


@flags.command(
    "Find the phases of a run, and where to stop.",
    "scan checkpoints/",
    "scan checkpoints/ --rule peak --plot scan.png",
)
@click.argument("run", default=".")
@flags.matrix(patterns=True)
@click.option("--all", "every_row", is_flag=True, help="Print a row for every checkpoint.")
@click.option("--check", is_flag=True, help="Exit with 1 unless the verdict is stop.")
@flags.formats
@flags.plot
@flags.shared(keywords.ScanOptions)
def scan(run: str, every_row: bool, check: bool, **options: Any) -> None:
    """Print the training phases of RUN and the checkpoint at which to stop.

    RUN is a folder of checkpoints, an fsspec URL or a spectrum log.
    """
    from specstop.views import documents, spreadsheet, terminal

    output = printing.Output(options)
    with printing.progress_bar("Reading checkpoints") as progress:
        found = specstop.scan(run, progress=progress, **printing.given(options))
    several = isinstance(found, list)
    results = found if several else [found]
    printing.warn(printing.notices(results))
    output.show(
        lambda: terminal.scans(results) if several else terminal.scan(found, every_row),
        lambda: documents.analyses(found),
        lambda: spreadsheet.checkpoints(results),
    )
    output.draw(found)
    if check and not all(result.verdict.should_stop for result in results):
        click.get_current_context().exit(1)
