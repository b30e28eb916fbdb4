from typing import Any

import click

import specstop
from specstop import keywords
from specstop.cli import flags, printing


@flags.command(
    "Check the rules on past runs that have validation metrics.",
    "backtest runs/* --plot regret.png",
)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@flags.matrix()
@flags.formats
@flags.plot
@flags.shared(keywords.BacktestOptions)
def backtest(runs: tuple[str, ...], **options: Any) -> None:
    """Give the regret and saving of each rule and baseline, in hindsight and live."""
    from specstop.views import documents, spreadsheet, terminal

    output = printing.Output(options)
    with printing.progress_bar("Reading checkpoints") as progress:
        result = specstop.backtest(runs, progress=progress, **printing.given(options))
    printing.warn(result.warnings)
    output.show(
        lambda: terminal.backtest(result),
        lambda: documents.backtest(result),
        lambda: spreadsheet.backtest(result),
    )
    output.draw(result)
