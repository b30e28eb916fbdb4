from typing import Any

import click

import specstop
from specstop.cli import shared


@click.command(
    short_help="Rank every attention matrix of a run.",
    epilog=shared.example("survey checkpoints/", "survey checkpoints/ --matrix '*.v' --every 2"),
)
@click.argument("run", default=".")
@shared.option(
    "--matrix", "PATTERN", "Only these; may be repeated. [default: every Q, K and V]", multiple=True
)
@shared.option("--every", "N", "Take every Nth checkpoint.", type=int, default=1)
@shared.rule_options
@shared.format_options
@shared.plot_option
@shared.work_options
def survey(run: str, matrix: tuple[str, ...], every: int, **options: Any) -> None:
    """Fit every Q, K and V of RUN, and rank them by how heavy and steady their tails are."""
    from specstop.render import documents, spreadsheet, terminal, wording

    output = shared.Output(options)
    with shared.progress_bar("Reading checkpoints") as progress:
        result = specstop.survey(
            run, matrix, every=every, progress=progress, **shared.given(options)
        )
    scans = [entry.scan for entry in result.matrices]
    shared.warn([*shared.skips(scans), *result.warnings])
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
