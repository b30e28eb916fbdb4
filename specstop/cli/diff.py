from typing import Any

import click

import specstop
from specstop import keywords
from specstop.cli import flags, printing


@flags.command(
    "Show what a training changed, matrix by matrix.",
    "diff out/checkpoint-60",
    "diff google-bert/bert-base-uncased tuned/ --plot diff.png",
)
@click.argument("first", metavar="BASE|ADAPTER")
@click.argument("tuned", required=False)
@flags.option("--base", "MODEL", "An adapter's base: a path, or a Hub id in the local cache.")
@flags.formats
@flags.plot
@flags.shared(keywords.DiffOptions)
def diff(first: str, tuned: str | None, base: str | None, **options: Any) -> None:
    """Compare each matrix of TUNED with BASE, or of an ADAPTER with its own base.

    Each is a file, a folder or a Hub id in the local Hugging Face cache. A run stands for its last
    checkpoint.
    """
    from specstop.views import documents, spreadsheet
    from specstop.views.diff import diff_lines

    output = printing.Output(options)
    if base and tuned:
        raise specstop.OptionError("BASE and --base both name a base.", "give one of them.")
    models = (base, first) if base else (first, tuned)
    with printing.progress_bar("Comparing") as progress:
        result = specstop.diff(*models, progress=progress, **printing.given(options))
    printing.warn(result.warnings)
    output.show(
        lambda: diff_lines(result), lambda: documents.diff(result), lambda: spreadsheet.diff(result)
    )
    output.draw(result)
