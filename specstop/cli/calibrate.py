from collections.abc import Callable
from typing import Any

import click

import specstop
from specstop.cli import flags, printing


def _several(name: str, kind: Callable[..., Any], help: str) -> Callable[[flags.F], flags.F]:
    def parse(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> Any:
        return [kind(word, param, ctx) for text in texts for word in text.split(",")] or None

    return flags.option(name, "LIST", help, multiple=True, callback=parse)


@flags.command(
    "Find how closely a tail must follow a power law (C).",
    "calibrate-C",
    "calibrate-C --n-tail 30,60 --quantile 0.99",
    name="calibrate-C",
)
@_several("--alpha", click.FLOAT, "Exponents to draw from. [default: 1.5,2,2.5,3]")
@_several("--n-tail", click.INT, "Tail sizes. [default: 100,200,300]")
@flags.option("--trials", "N", "Samples for each cell. [default: 10000]", type=int)
@flags.option("--seed", "N", "Of the random numbers. [default: 0]", type=int)
@flags.option("--quantile", "Q", "Take C as this quantile, unrounded.", type=float)
@flags.formats
@flags.plot
def calibrate(**options: Any) -> None:
    """Find C, which sets how closely a tail must follow a power law.

    The paper's indicator is C / sqrt(n) minus the KS distance between a tail of n eigenvalues and
    its fitted power law. This draws true power laws, and prints a C that nearly all of them pass.
    Give it to other commands as --C. Their default, 2, is what the default settings here give.
    """
    from specstop.views import documents, spreadsheet, terminal

    output = printing.Output(options)
    with printing.progress_bar("Simulating") as progress:
        result = specstop.calibrate_c(progress=progress, **printing.given(options))
    output.show(
        lambda: terminal.calibration(result),
        lambda: documents.calibration(result),
        lambda: spreadsheet.calibration(result),
    )
    output.draw(result)
