from typing import Any

import click

import specstop
from specstop import keywords
from specstop.cli import flags, printing


@flags.command(
    "Test whether a matrix is heavy-tailed (Algorithm 1).",
    "fit --matrix en.0.s.a.v",
    "fit checkpoints/ --at 40 --plot tail.pdf",
)
@click.argument("path", default=".")
@flags.matrix(patterns=True)
@click.option("--all", is_flag=True, help="A row for every 2-D weight of the model.")
@flags.option("--at", "N", "Only this epoch or step; may be repeated.", type=int, multiple=True)
@flags.option(
    "--bootstrap", "N", "Add intervals and a goodness-of-fit p from N replicates.", type=int
)
@flags.option("--seed", "N", "Of the bootstrap. [default: 0]", type=int)
@flags.formats
@flags.plot
@flags.shared(keywords.FitOptions)
def fit(path: str, **options: Any) -> None:
    """Fit a power law to a matrix's eigenvalues, and say whether the tail is heavy.

    PATH is one checkpoint, a run or a spectrum log.
    """
    from specstop.views import documents, spreadsheet, terminal

    output = printing.Output(options)
    with printing.progress_bar("Fitting") as progress:
        found = specstop.fit(path, progress=progress, **printing.given(options))
    results = found if isinstance(found, list) else [found]
    printing.warn(printing.notices(results))
    output.show(
        lambda: (
            terminal.layers(results)
            if options["all"]
            else [line for result in results for line in ("", *terminal.fit(result))][1:]
        ),
        lambda: documents.analyses(found),
        lambda: spreadsheet.checkpoints(results),
    )
    output.draw(found)
