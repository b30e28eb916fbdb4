from typing import Any

import click

import specstop
from specstop.cli import shared


@click.command(
    short_help="Find the phases of a run, and where to stop.",
    epilog=shared.example("scan checkpoints/", "scan checkpoints/ --rule peak --plot scan.png"),
)
@click.argument("run", default=".")
@shared.matrix_option(patterns=True)
@shared.rule_options
@click.option("--all", "every_row", is_flag=True, help="Print a row for every checkpoint.")
@click.option("--check", is_flag=True, help="Exit with 1 unless the verdict is stop.")
@shared.format_options
@shared.plot_option
@shared.metrics_options
@shared.work_options
def scan(run: str, every_row: bool, check: bool, **options: Any) -> None:
    """Print the training phases of RUN and the checkpoint at which to stop.

    RUN is a folder of checkpoints, an fsspec URL or a spectrum log.
    """
    from specstop.render import documents, spreadsheet, terminal

    output = shared.Output(options)
    with shared.progress_bar("Reading checkpoints") as progress:
        found = specstop.scan(run, progress=progress, **shared.given(options))
    several = isinstance(found, list)
    results = found if several else [found]
    shared.warn(shared.notices(results))
    output.show(
        lambda: terminal.scans(results) if several else terminal.scan(found, every_row),
        lambda: documents.analyses(found),
        lambda: spreadsheet.checkpoints(results),
    )
    output.draw(found)
    if check and not all(result.verdict.should_stop for result in results):
        click.get_current_context().exit(1)
