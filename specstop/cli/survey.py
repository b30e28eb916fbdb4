from typing import Any

import click

import specstop
from specstop import keywords
from specstop.cli import flags, printing


@flags.command(
    "Rank every attention matrix of a run.",
    "survey checkpoints/",
    "survey checkpoints/ --matrix '*.v' --every 2",
)
@click.argument("run", default=".")
@flags.option(
    "--matrix", "PATTERN", "Only these; may be repeated. [default: every Q, K and V]", multiple=True
)
@flags.option("--every", "N", "Take every Nth checkpoint.", type=int, default=1)
@flags.formats
@flags.plot
@flags.shared(keywords.SurveyOptions)
def survey(run: str, matrix: tuple[str, ...], every: int, **options: Any) -> None:
    """Fit every Q, K and V of RUN, and rank them by how heavy and steady their tails are."""
    from specstop.views import documents, spreadsheet, terminal, wording

    output = printing.Output(options)
    with printing.progress_bar("Reading checkpoints") as progress:
        result = specstop.survey(
            run, matrix, every=every, progress=progress, **printing.given(options)
        )
    scans = [entry.scan for entry in result.matrices]
    printing.warn([*printing.skips(scans), *result.warnings])
    fitting = {name: value for name, value in options.items() if name not in ("rule", "C", "x_min")}
    command = None
    if result.winner:
        command = wording.command("fit", [run], {"matrix": result.winner.name} | fitting)
    output.show(
        lambda: terminal.survey(result, command),
        lambda: documents.survey(result, command),
        lambda: spreadsheet.survey(result),
    )
    output.draw(result)
