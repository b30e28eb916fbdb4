from typing import Any

import click

import specstop
from specstop import keywords
from specstop.cli import flags, printing


@flags.command(
    "Write the mean of a run's checkpoints: a better model than any one.",
    "average out/ -o out-mean",
    "average out/ --start 400 --end 900 -o mean.safetensors",
)
@click.argument("run", default=".")
@click.option(
    "-o",
    "--output",
    "target",
    metavar="OUT",
    help="A new folder; or one file, if it ends in .safetensors or as the checkpoints do.",
)
@flags.option("--start", "POS", "The first epoch or step to include.", type=int)
@flags.option("--end", "POS", "The last epoch or step to include.", type=int)
@flags.option("--dry-run", "", "Only say which checkpoints, and why.")
@flags.formats
@flags.shared(keywords.AverageOptions)
def average(run: str, target: str | None, **options: Any) -> None:
    """Average a span of the checkpoints of RUN, chosen with no validation data."""
    from specstop.views import documents, spreadsheet, terminal

    output = printing.Output(options)
    with printing.progress_bar("Averaging") as progress:
        result = specstop.average(run, target, progress=progress, **printing.given(options))
    printing.warn(result.warnings)
    output.show(
        lambda: terminal.average(result),
        lambda: documents.average(result),
        lambda: spreadsheet.average(result),
    )
