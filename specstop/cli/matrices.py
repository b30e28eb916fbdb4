from typing import Any

import click

import specstop
from specstop.cli import shared


@click.command(
    short_help="List the matrices that --matrix can ask for.",
    epilog=shared.example("matrices checkpoints/"),
)
@click.argument("path", default=".")
@click.option("--all", is_flag=True, help="List the other 2-D tensors too.")
@shared.format_options
@shared.read_options
def matrices(path: str, **options: Any) -> None:
    """List the name, shape, dtype, key and slice of each attention matrix in PATH."""
    from specstop.render import documents, spreadsheet, terminal

    output = shared.Output(options)
    listed = specstop.matrices(path, **shared.given(options))
    shared.warn(dict.fromkeys(f"Assumed: {m.assumed}." for m in listed if m.assumed))
    shared.warn([matrix.problem for matrix in listed if matrix.problem][:1])
    output.show(
        lambda: terminal.matrices(listed),
        lambda: documents.matrices(listed),
        lambda: spreadsheet.matrices(listed),
    )
