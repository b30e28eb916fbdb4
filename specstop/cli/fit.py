from typing import Any

import click

import specstop
from specstop.cli import shared
from specstop.errors import OptionError


@click.command(
    short_help="Test whether a matrix is heavy-tailed (Algorithm 1).",
    epilog=shared.example("fit --matrix en.0.s.a.v", "fit checkpoints/ --at 40 --plot tail.pdf"),
)
@click.argument("path", default=".")
@shared.matrix_option(patterns=True)
@shared.option("--at", "N", "Only the checkpoint at this epoch or step.", type=int)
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
    if output.plot and "*" in (options["matrix"] or ""):
        raise OptionError("fit --plot draws one matrix.", "name one, or use `survey --plot`.")
    with shared.progress_bar("Reading checkpoints") as progress:
        found = specstop.fit(path, progress=progress, **shared.given(options))
    results = found if isinstance(found, list) else [found]
    shared.warn(shared.notices(results))
    output.show(
        lambda: [line for result in results for line in ("", *terminal.fit(result))][1:],
        lambda: documents.analyses(found),
        lambda: spreadsheet.checkpoints(results),
    )
    if output.plot:
        from specstop.render.figures.fit import fit_figure
        from specstop.render.figures.style import save

        save(lambda: fit_figure(found), output.plot)
