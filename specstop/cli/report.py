from typing import Any

import click

import specstop
from specstop.cli import shared
from specstop.render.text import wrap


@click.command(
    short_help="Write one HTML page about one run or several.",
    epilog=shared.example("report checkpoints/ -o report.html --survey"),
)
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option(
    "-o",
    "--output",
    "page",
    metavar="FILE",
    default="report.html",
    show_default=True,
    help="The page to write.",
)
@click.option("--survey", is_flag=True, help="Add the survey of every Q, K and V.")
@shared.matrix_option()
@shared.rule_options
@shared.format_options
@shared.metrics_options
@shared.work_options
def report(runs: tuple[str, ...], page: str, **options: Any) -> None:
    """Write the verdict, figures and tables of each RUN as one self-contained page."""
    from specstop.render import documents, spreadsheet

    output = shared.Output(options)
    with shared.progress_bar("Reading checkpoints") as progress:
        result = specstop.report(runs or (".",), page, progress=progress, **shared.given(options))
    shared.warn([*shared.notices(result.runs), *result.warnings])
    first, *others = result.runs
    output.show(
        lambda: wrap(f"Wrote {page}", split_words=False),
        lambda: (
            (documents.compare(result) if others else documents.analysis(first)) | {"output": page}
        ),
        lambda: spreadsheet.compare(result) if others else spreadsheet.checkpoints([first]),
    )
