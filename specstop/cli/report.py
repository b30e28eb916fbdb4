from typing import Any

import click

import specstop
from specstop import keywords
from specstop.cli import flags, printing
from specstop.views.text import wrap


@flags.command(
    "Write one HTML page about one run or several.", "report checkpoints/ -o report.html --survey"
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
@click.option("--diff", is_flag=True, help="Show what the training changed, in a large model too.")
@flags.matrix()
@flags.formats
@flags.shared(keywords.ScanOptions)
def report(runs: tuple[str, ...], page: str, **options: Any) -> None:
    """Write the verdict, figures and tables of each RUN as one self-contained page."""
    from specstop.views import documents, spreadsheet

    output = printing.Output(options)
    with printing.progress_bar("Reading checkpoints") as progress:
        result = specstop.report(runs or (".",), page, progress=progress, **printing.given(options))
    printing.warn([*printing.notices(result.runs), *result.warnings])
    first, *others = result.runs
    output.show(
        lambda: wrap(f"Wrote {page}", split_words=False),
        lambda: (
            (documents.compare(result) if others else documents.analysis(first)) | {"output": page}
        ),
        lambda: spreadsheet.compare(result) if others else spreadsheet.checkpoints([first]),
    )
