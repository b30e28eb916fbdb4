from typing import Any

import click

import specstop
from specstop.cli import shared


@click.command(
    short_help="Test whether a matrix is heavy-tailed (Algorithm 1).",
    epilog=shared.example("fit --matrix en.0.s.a.v", "fit checkpoints/ --at 40 --plot tail.pdf"),
)
@click.argument("path", default=".")
@shared.matrix_option(patterns=True)
@click.option("--all", is_flag=True, help="A row for every 2-D weight of the model.")
@shared.option("--at", "N", "Only this epoch or step; may be repeated.", type=int, multiple=True)
@shared.option(
    "--bootstrap", "N", "Add intervals and a goodness-of-fit p from N replicates.", type=int
)
@shared.option("--seed", "N", "Of the bootstrap. [default: 0]", type=int)
@shared.x_min_option("Fix the threshold of the fit. [default: auto, the best one]")
@shared.tail_options
@shared.format_options
@shared.plot_option
@shared.work_options
def fit(path: str, **options: Any) -> None:
    """Fit a power law to a matrix's eigenvalues, and say whether the tail is heavy.

    PATH is one checkpoint, a run or a spectrum log.
    """
    from specstop.render import documents, spreadsheet, terminal

    output = shared.Output(options)
    with shared.progress_bar("Fitting") as progress:
        found = specstop.fit(path, progress=progress, **shared.given(options))
    results = found if isinstance(found, list) else [found]
    shared.warn(shared.notices(results))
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
