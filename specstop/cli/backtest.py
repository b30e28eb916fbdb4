from typing import Any

import click

import specstop
from specstop.cli import shared


@click.command(
    short_help="Check the rules on past runs that have validation metrics.",
    epilog=shared.example("backtest runs/* --plot regret.png"),
)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@shared.matrix_option()
@shared.patience_option
@shared.indicator_options
@shared.format_options
@shared.plot_option
@shared.metrics_options
@shared.work_options
def backtest(runs: tuple[str, ...], **options: Any) -> None:
    """Give the regret and saving of each rule and baseline, in hindsight and live."""
    from specstop.render import documents, spreadsheet, terminal

    output = shared.Output(options)
    with shared.progress_bar("Reading checkpoints") as progress:
        result = specstop.backtest(runs, progress=progress, **shared.given(options))
    shared.warn(result.warnings)
    output.show(
        lambda: terminal.backtest(result),
        lambda: documents.backtest(result),
        lambda: spreadsheet.backtest(result),
    )
    output.draw(result)
