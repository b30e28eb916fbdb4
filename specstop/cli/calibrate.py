from collections.abc import Callable
from typing import Any

import click

import specstop
from specstop.cli import shared


def _several(name: str, kind: Callable[..., Any], help: str) -> Callable[[shared.F], shared.F]:
    def parse(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> Any:
        return [kind(word, param, ctx) for text in texts for word in text.split(",")] or None

    return shared.option(name, "LIST", help, multiple=True, callback=parse)


@click.command(
    "calibrate-C",
    short_help="Find the indicator's constant C by simulation.",
    epilog=shared.example("calibrate-C", "calibrate-C --n-tail 30,60 --quantile 0.99"),
)
@_several("--alpha", click.FLOAT, "Exponents to draw from. [default: 1.5,2,2.5,3]")
@_several("--n-tail", click.INT, "Tail sizes. [default: 100,200,300]")
@shared.option("--trials", "N", "Samples for each cell. [default: 10000]", type=int)
@shared.option("--seed", "N", "Of the random numbers. [default: 0]", type=int)
@shared.option("--quantile", "Q", "Take C as this quantile of S, unrounded.", type=float)
@shared.format_options
@shared.plot_option
def calibrate(**options: Any) -> None:
    """Simulate S = d sqrt(n) for true power laws, and print the C that bounds it."""
    from specstop.render import documents, spreadsheet, terminal

    output = shared.Output(options)
    with shared.progress_bar("Simulating") as progress:
        result = specstop.calibrate_c(progress=progress, **shared.given(options))
    output.show(
        lambda: terminal.calibration(result),
        lambda: documents.calibration(result),
        lambda: spreadsheet.calibration(result),
    )
    output.draw(result)
